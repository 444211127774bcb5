"""An op without a rule is priced, and a plan that it slows says so."""

import warnings

import pytest
import torch
from torch.utils.flop_counter import register_flop_formula

import funcpar
from funcpar import Mesh
from funcpar.core.hardware import PRESETS

SIDE = 8192


@torch.library.custom_op("test_fallbacks::product", mutates_args=())
def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x @ y


product.register_fake(lambda x, y: x.new_empty(len(x), y.shape[1]))


@register_flop_formula(torch.ops.test_fallbacks.product)
def flops(x_shape, y_shape, out_shape):
    return 2 * out_shape.numel() * x_shape[1]


def plan_of(function, ranks):
    x = torch.empty(SIDE, SIDE, dtype=torch.bfloat16, device="meta")
    return funcpar.shard(function, Mesh(a=ranks, hardware="h100")).plan(x)


def test_its_flops_come_from_pytorchs_counter_and_the_warning_names_it():
    with pytest.warns(UserWarning, match=r"spend \d+% of its time .* test_fallbacks.product"):
        plan = plan_of(lambda x: product(x, x).sin(), ranks=2)
    assert plan.time == pytest.approx(2 * SIDE**3 / PRESETS["h100"].flops_16, rel=0.1)


def test_a_small_share_or_a_single_device_gets_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert plan_of(lambda x: (x @ x, product(x[:8, :8], x[:8, :8])), ranks=2).fallbacks
        assert plan_of(lambda x: product(x, x), ranks=1).fallbacks

"""Each loop of `loops.py` observes the same with funcpar as without."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten

from funcpar import Mesh
from tests.api.state.loops import LOOPS, OnMesh, Plain, observe
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*captured again", "ignore:.* is deprecated")

TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.bfloat16: 0.06}


def check(name, dtype):
    found, expected = observe(name, OnMesh(dtype, Mesh(devices=2))), observe(name, Plain(dtype))
    assert len(found) == len(expected) > 0
    for step, (ours, eager) in enumerate(zip(found, expected)):
        (our_leaves, our_tree), (eager_leaves, eager_tree) = tree_flatten(ours), tree_flatten(eager)
        assert our_tree == eager_tree, f"{name}, observation {step}"
        for a, b in zip(our_leaves, eager_leaves):
            if isinstance(b, torch.Tensor):
                close = {"rtol": TOLERANCES[dtype], "atol": TOLERANCES[dtype]}
                assert_close(a, b, **close, msg=lambda text, step=step: f"{name}, observation {step}: {text}")
            else:
                assert a == b, f"{name}, observation {step}"


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_on_a_simulated_mesh(name):
    check(name, torch.float64)


@pytest.mark.parametrize("name", ["an_auxiliary_loss", "state_in_a_closed_over_dict", "draws"])
def test_a_loop_in_bfloat16(name):
    check(name, torch.bfloat16)


def check_all():
    failures = {}
    for name in LOOPS:
        try:
            check(name, torch.float32)
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
    return failures


def test_every_loop_on_real_ranks():
    assert run_on_ranks(2, check_all) == [{}, {}]

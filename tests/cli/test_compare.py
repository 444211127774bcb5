"""The tolerances of `funcpar check` accept rounding, and refuse the faults that kernels and plans have."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from funcpar.cli.check import kernels, steps
from funcpar.cli.check.compare import Comparison
from funcpar.cli.check.trainers import FunctionTrainer
from funcpar.ops import dropout

CPU = torch.device("cpu")


def judged(got, eager, answer):
    comparison = Comparison()
    comparison.close("case", {"y": got}, {"y": eager}, {"y": answer}, eager.dtype)
    return comparison.outcome().status


@pytest.mark.parametrize(
    ("dtype", "bias"), [(torch.float32, 3e-5), (torch.float16, 3e-3), (torch.bfloat16, 0.02)]
)
def test_rounding_passes_but_one_element_a_small_bias_and_a_nan_do_not(dtype, bias):
    answer = torch.randn(100_000, dtype=torch.float64)
    rounded = answer.to(dtype)
    assert judged((rounded / 3) * 3, rounded, answer) == "passed"
    assert judged((answer * (1 + bias)).to(dtype), rounded, answer) == "wrong"
    for value in (rounded[7] + 0.25, torch.nan, torch.inf):
        assert judged(rounded.index_fill(0, torch.tensor(7), value), rounded, answer) == "wrong"
    assert judged(answer, rounded, answer) == "wrong"  # another dtype


def test_a_device_on_which_eager_is_wrong_too_does_not_pass():
    answer = torch.randn(100, dtype=torch.float64)
    for garbage in (torch.zeros(100), torch.full((100,), torch.nan)):
        assert judged(garbage.bfloat16(), garbage.bfloat16(), answer) == "wrong"
        assert judged(garbage, garbage, garbage.double()) == "wrong"


def with_fused(name, replacement):
    """The outcome of a kernel's check, if `replacement(fused, **arguments)` stood in for the op."""
    run = next(check.run for check in kernels.small_checks() if check.name == name)
    op, *other_args = run.args
    faulty = dataclasses.replace(op, function=lambda **arguments: replacement(op.function, **arguments))
    return run.func(faulty, *other_args, CPU)


def test_the_other_form_of_gelu_is_wrong_in_float32():
    outcome = with_fused("bias_gelu, float32", lambda _, x, bias, approximate: F.gelu(x + bias))
    assert outcome.status == "wrong"


def test_a_launch_that_keeps_its_first_key_is_wrong():
    keys = []

    def stale(fused, key, **arguments):
        keys.append(key)
        return fused(key=keys[0], **arguments)

    assert "call 2, result" in with_fused("bias_dropout_add, bfloat16", stale).note


def test_a_fault_in_backward_alone_is_wrong():
    def doubles_a_gradient(fused, x, z):
        return fused(x, z + (z - z.detach()))

    assert "gradient of z" in with_fused("add_relu, float16", doubles_a_gradient).note


def test_a_mask_that_depends_on_the_layout_is_wrong():
    training = steps.Training(Dropping, FunctionTrainer, has_dropout=True)
    assert steps.check_training(training, CPU).status == "passed"
    keep_mask = dropout.keep_mask

    def ignoring_the_piece(mask, shape):
        return keep_mask(mask._replace(rows=None, cols=None), shape)

    with mock.patch.object(dropout, "keep_mask", ignoring_the_piece):
        assert steps.check_training(training, CPU).status == "wrong"


class Dropping(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, 16, bias=False)

    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training).square().mean()

    def batch(self, rows):
        return torch.randn(rows, 16)


def test_an_op_that_launches_no_kernel_has_not_passed_for_one():
    with mock.patch.object(kernels.backends, "compiles", return_value=True):
        outcome = with_fused("add_relu, float32", lambda _, x, z: torch.relu(x + z))
    assert outcome.status == "skipped" and "PyTorch path" in outcome.note

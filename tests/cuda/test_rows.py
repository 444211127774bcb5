"""The tables' rows on CUDA, whose kernels check their pieces otherwise than the CPU's do."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import funcpar
from funcpar.api import check_rule as checking
from tests.mock_gpu.counters import on_mock
from tests.rules.samples import SAMPLES
from tests.rules.samples.tensors import t

aten = torch.ops.aten


def to_cuda(value):
    if isinstance(value, torch.device):
        return torch.device("cuda")
    return value.cuda() if isinstance(value, torch.Tensor) else value


def runs_on_cuda(op, args, kwargs):
    if "group_norm" in op.name() and torch.__version__ < "2.14" and not args[0].is_contiguous():
        return False  # the whole op refuses channels-last
    if op is aten.histc.default and len(args) == 2 and on_mock():
        return False  # it reads its range from a kernel's result, which the mock card does not compute
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    return "for_cpu" not in op.name() and tensors and not any(x.is_meta for x in tensors)


@pytest.mark.parametrize(
    ("op", "args", "kwargs"),
    [pytest.param(*each, id=str(each[0])) for each in SAMPLES if runs_on_cuda(*each)],
)
def test_every_strategy_gives_the_whole_ops_numbers(op, args, kwargs, monkeypatch):
    monkeypatch.setattr(checking, "_GRIDS", [(3,)])  # it gives even, uneven and empty pieces
    funcpar.check_rule(op, *tree_map(to_cuda, args), **tree_map(to_cuda, kwargs))


def test_the_fused_rms_norms_backward():
    x, grad, weight = t(3, 5, 4).cuda(), t(3, 5, 4).cuda(), t(4).cuda()
    _, inverse = aten._fused_rms_norm(x, [4], weight, None)
    funcpar.check_rule(aten._fused_rms_norm_backward.default, grad, x, [4], inverse, weight, [True, True])

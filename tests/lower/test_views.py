"""Chains of views give eager's values, however a program shortens them or hands them to fused ops."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import funcpar
from funcpar import Mesh
from tests.lower.view_chains import random_views


@pytest.mark.parametrize("seed", range(12))
def test_random_chains(seed):
    chains = [random_views(seed * 4 + number) for number in range(4)]

    def function(x):
        y = x * 2
        return [second(first(y)).sin() for first in chains for second in chains]

    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(funcpar.shard(function, Mesh(a=1 + seed % 2))(x), function(x))


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def test_views_that_cancel_or_repeat_are_not_made():
    def function(x):
        y = x.transpose(0, 1).permute(1, 0, 2)
        return y.view(6, 4).sin() + y.view(24).view(6, 4).cos()

    sharded, x = funcpar.shard(function, Mesh(a=1)), torch.randn(2, 3, 4)
    sharded(x)
    with Ops() as ops:
        sharded(x)
    assert [name for name in ops.names if name != "detach"] == ["view", "sin", "cos", "add"]


def test_a_result_is_never_the_argument_itself():
    x = torch.randn(2, 3)
    y = funcpar.shard(lambda x: x.t().t(), Mesh(a=1))(x)
    assert y is not x and torch.equal(y, x)

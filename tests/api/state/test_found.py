"""The faults that `test_machine.py` has found, each as its smallest case."""

import gc

import pytest
import torch

import funcpar
from funcpar import Mesh


def test_the_garbage_collectors_callbacks_are_no_part_of_the_function():
    phases = []

    def note(phase, info):
        phases.append(phase)

    def double(x):
        assert [[] for _ in range(5 * gc.get_threshold()[0])]  # enough for a collection
        return x * 2

    sharded = funcpar.shard(double, Mesh(devices=2))
    gc.callbacks.append(note)
    try:
        sharded(torch.ones(4))
    finally:
        gc.callbacks.remove(note)
    phases.clear()
    sharded(torch.ones(4))
    assert not phases
    assert gc.isenabled()


def test_hooks_do_not_run_where_no_gradient_arrives():
    used, unused, early, calls = *(torch.ones(4, requires_grad=True) for _ in range(3)), []
    computed = early * 2
    for x in used, unused, early, computed:
        x.register_hook(calls.append)
    torch.autograd.graph.register_multi_grad_hook([used, unused], lambda both: calls.append(both[1]))
    first, _ = funcpar.shard(lambda a, b, c: (a * 3, b * c), Mesh(devices=2))(used, unused, computed)
    first.sum().backward()
    assert [x if x is None else x.tolist() for x in calls] in ([[3] * 4, None], [None, [3] * 4])


def test_a_hook_outside_does_not_run_before_the_functions_own():
    def hooked(x):
        y = x * 2
        y.register_hook(torch.neg)
        return y

    sharded, x = funcpar.shard(hooked, Mesh(devices=2)), torch.ones(4, requires_grad=True)
    sharded(x).sum().backward()
    assert x.grad.tolist() == [-2] * 4
    (y := sharded(x)).register_hook(torch.relu)
    with pytest.raises(funcpar.Error, match="has put a hook on it"):
        y.sum().backward()


def test_results_that_are_apart_in_eager_pytorch_share_their_saved_tensors():
    squares = funcpar.shard(lambda a, b: (a.square().sum(), b.square().sum()), Mesh(devices=2))
    a, b = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
    first, second = squares(a, b)
    first.backward()
    with pytest.raises(funcpar.Error, match=r"retain_graph.*all its results together"):
        second.backward()
    first, _ = squares(a, b)
    b.detach().zero_()
    with pytest.raises(funcpar.Error, match=r"inplace operation.*all its results together"):
        first.backward()


def test_hooks_after_accumulation_run_only_where_a_gradient_arrives():
    weights, calls = [torch.ones(4, requires_grad=True) for _ in range(2)], []
    for at, x in enumerate(weights):
        x.register_post_accumulate_grad_hook(lambda _, at=at: calls.append(at))
    sharded = funcpar.shard(lambda a, b: (a.sum(), b.sum()), Mesh(devices=2))
    for at in 0, 1, 1, 0:
        sharded(*weights)[at].backward()
    assert calls == [0, 1, 1, 0]

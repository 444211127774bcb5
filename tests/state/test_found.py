"""The faults that `test_machine.py` has found, each as its smallest case."""

import gc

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

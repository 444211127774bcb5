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

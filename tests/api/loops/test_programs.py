"""Every program of the table gives plain PyTorch's values on a simulated mesh and on real ranks."""

import contextlib
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten

import funcpar
from tests.api.loops.programs import PROGRAMS, Setting
from tests.ranks import run_on_ranks

TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.bfloat16: 3e-2}


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def compare(name, mesh):
    function, refused = PROGRAMS[name]

    def run(mesh):
        torch.manual_seed(0)
        with in_float64():
            return tree_flatten(funcpar.gather(function(Setting(mesh))))

    if refused and dist.is_initialized():
        with pytest.raises(funcpar.Error, match=refused):
            run(mesh)
        return
    (ours, our_tree), (theirs, their_tree) = run(mesh), run(None)
    assert our_tree == their_tree
    for at, (a, b) in enumerate(zip(ours, theirs)):
        tolerance = TOLERANCES.get(getattr(b, "dtype", torch.float64), 0)
        assert_close(a, b, rtol=tolerance, atol=tolerance, msg=f"Value {at} is {a}, but should be {b}.")


def failures(names):
    mesh, found = funcpar.Mesh(a=dist.get_world_size()), {}
    for name in names:
        try:
            compare(name, mesh)
        except (Exception, pytest.fail.Exception):
            found[name] = traceback.format_exc()
    return found


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_simulated_mesh(name):
    compare(name, funcpar.Mesh(a=2))


@pytest.mark.parametrize("quarter", range(4))
def test_on_real_ranks(quarter):
    for found in run_on_ranks(3, failures, list(PROGRAMS)[quarter::4], patience=60):
        assert not found, "\n".join(f"{name}: {error}" for name, error in found.items())

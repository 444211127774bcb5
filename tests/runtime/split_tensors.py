"""Makes split tensors, and compares what a function does to them with what it does to plain ones."""

import random
import traceback

import pytest
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import funcpar
from funcpar import P
from funcpar._torch.pytree import tree_leaves, tree_map_only
from funcpar.core.layout import Split, make_layout, storable
from funcpar.core.spec import resolve
from funcpar.runtime.communicator import communicator_of
from funcpar.runtime.split.tensor import laid_out


def split(x: Tensor, mesh: funcpar.Mesh, spec: P) -> DTensor:
    """A leaf with the value of `x`, as a sharded function would return it."""
    layout = resolve(spec, tuple(x.shape), mesh.axis_names, mesh.grid, "x").layout
    return _leaf(x, mesh, layout)


def split_at_random(x: Tensor, mesh: funcpar.Mesh, rng: random.Random) -> DTensor:
    """Each axis splits any dimension, even one that is too short, plainly or with a stride."""
    dims = [()] * x.ndim
    for axis in range(len(mesh.grid)):
        if x.ndim and rng.random() < 0.9:
            dim = rng.randrange(x.ndim)
            is_strided = not dims[dim] and x.shape[dim] % 2 == 0 and rng.random() < 0.3
            if all(each.outer == 1 for each in dims[dim]):
                dims[dim] += (Split(axis, 2 if is_strided else 1),)
    return _leaf(x, mesh, make_layout(tuple(x.shape), dims, mesh.grid))


def _leaf(x, mesh, layout):
    layout = storable(tuple(x.shape), layout, mesh.grid)
    device_mesh = communicator_of(mesh).device_mesh
    return laid_out(x.detach().clone(), layout, device_mesh).requires_grad_(x.requires_grad)


def assert_same(found, expected, **tolerances):
    found = tree_map_only(Tensor, Tensor.detach, found)
    for x in tree_leaves(found):
        if isinstance(x, DTensor):
            assert not any(placement.is_partial() for placement in x.placements)
    found, expected = tree_leaves(funcpar.gather(found)), tree_leaves(expected)
    assert len(found) == len(expected)
    for a, b in zip(found, expected):
        if isinstance(b, Tensor | float | complex):
            close = tolerances if isinstance(b, Tensor) else {"rtol": 1e-5, "atol": 1e-5} | tolerances
            torch.testing.assert_close(a, b, equal_nan=True, **close)
        else:
            assert a == b, (a, b)


def failures_of(cases) -> dict[str, str]:
    """Runs named cases in one launch of ranks, and gives the traceback of each that fails."""
    failures = {}
    for name, case in cases:
        try:
            case()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc(limit=-4)
    return failures

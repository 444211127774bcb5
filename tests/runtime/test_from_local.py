"""Gradients through `from_local`, and the trees that it, `gather` and `save` take."""

import dataclasses
import itertools
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, from_local, gather, shard, shard_module
from tests.checkpoint.samples import error_of
from tests.ranks import run_on_ranks


def cubes(x):
    return (x.cumsum(0) ** 3).sum()


def gradients():
    mesh = Mesh(a=2, b=2)
    (a, b), loss = mesh.coordinate.values(), shard(cubes, mesh)
    cuts = [
        (P("a"), lambda x: x.chunk(2)[a]),
        (P("a"), lambda x: x.split([1, 7])[a]),
        (P("a"), lambda x: x.split([8, 0])[a]),
        (P("a", "b"), lambda x: x.split([3, 5])[a].split([1, 3], 1)[b]),
        (P(("b", "a")), lambda x: x.split([1, 2, 0, 5])[2 * b + a]),
        (P(), lambda x: x),
    ]
    for (spec, cut), dtype in itertools.product(cuts, (torch.float32, torch.bfloat16)):
        whole = (torch.arange(32.0).view(8, 4) % 3 - 1).to(dtype)
        expected, piece = cut(torch.func.grad(cubes)(whole)), cut(whole).clone().requires_grad_()
        loss(from_local(piece * 1, mesh, spec)).backward()
        assert_close(piece.grad, expected)
        assert_close(
            torch.func.grad(lambda x, spec=spec: loss(from_local(x, mesh, spec)))(cut(whole)), expected
        )

    spec, cut = cuts[1]
    whole = torch.arange(32.0).view(8, 4)
    piece = cut(whole).clone().requires_grad_()
    (first,) = torch.autograd.grad(
        gather(from_local(piece, mesh, spec)).pow(3).sum(), piece, create_graph=True
    )
    assert_close(torch.autograd.grad(first.sum(), piece)[0], 6 * piece.detach())
    with torch.no_grad():
        assert not from_local(piece, mesh, spec).requires_grad
    from_local(scalar := torch.tensor(2.0, requires_grad=True), mesh, P()).square().backward()
    assert scalar.grad == 4
    assert "vmap" in error_of(torch.vmap(lambda x: from_local(x, mesh, P("a"))), whole)
    assert "inside a sharded" in error_of(shard(lambda x: from_local(x, mesh, P("a")), mesh), whole)


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor


class Opaque:
    __slots__ = ("ids",)

    def __init__(self, ids):
        self.ids = ids


def trees(folder):
    from transformers import BatchEncoding

    mesh, whole = Mesh(a=2, b=2), torch.arange(12).view(4, 3)
    mine, total = whole.chunk(2)[mesh.coordinate["a"]], shard(lambda ids: ids.sum(), mesh)
    for kind in (BatchEncoding, types.MappingProxyType):
        joined = from_local(kind({"ids": mine}), mesh, {"ids": P("a")})
        assert type(joined) is type(gather(joined)) is kind and total(**joined) == whole.sum()
        assert torch.equal(gather(joined)["ids"], whole)
        funcpar.save(joined, folder / "saved")
        assert torch.equal(gather(funcpar.load(folder / "saved", joined))["ids"], whole)
    assert torch.equal(gather(from_local(Batch(mine), mesh, P("a"))).ids, whole)

    for hiding in (Opaque, lambda x: {x}, lambda x: Opaque([Opaque(x)])):
        hidden = {"x": hiding(mine) if dist.get_rank() == 3 else None}
        assert 'tree["x"]' in error_of(from_local, hidden, mesh, P("a"))
        assert "cannot take it apart" in error_of(gather, hiding(joined["ids"]))
    assert "state_dict" in error_of(gather, shard_module(nn.Linear(3, 2), mesh, whole.float()))
    assert from_local({"x": (other := Opaque("text"))}, mesh, P("a"))["x"] is other


def everything(folder):
    gradients()
    trees(folder)


def test_on_real_ranks(tmp_path):
    run_on_ranks(4, everything, tmp_path, patience=120)


def test_a_simulated_mesh_refuses_hidden_tensors_too():
    with pytest.raises(funcpar.Error, match="Opaque that holds tensors"):
        from_local([Opaque(torch.ones(2))], Mesh(a=2), P("a"))

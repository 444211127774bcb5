import pickle

import pytest
import torch

import funcpar
from funcpar import Mesh, P, Strided


def test_specs_are_values():
    assert P("a") == P("a", None) == P(("a",)) == P(Strided("a")) != P(None, "a")
    assert len({P("a"), P("a", None), P("a", free="b"), P("a", free=("b",))}) == 2
    assert list(P(("a", "b"), None, Strided("c", 3))) == [("a", "b"), None, Strided("c", 3)]
    spec = P(None, (Strided("a", 3, 2), "b"), free=["c"])
    assert eval(repr(spec)) == spec == pickle.loads(pickle.dumps(spec))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: P("a", "a"), "twice"),
        (lambda: P("a", free="a"), "twice"),
        (lambda: P(0), "axis name"),
        (lambda: P(free=3), "axis names"),
        (lambda: Strided("a", 0), "at least 1"),
        (lambda: Strided(("a", "b")), "one axis name"),
        (lambda: Mesh(), "at least one axis"),
        (lambda: Mesh(data=0), "at least 1"),
        (lambda: Mesh(data=2.0), "whole size"),
        (lambda: Mesh(data="2"), "whole size"),
        (lambda: Mesh(data=2, hardware="tpu"), "'h100'"),
        (lambda: Mesh(data=2, device="mps"), "'cpu' or 'cuda'"),
        (lambda: funcpar.shard(torch.relu, (2, 2)), "must be a funcpar.Mesh"),
        (lambda: funcpar.shard(Mesh(a=2), torch.relu), "function first"),
        (lambda: funcpar.shard(torch.relu, Mesh(a=2, simulate=False))(torch.ones(2)), "torchrun"),
    ],
)
def test_bad_values_are_refused(make, words):
    with pytest.raises(funcpar.Error, match=words):
        make()


def test_a_mesh_describes_itself():
    mesh = Mesh(data=2, model=3, hardware="h100")
    assert (dict(mesh.shape), dict(mesh.coordinate)) == ({"data": 2, "model": 3}, {"data": 0, "model": 0})
    assert (repr(mesh), mesh.size, mesh.hardware.name) == ("Mesh(data=2, model=3)", 6, "h100")

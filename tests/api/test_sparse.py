"""Ops with sparse or undefined results give eager's answer, or are refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, shard, shard_module
from tests.ranks import run_on_ranks

INDICES = torch.tensor([[0, 1], [2, 1]])
TABLES = [lambda: nn.Embedding(6, 4, sparse=True), lambda: nn.EmbeddingBag(6, 4, sparse=True)]


def gradients(module):
    return funcpar.gather([p.grad for p in module.parameters()])


def _recurrent_layers(mesh):
    x = torch.randn(3, 4, 8)
    for plain in nn.LSTM(8, 8), nn.LSTM(8, 8, bidirectional=True, bias=False):
        model = shard_module(copy.deepcopy(plain), mesh, (x,))
        assert_close(model(x), plain(x))
        (model(x)[0] + plain(x)[0]).sum().backward()
        assert_close(gradients(model), gradients(plain))


def _tables_are_refused_in_backward(mesh, spec):
    for make in TABLES:
        plain = make()
        model = shard_module(copy.deepcopy(plain), mesh, (INDICES,), param_specs=spec)
        assert_close(y := model(INDICES), plain(INDICES))
        with pytest.raises(funcpar.Error, match="leave out sparse=True"):
            y.sum().backward()


def _sparse_cotangent(mesh):
    x = torch.randn(6, 4, requires_grad=True)
    found = [
        torch.autograd.grad(F.embedding(INDICES, fn(x), sparse=True).sum(), x)
        for fn in (torch.sin, lambda x: funcpar.gather(shard(torch.sin, mesh, in_specs=P("a"))(x)))
    ]
    assert_close(*([each.to_dense() for each in gradient] for gradient in found))


def _on_ranks():
    torch.manual_seed(0)
    mesh = Mesh(a=2)
    _recurrent_layers(mesh)
    _tables_are_refused_in_backward(mesh, P())
    _tables_are_refused_in_backward(mesh, P("a"))
    _sparse_cotangent(mesh)


def test_on_real_ranks():
    run_on_ranks(2, _on_ranks)


def test_on_a_simulated_mesh():
    _recurrent_layers(Mesh(a=2))
    _tables_are_refused_in_backward(Mesh(a=2), P("a"))
    _sparse_cotangent(Mesh(a=2))


def test_an_lstm_under_autocast_has_eagers_dtypes():
    plain, x = nn.LSTM(8, 8), torch.randn(3, 4, 8)
    with torch.autocast("cpu"):
        try:
            expected = plain(x)
        except RuntimeError:
            pytest.skip("oneDNN has no bfloat16 on this CPU")
        assert_close(shard_module(copy.deepcopy(plain), Mesh(a=2), (x,))(x), expected, rtol=0.05, atol=0.02)


@pytest.mark.parametrize("make", TABLES)
def test_a_whole_table_on_a_simulated_mesh_gets_its_sparse_gradient(make):
    plain = make()
    model = shard_module(copy.deepcopy(plain), Mesh(a=2), (INDICES,), param_specs=P())
    (model(INDICES) + plain(INDICES)).sum().backward()
    assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize(
    "fn",
    [
        torch.Tensor.to_sparse,
        lambda x: x.to_sparse_csr() @ x.T,
        lambda x: torch.zeros(3, 3, layout=torch.sparse_coo),
        lambda x: torch.sparse.mm(torch.sparse_coo_tensor(INDICES, x[0, :2], (3, 6)), x),
        lambda x: torch.sparse_csr_tensor(torch.tensor([0, 1, 2]), INDICES[0], x[0, :2], (2, 2)),
        lambda x: torch.sparse_coo_tensor(INDICES, x[0, :2], (4, 4)),
        torch.func.grad(lambda x: (x * 2).gather(0, INDICES, sparse_grad=True).sum()),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_other_uses_are_refused(fn):
    with pytest.raises(funcpar.Error, match="sparse tensor"):
        shard(fn, Mesh(a=2), out_specs=P("a"))(torch.randn(6, 4))

"""A rank's share of a float16 sum may be out of range where the whole is not."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P
from funcpar._torch.ops import argument_values
from funcpar.core.layout import Piece, coordinates
from funcpar.core.monoids import MONOIDS
from funcpar.core.nested import tensors_in
from funcpar.ir.graph import make_call
from funcpar.rules.interpreter import expand, local_op
from funcpar.rules.tables import REGISTERED, bind_call

aten, fused = torch.ops.aten, torch.ops.funcpar
N = 4096


@torch.library.custom_op("test_widening::total", mutates_args=())
def total(x: Tensor, only_half: bool) -> Tensor:
    if only_half and x.dtype != torch.float16:
        raise TypeError("only float16")
    return x.sum(0)


total.register_fake(lambda x, only_half: x.new_empty(x.shape[1:]))


@pytest.fixture(autouse=True)
def _rule():
    funcpar.register_rule(total, "k n -> n", reduce={"k": "sum"})
    yield
    del REGISTERED[torch.ops.test_widening.total.default]


def calls(device="cpu"):
    """In each, the first half of a summed dimension gives 81,920, and the second takes that away."""

    def ones(*shape):
        return torch.ones(shape, dtype=torch.float16, device=device)

    v = torch.tensor([40.0, -40.0], device=device).repeat_interleave(N // 2).half()
    x, zeros = v[:, None] * ones(N, 2), torch.zeros(N, dtype=torch.int64, device=device)
    signs, key = ones(N, 1) * torch.tensor([1, -1], device=device), zeros[:2]
    _, mean, rstd = aten.native_layer_norm(signs, [2], ones(2), ones(2), 1e-5)
    geometry, every = ([1], [0], [1], False, [0], 1), [True] * 3
    return [
        (aten.mm.default, x.T, ones(N, 3)),
        (aten.bmm.default, x.T[None], ones(1, N, 3)),
        (aten.addmm.default, ones(3), x.T, ones(N, 3)),
        (aten.baddbmm.default, ones(3), x.T[None], ones(1, N, 3)),
        (aten.mv.default, x.T, ones(N)),
        (aten.dot.default, v, ones(N)),
        (aten.sum.dim_IntList, x, [0]),
        (aten.nansum.default, x, [0]),
        (aten.prod.default, torch.tensor([512, 512, 2**-9, 2**-9], device=device).half()),
        (aten.convolution.default, v.view(1, N, 1), ones(2, N, 1), ones(2), *geometry),
        (
            aten.convolution_backward.default,
            x[..., None],
            ones(N, 1, 1),
            ones(2, 1, 1),
            [2],
            *geometry,
            every,
        ),
        (aten.native_layer_norm_backward.default, x, signs, [2], mean, rstd, ones(2), ones(2), every),
        (aten.embedding_dense_backward.default, x, zeros, 3, -1, False),
        (aten.index_add.default, ones(3, 2), 0, zeros, x),
        (aten.scatter_add.default, ones(3), 0, zeros, v),
        (aten.index_put.default, ones(3), [zeros], v, True),
        (fused.bias_gelu_backward.default, x, 8 * ones(N, 2), ones(2), "tanh"),
        (fused.bias_dropout_add_backward.default, x, key, 0.0, 0, torch.float16, torch.float16),
        (torch.ops.test_widening.total.default, x, False),
    ]


def check_shares(op, *args):
    """Each strategy that splits a summed factor in two, against the op in float64."""

    def exact(x):
        if isinstance(x, Tensor):
            return x.cpu().double() if x.is_floating_point() else x.cpu()
        return list(map(exact, x)) if isinstance(x, list) else torch.float64 if x is torch.float16 else x

    expected, operands = tensors_in(op(*map(exact, args))), tensors_in(argument_values(op, args, {}))
    call = make_call(op, args, {}, op(*args))
    bound, largest = bind_call(call), 0.0
    for strategy in expand(bound, (2,), partial=frozenset()):
        results = []
        for at in coordinates((2,)):
            pieces = [Piece(tuple(x.shape), y, (2,), at).take(x) for x, y in zip(operands, strategy.operands)]
            pieces = [x.float() / 2 if y.partial else x for x, y in zip(pieces, strategy.operands)]
            function, its_args, kwargs = local_op(bound, call, strategy, (2,), at, pieces)
            results.append(tensors_in(function(*its_args, **kwargs)))
        for shares, layout, whole in zip(zip(*results), strategy.results, expected):
            assert shares[0].dtype == (torch.float32 if layout.partial else torch.float16)
            if layout.partial:
                largest = max(largest, shares[0].abs().max().item())
                found = MONOIDS[layout.monoid].fold(torch.stack(shares))
                assert_close(found.cpu().double(), whole, rtol=1e-3, atol=1e-2)
    assert largest > torch.finfo(torch.float16).max


@pytest.mark.parametrize("call", calls(), ids=lambda call: str(call[0]))
def test_no_ops_share_overflows(call):
    check_shares(*call)


@pytest.mark.parametrize(
    ("op", "shapes", "kwargs"),
    [
        (aten.addmm.default, [(3,), (5, 4), (4, 3)], {"beta": 2, "alpha": -0.5}),
        (aten.add.Tensor, [(4, 3), (3,)], {}),
        (aten.mean.dim, [(4, 3)], {"dim": [0]}),
        (aten._to_copy.default, [(4, 3)], {"dtype": torch.float16}),
        (aten._to_copy.default, [(4, 3)], {"dtype": torch.float32}),
    ],
)
def test_float32_shares_pass_through_linear_ops(op, shapes, kwargs):
    funcpar.check_rule(op, *(torch.randn(shape).half() for shape in shapes), **kwargs)


@pytest.mark.parametrize("mesh", [Mesh(a=2), Mesh(a=3), Mesh(a=2, b=2)], ids=str)
def test_a_split_product_is_summed_in_float32_and_comes_back_in_float16(mesh):
    def layer(x, weight, bias):
        return F.linear(x, weight, bias).T * 2

    x = torch.tensor([40.0, -40.0]).repeat_interleave(N // 2).half().repeat(64, 1)
    args, split = (x, torch.ones(6, N).half(), torch.ones(6).half()), P(None, tuple(mesh.shape))
    for out in (P(), P("a")):
        sharded = funcpar.shard(layer, mesh, in_specs=(split, split, P()), out_specs=out)
        assert_close(sharded(*args), torch.full((6, 64), 2.0).half(), rtol=0, atol=0)
        assert max(collective.bytes for collective in sharded.plan(*args).collectives) == 6 * 64 * 4


def test_a_users_op_that_refuses_float32_still_runs_with_a_warning():
    sharded = funcpar.shard(lambda x: total(x, True), Mesh(a=2), in_specs=(P("a"),), out_specs=P())
    with pytest.warns(UserWarning, match="refuses float32"):
        assert_close(sharded(torch.full((N, 512), 2**-6).half()), torch.full((512,), 64.0).half())

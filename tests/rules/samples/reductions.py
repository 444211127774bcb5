import torch

from tests.rules.samples.tensors import index, t

aten, fused = torch.ops.aten, torch.ops.funcpar


def samples():
    for op in (aten.sum, aten.mean, aten.max, aten.min, aten.prod, aten.argmax, aten.argmin):
        yield from [(op.default, (t(5, 4),)), (op.default, (t(),))]
    for op in (
        aten.sum.dim_IntList,
        aten.mean.dim,
        aten.amax.default,
        aten.amin.default,
        aten.logsumexp.default,
    ):
        yield from [(op, (t(5, 3, 4), [0, -1])), (op, (t(5, 4), [1], True))]
    for op in (aten.prod.dim_int, aten.max.dim, aten.min.dim, aten.cumsum.default):
        yield op, (t(5, 4), -1)
    for op in (aten.any, aten.all):
        yield from [(op.default, (t(5, 2) > 1,)), (op.dim, (t(5, 4) > 0, 0))]
    yield aten.amax.default, (torch.tensor([1.0, torch.nan, 3.0]), [0])
    yield aten.amin.default, (index(9, 5, 3), [0])
    yield aten.linalg_vector_norm.default, (t(5, 4), 2, [1])
    yield aten.norm.ScalarOpt_dim, (t(5, 4), 3, [1], True)
    yield aten.norm.ScalarOpt_dim_dtype, (t(5, 4).float(), None, [], False), {"dtype": torch.float64}
    for order in (0, 1, 3, torch.inf, -torch.inf):
        yield aten.linalg_vector_norm.default, (t(5, 4), order, [0], True)
    for op in (aten.any.dims, aten.all.dims, aten.count_nonzero.dim_IntList):
        yield from [(op, (t(5, 3, 2) > 0, [0, 2])), (op, (t(5, 2) > 0, []))]
    yield from [(aten.count_nonzero.default, (index(2, 5, 3),)), (aten.nansum.default, (t(5, 4).log(), [0]))]
    for op in (aten.var, aten.std, aten.var_mean, aten.std_mean):
        yield op.correction, (t(5, 3, 2) + 100, [0, -1]), {"correction": 2}
    yield aten.var.correction, (t(5, 3).float() + 1e4,), {"keepdim": True}
    yield fused.sum_of_squares.default, (t(5, 3),)
    yield fused.checked_classes.default, (torch.tensor([[0, -100, 2], [4, 4, 1]]), 5, -100)
    yield from [(aten.var.dim, (t(5, 3), [0])), (fused.moments.default, (t(5, 3), [0, 1]))]
    lowest, nan, inf = torch.iinfo(torch.int64).min, torch.nan, torch.inf
    for ties in (
        index(2, 5, 3),
        torch.tensor([[0.0, -0.0, 0], [1, nan, nan], [-inf, -inf, -inf], [inf, inf, inf]]).t(),
        torch.tensor([[lowest] * 3, [2**62, 2**62 + 1, 0]]).t(),
    ):
        yield from [(op, (ties, 0)) for op in (aten.max.dim, aten.min.dim, aten.argmax.default)]
    yield from [(aten.max.dim, (t(5, 3) > 0, 0, True)), (fused.extreme.default, (t(5, 3), 1, False))]
    yield aten.aminmax.default, (t(5, 3),), {"dim": 0}
    yield from [(aten.trace.default, (t(4, 3),)), (aten.dist.default, (t(4, 3), t(3)))]
    for op in (aten.median.dim, aten.nanmedian.dim, aten.mode.default, aten.sort.default):
        yield op, (t(5, 4), 0)
    for op in (aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp):
        yield op.default, (t(5, 4), 0)
    yield from [(aten.kthvalue.default, (t(5, 4), 2)), (aten.topk.default, (t(5, 4), 1))]
    yield aten.sort.stable, (index(3, 5, 4),), {"stable": True, "descending": True}
    yield aten.linalg_cross.default, (t(4, 3), t(1, 3))
    spectrum = torch.fft.rfft(t(3, 6))
    yield from [
        (aten._fft_r2c.default, (t(3, 6), [1], 0, True)),
        (aten._fft_c2r.default, (spectrum, [1], 2, 6)),
    ]
    yield aten._fft_c2c.default, (spectrum, [0], 1, True)
    yield aten.histc.default, (t(5, 3), 4, -1, 1)
    yield aten.histc.default, (t(7), 3)

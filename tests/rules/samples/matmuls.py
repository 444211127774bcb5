import torch

from tests.rules.samples.tensors import index, t

aten = torch.ops.aten


def samples():
    yield from [(aten.mm.default, (t(5, 6), t(6, 3))), (aten.mm.default, (t(1, 2), t(2, 1)))]
    yield from [(aten.bmm.default, (t(3, 2, 4), t(3, 4, 5))), (aten.mv.default, (t(4, 5), t(5)))]
    yield from [(aten.dot.default, (t(5), t(5))), (aten.addmv.default, (t(4), t(4, 5), t(5)))]
    for bias in (t(3), t(5, 1), t(5, 3), t()):
        yield aten.addmm.default, (bias, t(5, 4), t(4, 3)), {"beta": 0.5, "alpha": 2}
    yield aten.baddbmm.default, (t(2, 5), t(3, 2, 4), t(3, 4, 5)), {"beta": 3}
    yield from [(aten.vdot.default, (t(5), t(5))), (aten.addr.default, (t(3), t(4), t(3)))]
    yield aten._int_mm.default, (index(9, 17, 16).to(torch.int8), index(9, 16, 8).to(torch.int8))
    yield aten.addbmm.default, (t(5), t(3, 2, 4), t(3, 4, 5)), {"beta": 3}
    yield aten._trilinear.default, (t(3, 4), t(5, 4, 2), t(3, 2), [1, 3], [0], [1, 2], [2, 3])
    x, y = t(2, 3, 4), t(2, 5, 4)
    yield from [(aten._cdist_forward.default, (x, y[0], 3.0, None)), (aten._euclidean_dist.default, (x, y))]
    yield aten._cdist_backward.default, (t(2, 3, 5), x, y, 3.0, torch.cdist(x, y, 3.0))
    yield aten.addmv.default, (t(), t(4, 5), t(5))
    yield from cuda_samples("meta")


def cuda_samples(device):
    """Products with a wider result, which only CUDA has. On meta tensors only shapes are checked."""
    a, b, bias = (t(*shape).to(device, torch.float16) for shape in [(3, 5, 4), (3, 4, 2), (5, 2)])
    yield aten.mm.dtype, (a[0], b[0], torch.float32)
    yield aten.bmm.dtype, (a, b, torch.float32)
    yield aten.addmm.dtype, (bias, a[0], b[0], torch.float32)

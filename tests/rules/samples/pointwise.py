import torch

from tests.rules.samples.tensors import index, t

aten = torch.ops.aten


def samples():
    for op in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.floor_divide.default):
        yield from [
            (op, (t(4, 5), t(4, 5))),
            (op, (t(3, 1, 4), t(5, 1))),
            (op, (t(5), 2.0)),
            (op, (t(5), t())),
        ]
    for op in (
        aten.mul.Scalar,
        aten.div.Scalar,
        aten.pow.Tensor_Scalar,
        aten.tril.default,
        aten.triu.default,
    ):
        yield op, (t(3, 4, 5), 2)
    for op in (aten.neg.default, aten.clone.default, aten.lift_fresh_copy.default, aten.tanh.default):
        yield op, (t(4, 5),)
    for dtype in (torch.int64, torch.float32, torch.float64):
        yield aten._to_copy.default, (3 * t(4, 5).float(),), {"dtype": dtype}
    yield aten.masked_fill.Tensor, (t(4, 5), t(5) > 0, t())
    yield aten.where.self, (t(4, 1) > 0, t(4, 5), t(5))
    for op in (aten._prelu_kernel.default, aten.complex.default, aten.polar.default, aten.rsub.Tensor):
        yield op, (t(4, 5), t(5))
    for op, options in [
        (aten.hardshrink_backward.default, (0.5,)),
        (aten.hardsigmoid_backward.default, ()),
        (aten.hardswish_backward.default, ()),
        (aten.hardtanh_backward.default, (-1, 1)),
        (aten.leaky_relu_backward.default, (0.1, False)),
        (aten.mish_backward.default, ()),
        (aten.softplus_backward.default, (1, 20)),
        (aten.softshrink_backward.default, (0.5,)),
        (aten._prelu_kernel_backward.default, (t(5),)),
        (aten.log_sigmoid_backward.default, (t(4, 5).abs(),)),
    ]:
        yield op, (t(4, 5), t(4, 5), *options)
    yield aten._standard_gamma_grad.default, (t(4, 5).exp(), t(4, 5).exp())
    yield aten._dirichlet_grad.default, (t(4, 5).sigmoid(), t(4, 5).sigmoid(), t(4, 5).exp() + 1)
    yield aten.elu_backward.default, (t(4, 5), 1, 1, 1, False, t(4, 5))
    for op in (aten.hardswish.default, aten.leaky_relu.default, aten.log_sigmoid_forward.default):
        yield op, (t(4, 5),)
    for op in (aten._conj_physical.default, aten._conj.default):
        yield op, (torch.complex(t(4, 5), t(4, 5)),)
    yield from [(op, (index(4, 4, 5), 2)) for op in (aten.floor_divide.Scalar, aten.isin.Tensor_Scalar)]
    yield from [
        (op, (index(9, 4, 5), torch.arange(2, 6))) for op in (aten.isin.Tensor_Tensor, aten.bucketize.Tensor)
    ]
    yield from [(aten.glu.default, (t(3, 10), -1)), (aten.glu_backward.default, (t(5, 3), t(10, 3), 0))]

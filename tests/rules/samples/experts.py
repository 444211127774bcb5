import torch

from funcpar.ops.experts.gates import ALONE, INTERLEAVED, Gate
from tests.rules.samples.tensors import index, t

fused = torch.ops.funcpar


def samples():
    x, ids, weights = t(5, 3), index(7, 5, 2), t(5, 2)  # The id 6 names no expert.
    clamped = Gate("silu", INTERLEAVED, 1.7, 0.5, up_min=-1.0, up_max=1.0, up_offset=1.0)
    for parameters in [
        (t(6, 8, 3), t(6, 3, 4), None, False, *Gate()),
        (t(6, 3, 6), t(6, 3, 3), t(6, 6), True, *clamped),
    ]:
        args = x, ids, weights, *parameters
        yield fused.experts.default, args
        yield fused.experts_backward.default, (t(5, 3), fused.experts(*args)[1], *args)
    args = x, ids, weights, t(3, 2, 3), t(3, 3, 2), None, False, *Gate("relu", ALONE)
    yield fused.experts_input_backward.default, (t(5, 3), fused.experts(*args)[1], *args)
    yield fused.routed_matmul.default, (t(5, 1, 3), ids, t(6, 2, 3), False)
    yield fused.routed_matmul.default, (t(5, 2, 3), ids, t(3, 3, 2), True)
    yield fused.routed_outer.default, (t(5, 1, 3), t(5, 2, 2), ids, 6)

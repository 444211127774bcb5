"""Norms with a 16-bit input and float32 parameters keep their statistics in float32, as in eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from funcpar import Mesh, P, shard

NORMS = {
    "batch": lambda x, w, b: torch.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5),
    "group": lambda x, w, b: torch.native_group_norm(x, w, b, 8, 4, 4, 2, 1e-5),
    "layer": lambda x, w, b: torch.native_layer_norm(x, [4], w, b, 1e-5),
    "instance": lambda x, w, b: (F.instance_norm(x, weight=w, bias=b),),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", NORMS)
def test_results_and_gradients_are_eagers(name, dtype):
    torch.manual_seed(0)
    x, cotangent = (torch.randn(8, 4, 4) + 30).to(dtype), torch.randn(8, 4, 4)
    weight, bias = torch.randn(4), torch.randn(4)

    def loss(x, weight):
        y, *statistics = NORMS[name](x, weight, bias)
        return (y * cotangent).sum(), statistics

    step = torch.func.grad(loss, argnums=(0, 1), has_aux=True)
    (dx, dweight), statistics = shard(step, Mesh(d=2), in_specs=(P("d"), P()))(x, weight)
    (expected_dx, expected_dweight), expected_statistics = step(x, weight)
    assert_close(statistics, expected_statistics)
    assert_close(dx, expected_dx, atol=0.02, rtol=0.02)
    # Layer norm's kernel sums the weight's gradient in 16 bits, so the order of the terms shows.
    tolerance = 0.05 if name == "layer" else 1e-3
    assert_close(dweight, expected_dweight, atol=tolerance, rtol=tolerance)

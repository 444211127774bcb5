import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from funcpar.ops import bitmask

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_format_by_hand(dtype):
    y = torch.tensor([[1, 0, -0.0, torch.nan, 0, 0, 0, torch.inf, 0, 2], [0] * 8 + [3, 0]], dtype=dtype)
    assert bitmask.pack(y).tolist() == [[0b10001001, 0b10], [0, 0b01]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(24,), (3, 1), (2, 3, 16), (5, 65), (0, 8), (3, 0)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_round_trip(dtype, shape, transposed):
    def draw():
        x = torch.randn(shape).to(dtype)
        return x.transpose(0, -1).contiguous().transpose(0, -1) if transposed else x

    y, grad = draw().relu(), draw()
    grad[y == 0] = torch.nan
    mask = bitmask.pack(y)
    assert (mask.shape, mask.dtype) == (bitmask.mask_shape(shape), torch.uint8)
    assert torch.equal(bitmask.unpack(mask, shape[-1]), y > 0)
    assert torch.equal(bitmask.select(grad, mask), torch.where(y > 0, grad, 0))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_vmap_packs_without_a_view_that_pytorch_2_11_cannot_map(dim):
    y, mapped = torch.randn(3, 16, 13).relu(), torch.vmap(bitmask.pack, dim)
    assert torch.equal(mapped(y), torch.stack([bitmask.pack(sample) for sample in y.unbind(dim)]))
    graph = make_fx(lambda y: mapped(y))(y).graph
    assert torch.ops.aten.view.dtype not in [node.target for node in graph.nodes]

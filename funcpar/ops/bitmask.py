"""Packs one bit for each element of a tensor `[..., C]` into a uint8 mask `[..., ceil(C / 8)]`, and back.

Bit `k` of byte `j` in a row belongs to column `8 * j + k`, and a last byte's spare bits are zero. The Triton
source in `funcpar.triton_kernels.bitmask` reads and writes the same format.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.autograd import under_torch_func


def mask_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape of the mask of a tensor `[..., C]`."""
    return *shape[:-1], (shape[-1] + 7) // 8


def pack(x: Tensor) -> Tensor:
    """Returns the mask of `x != 0`. For a ReLU's result that is where the gradient passes, NaN included."""
    bits = x.detach().bool()
    if spare_bits := -x.shape[-1] % 8:
        bits = F.pad(bits, (0, spare_bits))
    eights = bits.reshape(*mask_shape(x.shape), 8)
    if under_torch_func():  # Before PyTorch 2.13, vmap cannot view a tensor as another dtype.
        weights = 1 << torch.arange(8, dtype=torch.uint8, device=x.device)
        return (eights.to(torch.uint8) * weights).sum(-1, dtype=torch.uint8)
    # Eight booleans are one little-endian int64, whose bit `8 * k` this product moves to bit `56 + k`.
    # The sum above would make a CPU step of ResNet-50 about 3% slower.
    words = eights.contiguous().view(torch.int64).squeeze(-1)
    return ((words * 0x0102040810204080) >> 56).to(torch.uint8)


def unpack(mask: Tensor, n_cols: int, dtype: torch.dtype = torch.bool) -> Tensor:
    """Returns the mask's bits as the zeros and ones of a tensor `[..., n_cols]`."""
    every_byte = torch.arange(256, device=mask.device)[:, None]
    bits_of_byte = (every_byte >> torch.arange(8, device=mask.device)) & 1
    return F.embedding(mask.int(), bits_of_byte.to(dtype)).flatten(-2)[..., :n_cols]


def select(x: Tensor, mask: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns `x` where the mask's bit is set, and zero elsewhere, even in place of NaN."""
    return where_positive(unpack(mask, x.shape[-1], x.dtype), x, out)


def where_positive(condition: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns `torch.where(condition <= 0, 0, x)`, by ReLU's backward op, which a CPU runs far faster."""
    if out is None:
        return torch.ops.aten.threshold_backward.default(x, condition, 0)
    return torch.ops.aten.threshold_backward.grad_input(x, condition, 0, grad_input=out)


def signature_terms(n_cols: int) -> tuple[str, str]:
    """Returns the terms for a tensor's last dimension and its mask's, in a sharding rule's signature.

    That dimension may be split between bytes, and only if all the bytes are full.
    """
    if n_cols % 8:
        return "_", "_"
    return "(b 8)", "b"

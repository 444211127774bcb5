"""The fused ops written out in eager PyTorch, as the answers that their kernels must give.

Random bits come from the definition of Philox and of its counters, by none of the code that the ops run.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.core.philox import WORD, philox


def _words(key: Tensor, stream: int, rows: Tensor, n_cols: int, group_size: int) -> Tensor:
    """int64 `[rows, groups, 4]`: the four 32-bit words of each group of neighbouring columns."""
    groups = torch.arange(-(-n_cols // group_size), device=rows.device)
    counter = groups[None], rows[:, None] >> 32, rows[:, None] & WORD, stream
    return torch.stack(philox(counter, key.tolist()), dim=-1)


def uniform(key: Tensor, stream: int, rows: Tensor, n_cols: int, dtype: torch.dtype) -> Tensor:
    """The first `n_cols` columns of these rows of a random matrix."""
    if dtype == torch.float32:
        bits, integers = 24, _words(key, stream, rows, n_cols, 4) >> 8
    else:
        words = _words(key, stream, rows, n_cols, 2)
        bits, integers = 53, (words[..., 0::2] % 2**21) * 2**32 + words[..., 1::2]
    return integers.flatten(1)[:, :n_cols].to(dtype) * 2.0**-bits


def _kept(key: Tensor, stream: int, shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    odd = _words(key, stream, torch.arange(math.prod(shape[:-1]), device=device), shape[-1], 8)
    even = (odd % 2**16) * 2**16 + (odd >> 16)
    draws = torch.stack([even, odd], dim=-1).flatten(1)[:, : shape[-1]]
    return (draws >= round(p * 2**32)).reshape(shape)


def dropout(x: Tensor, key: Tensor, p: float, stream: int = 0) -> Tensor:
    return x * _kept(key, stream, x.shape, p, x.device) / (1 - p)


def bias_gelu(x: Tensor, bias: Tensor, approximate: str) -> Tensor:
    return F.gelu(x + bias, approximate=approximate).to(x.dtype)


def bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor, p: float, *, key: Tensor) -> Tensor:
    return residual + dropout(x if bias is None else x + bias, key, p).to(x.dtype)


def add_relu(x: Tensor, z: Tensor) -> Tensor:
    return torch.relu(x + z)


def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    training: bool,
    relu: bool = False,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As PyTorch's, it computes in the dtype of the statistics, with a momentum of 0.1 and `eps=1e-5`."""
    rows = x.to(running_mean.dtype).flatten(0, -2)
    mean, var = running_mean, running_var
    if training:
        mean, var = rows.mean(0), rows.var(0, correction=0)
        running_mean, running_var = running_mean.lerp(mean, 0.1), running_var.lerp(rows.var(0), 0.1)
    y = ((rows - mean) / (var + 1e-5).sqrt() * weight + bias).to(x.dtype).reshape(x.shape)
    y = y if residual is None else y + residual
    return torch.relu(y) if relu else y, running_mean, running_var


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor,
    p: float,
    stream: int,
    causal: bool,
    scale: float,
) -> Tensor:
    """A query that may see no key gets zeros, as in `scaled_dot_product_attention`."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * scale
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
    if causal:
        seen = seen.tril()
    if mask is not None and mask.dtype == torch.bool:
        seen = seen & mask
    elif mask is not None:
        scores = scores + mask
    sees_any = seen.any(-1, keepdim=True)
    weights = scores.masked_fill(~seen & sees_any, -math.inf).softmax(-1) * sees_any
    return dropout(weights, key, p, stream) @ v

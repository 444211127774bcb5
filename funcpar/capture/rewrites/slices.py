"""Joins the gradients of a tensor's slices with one `cat`, where autograd pads and adds them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar._torch.sizes import always_equal
from funcpar.capture.rewriter import Rewrite, Rewriter

aten = torch.ops.aten


class Padded(NamedTuple):
    """A note on a value which says that it is zero, except for these parts along `dim`."""

    dim: int
    parts: list[tuple[int, Tensor]]
    """Each part, with the position at which it starts."""


def _slice_backward(
    rewriter: Rewriter, grad: Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Any:
    if all(type(each) is int for each in (sizes[dim], grad.shape[dim], start, end, step)) and step == 1:
        first, _, _ = slice(start, end).indices(sizes[dim])
        rewriter.notes[id(rewriter.out)] = Padded(dim % len(sizes), [(first, grad)])
    return NotImplemented


def _add(rewriter: Rewriter, x: Any, y: Any, alpha: Any = 1) -> Any:
    left, right = rewriter.notes.get(id(x)), rewriter.notes.get(id(y))
    if not (isinstance(left, Padded) and isinstance(right, Padded)) or left.dim != right.dim or alpha != 1:
        return NotImplemented
    if not always_equal(x.shape, y.shape) or x.dtype != y.dtype:
        return NotImplemented
    parts = sorted(left.parts + right.parts, key=lambda part: part[0])
    rewriter.notes[id(rewriter.out)] = Padded(left.dim, parts)
    end = 0
    for start, part in parts:
        if start != end:
            return NotImplemented
        end += part.shape[left.dim]
    return torch.cat([part for _, part in parts], left.dim) if end == x.shape[left.dim] else NotImplemented


TABLE: dict[Op, Rewrite] = {aten.slice_backward.default: _slice_backward, aten.add.Tensor: _add}

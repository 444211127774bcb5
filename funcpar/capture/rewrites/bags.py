"""Rewrites embedding bags that sum or average as a lookup and a scatter.

The table's rows, its columns and the indices can then all be split, wherever the bags begin.
"""

from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op, argument_values
from funcpar.capture.rewriter import Rewrite, Rewriter, wide

aten = torch.ops.aten
_MEAN, _MAX = 1, 2  # These are ATen's numbers for the modes.


def _bags(indices: Tensor, offsets: Tensor, count: int, padding_index: int) -> tuple[Tensor, Tensor | None]:
    """Returns each index's bag, and a mask of the indices that are padding, or None if none can be."""
    positions = torch.arange(indices.shape[0], dtype=offsets.dtype, device=offsets.device)
    bags = torch.searchsorted(offsets[:count], positions, right=True) - 1
    is_padding = (indices == padding_index) if padding_index >= 0 else None
    return bags, is_padding


def _bag_sizes(bags: Tensor, is_padding: Tensor | None, count: int) -> Tensor:
    """Returns a column with the divisor of each bag's mean, which is 1 for an empty bag."""
    counted = torch.ones_like(bags) if is_padding is None else (~is_padding).long()
    return bags.new_zeros(count).index_add(0, bags, counted).clamp(min=1).unsqueeze(1)


def _weighted(rows: Tensor, weights: Tensor | None, is_padding: Tensor | None) -> Tensor:
    """Multiplies each row by its weight, and zeroes those of padding."""
    if weights is not None:
        rows = rows * weights.unsqueeze(1)
    if is_padding is not None:
        rows = rows.masked_fill(is_padding.unsqueeze(1), 0)
    return rows


def _forward(op: Op) -> Rewrite:
    def rewrite(rewriter: Rewriter, *args: Any) -> Any:
        table, indices, offsets, _, mode, _, weights, _, padding_index = argument_values(op, args, {})
        count, width = rewriter.out[0].shape
        if mode == _MAX or count == 0 or indices.shape[0] == 0:
            return NotImplemented
        bags, is_padding = _bags(indices, offsets, count, padding_index)
        rows = _weighted(wide(aten.embedding(table, indices)), weights, is_padding)
        result = rows.new_zeros(count, width).index_add(0, bags, rows)
        if mode == _MEAN:
            result = result / _bag_sizes(bags, is_padding, count)
        # The other results serve the op's own backward, so this call is nearly always dropped as unused.
        _, *for_backward = op(*args)
        return result, *for_backward

    return rewrite


def _table_gradient(rewriter: Rewriter, *args: Any) -> Any:
    values = argument_values(aten._embedding_bag_backward.default, args, {})
    grad, indices, offsets, _, _, _, height, scale_by_frequency, mode, sparse, weights, padding_index = values
    if mode == _MAX or scale_by_frequency or sparse or grad.shape[0] == 0 or indices.shape[0] == 0:
        return NotImplemented
    bags, is_padding = _bags(indices, offsets, grad.shape[0], padding_index)
    if mode == _MEAN:
        grad = grad / _bag_sizes(bags, is_padding, grad.shape[0])
    rows = _weighted(aten.embedding(grad, bags), weights, None)
    return aten.embedding_dense_backward(rows, indices, height, padding_index, False)


def _weights_gradient(rewriter: Rewriter, *args: Any) -> Any:
    values = argument_values(aten._embedding_bag_per_sample_weights_backward.default, args, {})
    grad, table, indices, offsets, _, _, padding_index = values
    if grad.shape[0] == 0 or indices.shape[0] == 0:
        return NotImplemented
    bags, is_padding = _bags(indices, offsets, grad.shape[0], padding_index)
    products = wide(aten.embedding(table, indices)) * aten.embedding(grad, bags)
    return _weighted(products, None, is_padding).sum(1)


TABLE: dict[Op, Rewrite] = {
    aten._embedding_bag.default: _forward(aten._embedding_bag.default),
    aten._embedding_bag_forward_only.default: _forward(aten._embedding_bag_forward_only.default),
    aten._embedding_bag_backward.default: _table_gradient,
    aten._embedding_bag_per_sample_weights_backward.default: _weights_gradient,
}

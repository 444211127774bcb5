"""Rewrites a tape that has checks of values, so that a GPU can run on past one that has failed.

The host hears of a failure only later. Meanwhile the ops that the check was there to protect would trip an
assertion in their kernels, which breaks the CUDA context. So after a failure they get harmless operands.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import Op, argument_values, parameters_of, split_arguments
from funcpar.capture.rewriter import Rewrite, Rewriter
from funcpar.capture.tape import Record
from funcpar.core.nested import map_tensors
from funcpar.ir.graph import BACKWARD
from funcpar.ops.value_check import check_op

aten = torch.ops.aten

_INDEX_PARAMETERS = {"index", "indices", "target", "targets"}
"""An integer tensor under one of these names holds positions, for which 0 is harmless."""
_HARMLESS_VALUES: dict[Op, dict[str, int]] = {
    aten.multinomial.default: {"self": 1},
    aten.poisson.default: {"self": 0},
    aten.binary_cross_entropy.default: {"self": 0, "target": 0},
}
"""The ops whose kernels assert that numbers are in a range, with a number in it for each parameter."""


def rewrites_after_checks(tape: list[Record]) -> dict[Op, Rewrite]:
    """Returns the table of rewrites for one run over this tape."""
    protector = _Protector()
    table: dict[Op, Rewrite] = {}
    made_by_rewrites = {aten.embedding.default, aten.embedding_dense_backward.default}
    for op in {record.op for record in tape} | made_by_rewrites:
        if op in _HARMLESS_VALUES or any(each.name in _INDEX_PARAMETERS for each in parameters_of(op)):
            table[op] = functools.partial(protector.protect, op)
    table[check_op] = protector.note_check
    table[aten.masked_scatter.default] = _masked_scatter
    table[aten.masked_scatter_backward.default] = _masked_scatter_backward
    return table


class _Protector:
    """Follows the checks on a GPU along a tape, and protects the ops after them."""

    def __init__(self) -> None:
        self._passed: list[Tensor] = []

    def note_check(self, rewriter: Rewriter, passed: Tensor, quoted: Sequence[Tensor], index: int) -> Any:
        # A backward pass takes all that depends on a cotangent to be linear in it, and an index is not.
        maker = rewriter.maker(passed)
        if passed.is_cuda and (maker is None or maker.phase != BACKWARD):
            self._passed.append(passed)
        return NotImplemented

    def protect(self, op: Op, rewriter: Rewriter, *args: Any, **kwargs: Any) -> Any:
        if not self._passed:
            return NotImplemented
        values = argument_values(op, args, kwargs)
        for position, parameter in enumerate(parameters_of(op)):
            values[position] = map_tensors(
                functools.partial(self._harmless, op, parameter.name), values[position]
            )
        args, kwargs = split_arguments(op, values)
        return op(*args, **kwargs)

    def _harmless(self, op: Op, parameter: str, operand: Tensor) -> Tensor:
        """Returns the operand as it is if all checks so far have passed, and otherwise a harmless one."""
        is_index = parameter in _INDEX_PARAMETERS and operand.dtype in (torch.int32, torch.int64)
        harmless = 0 if is_index else _HARMLESS_VALUES.get(op, {}).get(parameter)
        if harmless is None or not operand.is_cuda:
            return operand
        self._passed = [functools.reduce(torch.logical_and, self._passed)]
        return torch.where(self._passed[0], operand, harmless)


class _Lookup(NamedTuple):
    """A `masked_scatter` as a lookup in a table. The source and the result are both cut into rows."""

    width: int
    """The length of a row."""
    is_replaced: Tensor
    """For each row of the result, whether it comes from the source. Its last dimension has the size 1."""
    source_rows: Tensor
    """For each row of the result, the number of its row in the source, or 0 if it has none."""


def _as_lookup(mask: Tensor, shape: torch.Size, source_size: int) -> _Lookup:
    """Describes a `masked_scatter` into a tensor of this shape. If the mask is broadcast along the last
    dimension, a row is that whole dimension. Otherwise it is one element."""
    mask = mask.expand(shape)
    if mask.stride(-1) == 0 and source_size % shape[-1] == 0:
        is_replaced, width = mask[..., 0], shape[-1]
    else:
        is_replaced, width = mask, 1
    replaced_so_far = is_replaced.flatten().cumsum(0).view(is_replaced.shape)
    source_rows = (replaced_so_far - 1) * is_replaced
    return _Lookup(width, is_replaced.unsqueeze(-1), source_rows)


def _masked_scatter(rewriter: Rewriter, x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """Rewrites the op with which models put an image's features among their tokens, once they have checked
    the count. As a lookup it can be protected and split, and its backward does not wait for the GPU."""
    shape = rewriter.out.shape
    if not (shape and shape.numel() and source.numel()):
        return NotImplemented
    width, is_replaced, rows = _as_lookup(mask, shape, source.numel())
    found = aten.embedding.default(source.reshape(-1, width), rows)
    return torch.where(is_replaced, found, x.expand(shape).reshape(found.shape)).reshape(shape)


def _masked_scatter_backward(rewriter: Rewriter, grad: Tensor, mask: Tensor, sizes: Sequence[int]) -> Any:
    source_size = rewriter.out.numel()
    if not (grad.ndim and grad.numel() and source_size and grad.is_floating_point()):
        return NotImplemented
    width, is_replaced, rows = _as_lookup(mask, grad.shape, source_size)
    grad = torch.where(is_replaced, grad.reshape(*rows.shape, width), 0)
    return aten.embedding_dense_backward.default(grad, rows, source_size // width, -1, False).view(sizes)

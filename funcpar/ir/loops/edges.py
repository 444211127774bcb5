"""Defines the two kinds of node through which values cross the edge of a loop. Both stand inside it.

One *takes* the turn's slice of a whole value. The other adds the turn's slice, or its term, to a *total*,
which exists from before the first turn and is complete after the last.
"""

import dataclasses
import functools

import torch

from funcpar.core.layout import Grid, Layout, peel, replicated
from funcpar.core.meta import Meta
from funcpar.ir.graph import Node
from funcpar.rules.binding import Bound, bind
from funcpar.rules.interpreter import Strategy
from funcpar.rules.notation import Call, Rule, Sizes
from funcpar.rules.reshard import ReshardStep


def _bytes_of_copy(sizes: Sizes) -> float:
    return 2 * sizes["..."] * sizes.call.out.dtype.itemsize


def _bytes_of_addition(sizes: Sizes) -> float:
    return _bytes_of_copy(sizes) + sizes["..."] * sizes.call.self.dtype.itemsize


_TAKE = Rule("... -> ...", flops=0, bytes=_bytes_of_copy)
_COLLECT = Rule("... -> ...", flops=0, bytes=_bytes_of_copy)
_ACCUMULATE = Rule("... -> ...", linear=["self"], bytes=_bytes_of_addition)
_RULES = {"take_slice": _TAKE, "collect": _COLLECT, "accumulate": _ACCUMULATE}


def edge_name(node: Node) -> str | None:
    """Returns what reports call a node on a loop's edge, and None for any other node."""
    return next((name for name, rule in _RULES.items() if node.bound_rule.rule is rule), None)


def takes_slice(node: Node) -> bool:
    return node.bound_rule.rule is _TAKE


def makes_total(node: Node) -> bool:
    return node.bound_rule.rule is _COLLECT or node.bound_rule.rule is _ACCUMULATE


def total_dtype(meta: Meta, layout: Layout) -> torch.dtype:
    """Returns the dtype of the total of a value that has this layout in time. Terms add up in 32 bits."""
    is_narrow = meta.dtype in (torch.float16, torch.bfloat16)
    return torch.float32 if layout.partial and is_narrow else meta.dtype


def taking(reader: Node, meta: Meta, layout: Layout, whole: int, result: int) -> Node:
    """Returns the node that gives a whole value this layout in time. Only the first turn has a term."""
    bound = _bound("take_slice", meta, meta.dtype)
    in_time = Strategy((replicated(meta.ndim),), (layout,), _splits(bound, layout))
    return Node(bound, bound.call, (whole,), (result,), reader.phase, reader.origin, in_time=in_time)


def totalling(maker: Node, meta: Meta, layout: Layout, value: int, total: int) -> Node:
    """Returns the node that puts a value, which has this layout in time, into its total."""
    bound = _bound("accumulate" if layout.partial else "collect", meta, total_dtype(meta, layout))
    in_time = Strategy((layout,), (replicated(meta.ndim),), _splits(bound, layout))
    return Node(bound, bound.call, (value,), (total,), maker.phase, maker.origin, in_time=in_time)


def edge_step(node: Node, strategy: Strategy, grid: Grid) -> ReshardStep | None:
    """Returns the step in time from the whole value to the turn's, if a node takes one or collects slices."""
    if not takes_slice(node) and node.bound_rule.rule is not _COLLECT:
        return None
    axis, (operand,), (result,) = len(grid) - 1, strategy.operands, strategy.results
    whole, in_turn = (operand, result) if takes_slice(node) else (result, operand)
    if peeled := peel(node.call.out.shape, in_turn, axis, grid):
        return ReshardStep("slice", (axis,), whole, in_turn, splits=peeled[1:])
    return ReshardStep("keep_on_first", (axis,), whole, in_turn) if takes_slice(node) else None


@functools.lru_cache(maxsize=1024)
def _bound(name: str, meta: Meta, dtype: torch.dtype) -> Bound:
    operand = dataclasses.replace(meta, sum_dtype=None)
    call = Call(torch.ops.aten.clone.default, (operand, None), (dataclasses.replace(operand, dtype=dtype),))
    return bind(_RULES[name], call)


def _splits(bound: Bound, layout: Layout) -> tuple:
    """Returns a strategy's `splits` for a layout in time of the edge's one operand."""
    (term,) = bound.operands
    return tuple((factors[0], split) for factors, splits in zip(term, layout.dims) for split in splits)

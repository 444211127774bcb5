"""Rotates queries and keys in one launch, in forward and in backward."""

from collections.abc import Hashable
from typing import Any

from funcpar.ir.graph import Node
from funcpar.ir.merges.merger import Merge, Merger, Table
from funcpar.ops import rotary


def _queries_and_keys(merger: Merger, node: Node) -> Merge | None:
    wanted = _all_but_heads(merger, node)
    for other in reversed(merger.recent):
        if other.call.op is not rotary.SINGLE.op or _all_but_heads(merger, other) != wanted:
            continue
        q, k = sorted([other, node], key=lambda each: -each.call.x.shape[1])
        has_one_key_head = k.call.x.template[1] == 1  # It lies alike in memory before the tokens and after.
        if q.call.heads_first == k.call.heads_first or has_one_key_head:
            arguments = q.call.x, k.call.x, *q.call.values[1:]
            operands, results = [q.operands[0], *k.operands], [*q.results, *k.results]
            return Merge([other], [merger.node(node, rotary.PAIR.op, arguments, operands, results)])
    return None


def _all_but_heads(merger: Merger, node: Node) -> tuple[Any, ...]:
    """Returns what two rotations must have in common in order to share a launch."""
    call, (x, *tables) = node.call, node.operands
    batch, _, length, depth = call.x.template
    rotation = call.width, call.interleaved, call.transposed, call.dtype
    sources = [_view_of(merger, table) for table in tables]
    return batch, length, depth, call.x.dtype, call.cos, call.sin, rotation, sources, merger.cotangents[x]


def _view_of(merger: Merger, value: int) -> Hashable:
    """Returns what is equal for two values that are the same view of one."""
    maker = merger.makers.get(value)
    if maker is None or not maker.is_view or maker.pin is not None:
        return value
    return maker.call, maker.results.index(value), _view_of(merger, maker.operands[0])


TABLE: Table = {rotary.SINGLE.op: [_queries_and_keys]}

"""Lists a node's strategies on a mesh with an axis in time, on which its strategy is already settled."""

import functools
from collections.abc import Sequence

from funcpar.core.layout import Grid, Layout, Shape, peel
from funcpar.core.monoids import MONOIDS
from funcpar.core.turns import time_axis
from funcpar.ir.graph import Node
from funcpar.ir.loops.edges import makes_total, takes_slice
from funcpar.rules.interpreter import AxisGroups, AxisOption, Cuts, Strategy, expand


def strategies_of(
    node: Node, grid: Grid, cuts: Sequence[Cuts], partial: frozenset[int] | None = None, tied: AxisGroups = ()
) -> list[Strategy]:
    """Returns what `expand` does, but only the strategies that agree with the node's strategy in time."""
    axis, bound, in_time = time_axis(grid), node.bound_rule, node.in_time
    if axis is None or in_time is None:
        return expand(bound, grid, cuts, partial, fixed={} if axis is None else {axis: None}, tied=tied)

    is_edge = takes_slice(node) or makes_total(node)
    terms = frozenset(index for index, layout in enumerate(in_time.operands) if layout.partial)
    option: AxisOption = None if is_edge else terms or None
    for factor, split in in_time.splits:
        option = factor, split._replace(axis=axis)

    shapes = [meta.shape for meta in bound.call.operands + bound.call.results]
    found = []
    for plain in expand(bound, grid, cuts, partial, fixed={axis: option}, tied=tied):
        strategy = _across_edge(node, plain, grid) if is_edge else plain
        if strategy is None:
            continue
        tensors = zip(shapes, strategy.operands + strategy.results, in_time.operands + in_time.results)
        if all(_has_slices_of(*tensor, grid) for tensor in tensors):
            found.append(strategy)
    return found


def _across_edge(node: Node, plain: Strategy, grid: Grid) -> Strategy | None:
    """Turns a strategy that keeps a layout into one that changes it along the axis in time alone."""
    assert node.in_time
    axis, (layout,) = len(grid) - 1, plain.results
    (in_time,) = node.in_time.results if takes_slice(node) else node.in_time.operands
    whole = in_turn = layout
    if in_time.monoid:
        cuts_parts = MONOIDS[in_time.monoid].has_parts and layout.dims[0]
        if cuts_parts or layout.monoid not in (None, in_time.monoid):
            return None
        in_turn = layout.with_partial((*layout.partial, axis), in_time.monoid)
    elif any(in_time.dims):
        peeled = peel(node.call.out.shape, layout, axis, grid)
        if peeled is None:
            return None
        whole, _, _ = peeled
    operand, result = (whole, in_turn) if takes_slice(node) else (in_turn, whole)
    return Strategy((operand,), (result,), plain.splits)


@functools.lru_cache(maxsize=1 << 14)
def _has_slices_of(shape: Shape, layout: Layout, in_time: Layout, grid: Grid) -> bool:
    """Returns whether all ranks together hold, in each turn, just the slice that `in_time` gives it."""
    axis = len(grid) - 1
    while mesh_axes := [each for each in layout.split_axes if each != axis]:
        peeled = next(filter(None, (peel(shape, layout, each, grid) for each in mesh_axes)), None)
        if peeled is None:
            return False
        layout, _, _ = peeled
    return layout.dims == tuple(
        tuple(split._replace(axis=axis) for split in splits) for splits in in_time.dims
    )

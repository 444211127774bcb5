"""Says how to list fewer strategies for each op, where listing them all would take too long.

An op's strategies grow exponentially with the mesh's axes. So axes are tied into groups that act as one axis,
and each group may split an op in only a few ways. The same groups serve all ops, so that neighbouring ops
still have layouts in common. Data parallelism and FSDP need one group, and Megatron's layout two.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from funcpar.core.layout import Grid
from funcpar.core.links import within_node
from funcpar.core.spec import Pin
from funcpar.core.turns import without_turns
from funcpar.planner.request import Request
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import AxisGroups, Cut

_MANY_SPLITS, _FEWER_SPLITS, _FEWEST_SPLITS = 8, (5, 3), (2, 1)
_STRATEGY_WORK, _GROWTH_WITH_TIED_AXIS = 60_000, 3
"""The work of listing one strategy and the routes between its layouts, and the factor for each further axis
of a group. A route goes an axis at a time, and so passes through layouts that no strategy has."""
_NEW_ENTRY_WORK = 100
"""The work of making one entry of a table of costs. It also keeps the tables' memory within bounds."""
_SWEEPS, _UNFOLDED = 50, 8
"""How often the solver should be able to read every table, and how many copies of one it may fail to fold."""

CutsByDim = tuple[tuple[Cut, ...], ...]
"""For each dimension of a value, or each factor of an op, the ways in which one axis may cut it."""
CutsByAxis = tuple[CutsByDim, ...]


class OpKind(NamedTuple):
    """What decides how many strategies an op has."""

    bound: Bound
    cuts: CutsByAxis


class Pruning(NamedTuple):
    """A restriction of every op's strategies, and of every input's and output's layouts."""

    groups: AxisGroups
    """The groups of mesh axes. All the axes of a group do the same to an op or a value."""
    most_splits: int
    """The most ways in which one group may split an op or a value."""


def choose_pruning(request: Request, kinds: Counter[OpKind], affordable_work: float) -> Pruning | None:
    """Returns the weakest pruning under which ops of these kinds are affordable, or else the strongest.

    Returns None if they are affordable without any.
    """
    if not single_axes(request.grid) or listing_work(request.grid, kinds, None) <= affordable_work:
        return None
    *weaker, strongest = _prunings(request)
    affordable = (each for each in weaker if listing_work(request.grid, kinds, each) <= affordable_work)
    return next(affordable, strongest)


def listing_work(grid: Grid, kinds: Counter[OpKind], pruning: Pruning | None) -> float:
    """Estimates the work of listing the strategies of these ops, and of reading the tables between them."""
    groups, most_splits = pruning or (single_axes(grid), math.inf)
    strategy_work = _STRATEGY_WORK * _GROWTH_WITH_TIED_AXIS ** (len(single_axes(grid)) - len(groups))
    work = 0.0
    for kind, copies in kinds.items():
        strategies = _count_strategies(kind, groups, most_splits)
        entries = len(kind.bound.operands) * strategies**2
        work += strategies * strategy_work + (_NEW_ENTRY_WORK + _SWEEPS * min(copies, _UNFOLDED)) * entries
    return work


def best_cuts(
    cuts: CutsByDim, pinned: Sequence[Sequence[Cut]], sizes: Sequence[int], count: int
) -> CutsByDim:
    """Keeps `count` of the cuts of some dimensions, which have these sizes.

    First come those that follow a pin, then one cut of each dimension, then a second of each, and so on.
    Among equals, a larger dimension comes first.
    """
    ranked = sorted(
        (cut not in pinned[dim], position, -sizes[dim], dim, cut)
        for dim, of_dim in enumerate(cuts)
        for position, cut in enumerate(of_dim)
    )
    kept = {(dim, cut) for *_, dim, cut in ranked[:count]}
    return tuple(tuple(cut for cut in of_dim if (dim, cut) in kept) for dim, of_dim in enumerate(cuts))


def single_axes(grid: Grid) -> AxisGroups:
    """Returns a group of its own for each axis that has several devices."""
    return tuple((axis,) for axis, size in enumerate(without_turns(grid)) if size > 1)


def all_pins(request: Request) -> list[tuple[int, Pin]]:
    """Returns each pin of an input, an output or a node, with its value."""
    output_pins = [output.pin for output in request.outputs]
    pins = [*enumerate(request.inputs), *zip(request.graph.outputs, output_pins), *request.pins.items()]
    return [(value, pin) for value, pin in pins if pin is not None]


def _count_strategies(kind: OpKind, groups: AxisGroups, most_splits: float) -> float:
    """Estimates an op's strategies. Each group that came before adds one more place to nest a split in."""
    count = 1.0
    for earlier_groups, group in enumerate(groups):
        splits = min(sum(map(len, kind.cuts[group[0]])), most_splits)
        count *= 1 + len(kind.bound.linear) + (splits + earlier_groups / 2 if splits else 0)
    return count


def _use_of_axis(pin: Pin, axis: int) -> Hashable:
    """Returns what a pin does with an axis, in a form that is equal for two axes if they can be tied."""
    for dim, splits in enumerate(pin.layout.dims):
        for position, split in enumerate(splits):
            if split.axis == axis:
                # A group nests in the mesh's order, so it cannot follow a pin that nests in another.
                later_axes_outside = [each.axis for each in splits[:position] if each.axis > axis]
                return dim, split.outer, split.inner, tuple(later_axes_outside)
    return axis in pin.free


def _prunings(request: Request) -> Iterator[Pruning]:
    """Yields ever stronger prunings. They tie only axes that the pins use alike."""
    groups, pins = single_axes(request.grid), all_pins(request)
    pin_use = {axis: [_use_of_axis(pin, axis) for _, pin in pins] for (axis,) in groups}
    yield Pruning(groups, _MANY_SPLITS)
    while True:
        fewer = _with_two_tied(groups, request, pin_use)
        if len(groups) <= 2 or fewer is None:
            yield from (Pruning(groups, count) for count in _FEWER_SPLITS)
        if fewer is None:
            break
        groups = fewer
        yield Pruning(groups, _MANY_SPLITS)
    yield from (Pruning(groups, count) for count in _FEWEST_SPLITS)


def _with_two_tied(
    groups: AxisGroups, request: Request, pin_use: Mapping[int, Sequence[Hashable]]
) -> AxisGroups | None:
    """Joins two groups if the pins allow it. It prefers equal links, then neighbours, then small groups."""
    grid, hardware = request.grid, request.hardware

    def badness(pair: AxisGroups) -> tuple[bool, int, int]:
        first, second = pair
        links_differ = within_node(hardware, grid, first) != within_node(hardware, grid, second)
        return links_differ, second[0] - first[-1], math.prod(grid[axis] for axis in first + second)

    pairs = [(a, b) for a, b in itertools.combinations(groups, 2) if pin_use[a[0]] == pin_use[b[0]]]
    if not pairs:
        return None
    first, second = min(pairs, key=badness)
    joined = tuple(sorted(first + second))
    return tuple(joined if group == first else group for group in groups if group != second)

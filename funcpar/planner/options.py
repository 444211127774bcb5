"""Lists what the search may choose from: the strategies of each op, and the layouts of inputs and outputs."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from funcpar.core.layout import Shape, Split, fits, make_layout, peel, replicated, storable
from funcpar.core.spec import Pin
from funcpar.core.turns import time_axis, without_turns
from funcpar.ir.dimensions import DimensionClasses, PinnedCut, pinned_cuts
from funcpar.ir.graph import FORWARD, UPDATE, Node
from funcpar.ir.loops.strategies import strategies_of
from funcpar.ir.regions import backward_regions, hardware_running
from funcpar.planner.ports import Layouts
from funcpar.planner.pruning import (
    CutsByAxis,
    OpKind,
    all_pins,
    best_cuts,
    choose_pruning,
    listing_work,
    single_axes,
)
from funcpar.planner.request import Request
from funcpar.planner.tables import TableCache
from funcpar.rules.interpreter import AxisGroups, Strategy, work


class OpOptions(NamedTuple):
    """The strategies that one op may take, and the seconds that each computes for in all its turns."""

    strategies: list[Strategy]
    costs: np.ndarray
    operands: list[Layouts]
    results: list[Layouts]
    """For each operand and each result, its layout under each strategy."""
    may_be_partial_sum: tuple[bool, ...]
    """For each result, whether some strategy leaves it as a partial sum."""
    least_cost: float
    cost_floor: float
    """No strategy costs less, not even one that was pruned."""


class OptionFinder:
    """Finds the options of the ops and values of one request's graph.

    If solving with all of them would take more than `affordable_work`, it prunes them.
    """

    def __init__(self, request: Request, tables: TableCache, affordable_work: float) -> None:
        self._request, self._graph, self._grid, self._tables = request, request.graph, request.grid, tables
        self._hardware = hardware_running(request.graph, request.hardware)
        self._classes = DimensionClasses(self._graph, self._grid)
        pinned = _pinned_cuts_by_axis(request)
        all_pinned = itertools.chain(*pinned.values())
        self._all_cuts = self._classes.cuts(all_pinned, with_plain_splits=True, with_stripes=True)

        # On some axes, ops may only follow the splits that are pinned there.
        axes = range(len(self._grid))
        following_axes = axes if request.keeps_splits else data_parallel_axes(request, FORWARD)
        following_axes_in_update = data_parallel_axes(request, UPDATE)
        self._cuts_by_axis = [self._all_cuts for _ in axes]
        self._update_cuts_by_axis = [self._all_cuts for _ in axes]
        for axis in following_axes:
            self._cuts_by_axis[axis] = self._classes.cuts(
                pinned[axis], with_plain_splits=False, with_stripes=not request.keeps_splits
            )
        for axis in following_axes_in_update:
            self._update_cuts_by_axis[axis] = self._cuts_by_axis[axis]

        self._factor_classes = list(map(self._classes.of_factors, range(len(self._graph.nodes))))
        self._node_cuts = list(map(self._cuts_of_node, self._graph.nodes, self._factor_classes))
        kinds = Counter(
            OpKind(node.bound_rule, cuts) for node, cuts in zip(self._graph.nodes, self._node_cuts)
        )
        self.pruning = choose_pruning(request, kinds, affordable_work)
        """How the options are restricted, or None if all are listed."""
        self.listing_work = listing_work(self._grid, kinds, self.pruning)
        if self.pruning:
            self._pinned_cuts = [self._classes.cuts(pinned[axis], with_plain_splits=False) for axis in axes]

    def of_value(self, value: int, pin: Pin | None, at_boundary: bool = True) -> Layouts:
        """Returns a value's pinned layout, followed by those that add splits over the pin's free axes.

        A value `at_boundary` is held by the caller, and so gets only layouts that a DTensor can state.
        """
        shape = self._graph.values[value].shape
        classes = self._classes.of_dims(value)
        of_one_axis = tuple(self._all_cuts.get(each, ()) for each in classes)
        cuts = self._pruned((of_one_axis,) * len(self._grid), classes, shape)
        return self._tables.get(
            (shape, pin, cuts, at_boundary, self._tied),
            lambda: self._layouts_under(pin, shape, cuts, at_boundary),
        )

    def of_node(self, number: int, partial_operands: frozenset[int]) -> OpOptions:
        """Returns a node's options. `partial_operands` are the indices of those that may be partial sums."""
        node = self._graph.nodes[number]
        pinned: Layouts = ()
        if node.pin is not None:
            (value,) = node.results
            pinned = self.of_value(value, self._request.pins[value], at_boundary=False)
        if pinned and node.in_time is None:
            return self._tables.get(
                (node.bound_rule, id(pinned)),
                lambda: self._priced(node, [Strategy((layout,), (layout,)) for layout in pinned]),
            )
        factors = node.bound_rule.splittable
        sizes = [node.bound_rule.sizes[factor] for factor in factors]
        cuts = self._pruned(self._node_cuts[number], self._factor_classes[number], sizes)

        def make() -> OpOptions:
            by_factor = [dict(zip(factors, of_axis)) for of_axis in cuts]
            strategies = strategies_of(node, self._grid, by_factor, partial_operands, self._tied)
            return self._priced(node, self._slices_of(pinned, node, strategies) or strategies)

        partial = partial_operands if node.bound_rule.linear else None
        return self._tables.get((node.bound_rule, cuts, partial, node.in_time, pinned, self._tied), make)

    @property
    def _tied(self) -> AxisGroups:
        return tuple(group for group in self.pruning.groups if len(group) > 1) if self.pruning else ()

    def _cuts_of_node(self, node: Node, classes: Sequence[int]) -> CutsByAxis:
        cuts_by_axis = self._update_cuts_by_axis if node.phase == UPDATE else self._cuts_by_axis
        return tuple(tuple(of_axis.get(each, ()) for each in classes) for of_axis in cuts_by_axis)

    def _pruned(self, cuts: CutsByAxis, classes: Sequence[int], sizes: Sequence[int]) -> CutsByAxis:
        """Returns what the pruning leaves of the cuts of dimensions that have these classes and sizes."""
        if self.pruning is None:
            return cuts
        return tuple(
            best_cuts(of_axis, [pinned.get(each, ()) for each in classes], sizes, self.pruning.most_splits)
            for of_axis, pinned in zip(cuts, self._pinned_cuts)
        )

    def _slices_of(self, pinned: Layouts, node: Node, strategies: list[Strategy]) -> list[Strategy]:
        """Returns the strategies of a pinned node in a loop whose slices are cut from a pinned layout."""
        axis = time_axis(self._grid)
        if axis is None or not pinned:
            return []
        wholes = [peel(node.call.out.shape, each.results[0], axis, self._grid) for each in strategies]
        return [each for each, peeled in zip(strategies, wholes) if peeled and peeled[0] in pinned]

    def _layouts_under(self, pin: Pin | None, shape: Shape, cuts: CutsByAxis, at_boundary: bool) -> Layouts:
        grid = self._grid
        pinned = pin.layout if pin else replicated(len(shape))
        groups = self.pruning.groups if self.pruning else single_axes(grid)
        # Each of these adds the splits of one group of axes to one dimension.
        additions = [
            (dim, tuple(Split(axis, *cut) for axis in group))
            for group in groups
            if pin is None or group[0] in pin.free
            for dim, of_dim in enumerate(cuts[group[0]])
            for cut in of_dim
        ]
        layouts, seen = [pinned], {pinned}
        for layout in layouts:  # it grows as it is read
            used_axes = layout.split_axes
            for dim, splits in additions:
                dims = list(layout.dims)
                dims[dim] += splits
                if splits[0].axis in used_axes or not fits(shape[dim], dims[dim], grid):
                    continue
                finer = make_layout(shape, tuple(dims), grid)
                if finer not in seen:
                    seen.add(finer)
                    layouts.append(finer)
        added = [
            layout for layout in layouts[1:] if not at_boundary or storable(shape, layout, grid) == layout
        ]
        return self._tables.intern([pinned, *added])

    def _priced(self, node: Node, strategies: list[Strategy]) -> OpOptions:
        hardware, intern = self._hardware, self._tables.intern
        turns = 1 if node.in_time is None else self._graph.turns
        costs = turns * np.array(
            [work(node.bound_rule, strategy, self._grid, hardware).time for strategy in strategies]
        )
        results = [intern(layouts) for layouts in zip(*(strategy.results for strategy in strategies))]
        operands = [intern(layouts) for layouts in zip(*(strategy.operands for strategy in strategies))]
        may_be_partial_sum = tuple(any(layout.monoid == "sum" for layout in layouts) for layouts in results)
        # The first strategy is replicated. At best all ranks share its work, and each still launches it.
        launches = turns * hardware.launch
        least_cost = float(costs.min())
        floor = min(max(float(costs[0]) / math.prod(without_turns(self._grid)), launches), least_cost)
        return OpOptions(strategies, costs, operands, results, may_be_partial_sum, least_cost, floor)


def _pinned_cuts_by_axis(request: Request) -> dict[int, list[PinnedCut]]:
    by_axis = defaultdict(list)
    for value, pin in all_pins(request):
        for axis, cut in pinned_cuts(value, pin.layout, request.grid):
            by_axis[axis].append(cut)
    return by_axis


def data_parallel_axes(request: Request, phase: str) -> list[int]:
    """Returns the axes over which the caller split an argument and pinned every trained tensor replicated.

    That spells data parallelism, so on such an axis ops follow the caller's split and make none of their own,
    even where moving activations is predicted to be a little quicker. For the `FORWARD` phase, the trained
    tensors are the parameters. For `UPDATE`, they include the optimizer's state.
    """
    graph = request.graph
    read = {value for node in graph.nodes if node.phase in (FORWARD, phase) for value in node.operands}
    trained_pins = []
    for output in request.outputs:
        if output.like is not None and output.like in read:
            meta = graph.values[output.like]
            if meta.dtype.is_floating_point and meta.ndim > 0:
                trained_pins.append(request.inputs[output.like])
    if not trained_pins or not backward_regions(graph):
        return []

    def is_replicated(pin: Pin | None, axis: int) -> bool:
        return pin is not None and axis not in pin.free and axis not in pin.layout.split_axes

    split_axes = {axis for pin in request.inputs if pin for axis in pin.layout.split_axes}
    return [axis for axis in sorted(split_axes) if all(is_replicated(pin, axis) for pin in trained_pins)]

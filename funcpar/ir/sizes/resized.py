"""Restates a schedule for other sizes than those at which it was searched, if its choices hold there."""

from collections import defaultdict

from funcpar.core.layout import Coordinate, Grid, Layout, Split, Splits, local_shape, peel
from funcpar.core.meta import Meta
from funcpar.core.symbols import Expression, SymbolValues
from funcpar.ir.graph import Graph
from funcpar.ir.loops.edges import edge_step
from funcpar.ir.schedule import Instruction, Move, RunOp, Schedule, Slot, slots
from funcpar.ir.sizes.cuts import CutTable, SplitDimension, SymbolicCuts, factor_sizes, same_splits_at
from funcpar.ir.sizes.readings import looks_at_sizes, reading_of
from funcpar.ir.sizes.shapes import Shapes
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Strategy, strategy_like
from funcpar.rules.reshard import Place, ReshardStep, local_bytes, row_of, step_staging

SplitOp = tuple[Bound, Strategy]


class SymbolicSchedule:
    """All in a schedule that depends on symbolic sizes, with each distinct part listed once.

    Args:
        searched: The symbols' values that `graph` has, and at which the schedule was searched.
    """

    def __init__(self, schedule: Schedule, graph: Graph, grid: Grid, searched: SymbolValues) -> None:
        self.grid = grid
        self.searched = searched
        ops: dict[SplitOp, None] = {}  # These two are ordered sets.
        self.steps: dict[tuple[Meta, ReshardStep], None] = {}
        used_slots = set(schedule.inputs)
        for instruction in schedule.instructions if searched.has_symbols else ():
            used_slots.update(slots(instruction, graph)[1])
            if isinstance(instruction, RunOp):
                node = graph.nodes[instruction.node]
                ops[node.bound_rule, instruction.strategy] = None
                if node.call.is_symbolic and (step := edge_step(node, instruction.strategy, grid)):
                    self.steps[node.call.out, step] = None
            elif graph.values[instruction.value].symbolic_shape:
                self.steps[graph.values[instruction.value], instruction.step] = None
        self._ops = [(bound, strategy) for bound, strategy in ops if bound.call.is_symbolic and bound.rule]

        self._cuts = CutTable(self._ops, grid, searched)
        self._cuts_by_factor: dict[SplitOp, dict[str, SymbolicCuts]] = {}
        self._dimensions = _split_dimensions(used_slots, graph)
        self._boundary = _split_dimensions({*schedule.inputs, *schedule.outputs}, graph)
        self._sizes = {
            size
            for meta in graph.values
            for size in meta.symbolic_shape or ()
            if isinstance(size, Expression)
        }
        self._ops_to_check = [
            (bound, strategy)
            for bound, strategy in self._ops
            if not all(layout.is_replicated for layout in strategy.operands + strategy.results)
            and bound.rule
            and looks_at_sizes(bound.rule, bound.call)
        ]
        self.readings = {
            bound: reading_of(bound.rule, bound.call) for bound, _ in self._ops_to_check if bound.rule
        }
        """For each op whose factors may change with the sizes, what its rule made of the searched call."""

    def cuts_by_factor(self, bound: Bound, strategy: Strategy) -> dict[str, SymbolicCuts]:
        """Returns the symbolic form of a strategy's splits of each factor."""
        if (bound, strategy) not in self._cuts_by_factor:
            sizes = factor_sizes(bound)
            by_factor = defaultdict(list)
            for factor, split in strategy.splits:
                by_factor[factor].append(split)
            self._cuts_by_factor[bound, strategy] = {
                factor: self._cuts.cuts_of_factor(sizes[factor], splits)
                for factor, splits in by_factor.items()
            }
        return self._cuts_by_factor[bound, strategy]

    def at(self, values: SymbolValues) -> "Resized | None":
        """Returns the schedule at these sizes, or None if any of its choices does not hold there."""
        # A dimension of size 1 broadcasts, and so has no factors.
        if any(min(values[size], 2) != min(self.searched[size], 2) for size in self._sizes):
            return None
        splits = self._cuts.splits_at(values)
        if splits is None:
            return None
        for dimension in self._dimensions.difference(splits):
            same = same_splits_at(values.fill(dimension.size), dimension.splits, self.grid)
            if same is None:
                return None
            splits[dimension] = same
        # The caller's tensors and specs keep their placements.
        if any(splits[dimension] != dimension.splits for dimension in self._boundary):
            return None

        resized = Resized(self, values, splits)
        has_steps = all(resized.find_step(meta, step) for meta, step in self.steps)
        return resized if has_steps and all(resized.has_strategy(*op) for op in self._ops_to_check) else None


def _split_dimensions(some_slots: set[Slot], graph: Graph) -> set[SplitDimension]:
    """Returns the symbolic dimensions that are split in these slots."""
    return {
        SplitDimension(size, splits)
        for value, layout in some_slots
        for size, splits in zip(graph.values[value].symbolic_shape or (), layout.dims)
        if splits and isinstance(size, Expression)
    }


def _copies(step: ReshardStep, meta: Meta, grid: Grid) -> tuple[int, ...]:
    """Returns the bytes of each buffer that a step may need beside its operand."""
    if row_of(step).collective:
        return step_staging(step, meta, False, grid)
    return (0 if row_of(step).is_view(step) else local_bytes(meta, step.target, grid),)


class Resized(Shapes):
    """A schedule at the sizes of one call. Its methods take the graph's and the schedule's own parts."""

    def __init__(
        self, schedule: SymbolicSchedule, values: SymbolValues, splits: dict[SplitDimension, Splits]
    ) -> None:
        super().__init__(values)
        self._schedule = schedule
        self._grid = schedule.grid
        self._splits = splits
        self._has_same_factors: dict[Bound, bool] = {}

    def layout(self, meta: Meta, layout: Layout) -> Layout:
        if meta.symbolic_shape is None:
            return layout
        dims = [self._splits.get(key, key[1]) for key in zip(meta.symbolic_shape, layout.dims)]  # type: ignore[call-overload]
        return Layout(tuple(dims), layout.partial, layout.monoid)

    def piece_shape(
        self, meta: Meta, layout: Layout, coordinate: Coordinate | None = None
    ) -> tuple[int, ...]:
        """Returns the shape of one rank's piece. The default is rank 0's, which is the largest."""
        return local_shape(self.meta(meta).shape, self.layout(meta, layout), self._grid, coordinate)

    def length(self, dimension: SplitDimension, coordinate: Coordinate | None = None) -> int:
        """Returns how much of a dimension one rank holds. The default is rank 0, which holds the most."""
        layout = Layout((self._splits.get(dimension, dimension.splits),))
        (length,) = local_shape((self.values.fill(dimension.size),), layout, self._grid, coordinate)
        return length

    def empty_dimensions(self, coordinate: Coordinate) -> frozenset[SplitDimension]:
        """Returns the split dimensions of which this rank holds nothing. It skips the ops on those."""
        return frozenset(each for each in self._splits if not self.length(each, coordinate))

    def step(self, meta: Meta, step: ReshardStep) -> ReshardStep:
        found = self.find_step(meta, step)
        assert found
        return found

    def find_step(self, meta: Meta, step: ReshardStep) -> ReshardStep | None:
        """Returns the step at these sizes, or None if no step of its kind leads between the layouts."""
        if meta.symbolic_shape is None:
            return step
        source, target = self.layout(meta, step.source), self.layout(meta, step.target)
        ends: list[tuple[Layout, Place | None]] = []  # each layout without the step's split, and that split
        for layout, place in (source, step.joins), (target, step.splits):
            if place is None:
                ends.append((layout, None))
            elif peeled := peel(self.meta(meta).shape, layout, step.axes[0], self._grid):
                ends.append((peeled[0], peeled[1:]))
            else:
                return None
        (coarse_source, joins), (coarse_target, splits) = ends
        if (joins or splits) and coarse_source.dims != coarse_target.dims:
            return None
        return ReshardStep(step.kind, step.axes, source, target, joins, splits)

    def new_buffer_bytes(self) -> int:
        """Returns the bytes of the copies that reshards need here, but did not at the searched sizes. A piece
        of one row, say, is sent as it lies, where one of two rows is packed first."""
        total = 0
        for meta, step in self._schedule.steps:
            then = _copies(step, meta, self._grid)
            now = _copies(self.step(meta, step), self.meta(meta), self._grid)
            total += sum(size for size, size_then in zip(now, then) if not size_then)
        return total

    def has_strategy(self, bound: Bound, strategy: Strategy) -> bool:
        """Returns whether the op's rule gives a strategy with the restated layouts."""
        return self._keeps_factors(bound) or self._find_strategy(bound, strategy) is not None

    def strategy(self, bound: Bound, strategy: Strategy) -> Strategy:
        if not bound.call.is_symbolic:
            return strategy
        if not strategy.splits or self._keeps_factors(bound):
            return self._restated(bound, strategy)
        found = self._find_strategy(bound, strategy)
        assert found
        return found

    def schedule(self, schedule: Schedule, graph: Graph) -> Schedule:
        """Returns the whole schedule. Its inputs and outputs have the same layouts at every size."""
        instructions: list[Instruction] = []
        for each in schedule.instructions:
            if isinstance(each, Move):
                instructions.append(each._replace(step=self.step(graph.values[each.value], each.step)))
            else:
                strategy = self.strategy(graph.nodes[each.node].bound_rule, each.strategy)
                instructions.append(each._replace(strategy=strategy))
        return schedule._replace(instructions=tuple(instructions))

    def _keeps_factors(self, bound: Bound) -> bool:
        searched = self._schedule.readings.get(bound)
        if searched is None:
            return True
        if bound not in self._has_same_factors:
            assert bound.rule
            self._has_same_factors[bound] = reading_of(bound.rule, self.call(bound.call)) == searched
        return self._has_same_factors[bound]

    def _find_strategy(self, bound: Bound, strategy: Strategy) -> Strategy | None:
        return strategy_like(self.bound(bound), self._restated(bound, strategy), self._grid)

    def _restated(self, bound: Bound, strategy: Strategy) -> Strategy:
        call = bound.call
        splits = [
            (factor, Split(axis, self.values.fill(outer), self.values.fill(inner)))
            for factor, cuts in self._schedule.cuts_by_factor(bound, strategy).items()
            for axis, outer, inner in cuts
        ]
        return Strategy(
            tuple(map(self.layout, call.operands, strategy.operands)),
            tuple(map(self.layout, call.results, strategy.results)),
            tuple(splits),
        )

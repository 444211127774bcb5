"""Finds the cheapest sequence of reshard steps from one layout to another, as a shortest path."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from funcpar.core.hardware import Hardware
from funcpar.core.layout import Grid, Layout, Shape, peel
from funcpar.core.meta import Meta
from funcpar.core.turns import time_axis
from funcpar.rules.reshard.costs import local_bytes, packing_times, step_time, time_without_casts
from funcpar.rules.reshard.step import ReshardStep
from funcpar.rules.reshard.table import join, possible_steps, row_of

Price = Callable[[str, tuple[int, ...], float, float], float]
"""Gives the cost of a step from its kind, its axes, its seconds, and those of its packing."""


class Routes:
    """Holds the quickest sequence of steps between any two of some layouts of one tensor.

    Only a sum can be made partial, so the cost of reaching another monoid's partial value is infinite.
    """

    def __init__(self, meta: Meta, layouts: Iterable[Layout], grid: Grid, hardware: Hardware) -> None:
        endpoints = list(dict.fromkeys(layouts))
        stops = _with_intermediates(meta.shape, endpoints, grid)
        self._endpoint_count = len(endpoints)
        self._index = {layout: index for index, layout in enumerate(stops)}
        self._steps = {
            (self._index[step.source], self._index[step.target]): step
            for step in possible_steps(meta, stops, grid)
        }
        self._parts: dict[ReshardStep, tuple[ReshardStep, ...]] = {}
        """The steps that each joined one stands for. A schedule lists those, and its timeline joins them."""
        self._add_joined_steps(meta.shape, grid)
        self._step_times = self._times(meta, grid, hardware)
        self._packing = [sum(packing_times(step, meta, grid, hardware)) for step in self._steps.values()]
        self._price: Price = lambda kind, axes, time, packing: time + packing

    def priced(self, price: Price) -> "Routes":
        """Returns the routes that are cheapest at these prices."""
        other = copy.copy(self)
        other._price = functools.cache(price)
        vars(other).pop("_paths", None)
        return other

    @functools.cached_property
    def _paths(self) -> tuple[np.ndarray, np.ndarray]:
        """The cost from each endpoint to each layout, and the layout that comes last on the way there."""
        from scipy.sparse import csgraph, csr_matrix  # here, to keep `import funcpar` quick

        steps = zip(self._steps.values(), self._step_times, self._packing)
        costs = [self._price(step.kind, step.axes, time, packing) for step, time, packing in steps]
        sources, targets = np.array(list(self._steps), dtype=np.int32).reshape(-1, 2).T
        graph = csr_matrix((costs, (sources, targets)), shape=(len(self._index), len(self._index)))
        return csgraph.dijkstra(graph, indices=range(self._endpoint_count), return_predecessors=True)

    def _add_joined_steps(self, shape: Shape, grid: Grid) -> None:
        """Adds the collectives that gather or scatter one dimension over several axes at once."""
        chains: list[tuple[ReshardStep, tuple[ReshardStep, ...]]] = []
        following = defaultdict(list)
        for step in self._steps.values():
            if row_of(step).joined_code:
                chains.append((step, (step,)))
                following[step.kind, step.source, _dim_of(step)].append(step)
        for whole, parts in chains:  # it grows as it is read
            for step in following.get((whole.kind, whole.target, _dim_of(parts[0])), ()):
                ends = self._index[whole.source], self._index[step.target]
                if ends not in self._steps and (joined := join(whole, step, shape, grid)):
                    self._steps[ends], self._parts[joined] = joined, (*parts, step)
                    chains.append((joined, self._parts[joined]))

    def _times(self, meta: Meta, grid: Grid, hardware: Hardware) -> list[float]:
        may_cast = meta.sum_dtype is not None or meta.dtype == torch.float16
        if may_cast:
            return [step_time(step, meta, grid, hardware) for step in self._steps.values()]
        # There are many steps, but few of them differ in kind and size.
        time_of = functools.cache(functools.partial(time_without_casts, grid=grid, hardware=hardware))
        sizes = [local_bytes(meta, layout, grid) for layout in self._index]
        return [
            time_of(step.kind, step.axes, sizes[source], sizes[target])
            for (source, target), step in self._steps.items()
        ]

    def costs(self, sources: Sequence[Layout], targets: Sequence[Layout]) -> np.ndarray:
        """Returns a matrix of the cost from each source to each target."""
        rows = [self._index[layout] for layout in sources]
        columns = [self._index[layout] for layout in targets]
        costs, _ = self._paths
        return costs[np.ix_(rows, columns)]

    def steps(self, source: Layout, target: Layout) -> tuple[ReshardStep, ...]:
        start, current = self._index[source], self._index[target]
        _, previous = self._paths
        last_first: list[ReshardStep] = []
        while current != start:
            step = self._steps[previous[start, current], current]
            last_first += reversed(self._parts.get(step, (step,)))
            current = self._index[step.source]
        return tuple(reversed(last_first))


def route(
    meta: Meta, source: Layout, target: Layout, grid: Grid, hardware: Hardware
) -> tuple[ReshardStep, ...]:
    """Returns the quickest steps that take a tensor like `meta` from `source` to `target`."""
    if source == target:
        return ()
    return Routes(meta, [source, target], grid, hardware).steps(source, target)


def is_step(step: ReshardStep, meta: Meta, grid: Grid) -> bool:
    """Returns whether the table of reshards has this step, which may have come from a file."""
    layouts = _with_intermediates(meta.shape, list({step.source, step.target}), grid)
    return step in possible_steps(meta, layouts, grid)


def _dim_of(step: ReshardStep) -> int:
    """Returns the dimension that a gather joins, or that a scatter splits."""
    place = step.joins or step.splits
    assert place
    dim, _ = place
    return dim


def _with_intermediates(shape: Shape, endpoints: list[Layout], grid: Grid) -> list[Layout]:
    """Returns the endpoints, followed by each layout that a route between them may pass through.

    Those are what is left of the endpoints as their axes are undone one by one. An axis that was split may
    also hold a partial sum, if it does in some endpoint.
    """
    summed_axes = {axis for layout in endpoints if layout.monoid == "sum" for axis in layout.partial}
    layouts, seen = list(endpoints), set(endpoints)
    in_time = time_axis(grid)
    for layout in layouts:  # it grows as it is read
        simpler = [
            layout.with_partial(set(layout.partial) - {axis}, layout.monoid)
            for axis in layout.partial
            if axis != in_time
        ]
        for axis in layout.split_axes:
            if axis != in_time and (peeled := peel(shape, layout, axis, grid)):
                coarser, _, _ = peeled
                simpler.append(coarser)
                if axis in summed_axes and layout.monoid in (None, "sum"):
                    simpler.append(coarser.with_partial((*layout.partial, axis), "sum"))
        for other in simpler:
            if other not in seen:
                seen.add(other)
                layouts.append(other)
    return layouts

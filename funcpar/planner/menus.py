"""The options of each op and of each boundary value, and what each op's options cost."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from funcpar.core.layout import Layout, Shape, Split, fits, make_layout, replicated, storable
from funcpar.core.spec import Pin
from funcpar.ir.graph import BACKWARD, FORWARD, UPDATE, Node
from funcpar.planner.cuts import Classes, Seed, seeds_of
from funcpar.planner.ports import Layouts
from funcpar.planner.request import Request
from funcpar.rules.interpreter import Cut, Strategy, expand, work

T = TypeVar("T")


class Menu(NamedTuple):
    strategies: list[Strategy]
    costs: np.ndarray
    operands: list[Layouts]
    results: list[Layouts]
    """For each tensor, its layout under each strategy."""
    sums: tuple[bool, ...]
    """Which results can be partial sums."""
    quickest: float


class Shared:
    """What repeated blocks, and the graphs of one search, have in common. Equal tuples of layouts are one
    object, so that their identity can key the other caches."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, Any] = {}
        self._interned: dict[Layouts, Layouts] = {}

    def intern(self, layouts: Iterable[Layout]) -> Layouts:
        layouts = tuple(layouts)
        return self._interned.setdefault(layouts, layouts)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]


class Menus:
    def __init__(self, request: Request, shared: Shared) -> None:
        self._request, self._graph, self._grid, self._shared = request, request.graph, request.grid, shared
        graph = request.graph
        pins = [*enumerate(request.inputs), *zip(graph.outputs, (output.pin for output in request.outputs))]
        pins += [(node.results[0], pin) for node in graph.nodes if (pin := request.constraint(node))]
        seeds: dict[int, list[Seed]] = defaultdict(list)
        for value, pin in pins:
            for axis, seed in seeds_of(value, pin.layout, self._grid) if pin else ():
                seeds[axis].append(seed)
        self._classes = Classes(graph, self._grid)
        self._any_cuts = self._classes.cuts(itertools.chain(*seeds.values()), plain=True)
        axes = range(len(self._grid))
        followed = {
            axis: self._classes.cuts(seeds[axis], plain=False)
            for axis in (axes if request.stay else data_parallel_axes(request, FORWARD))
        }
        updates = data_parallel_axes(request, UPDATE)
        self._cuts = [followed.get(axis, self._any_cuts) for axis in axes]
        self._update_cuts = [self._cuts[axis] if axis in updates else self._any_cuts for axis in axes]

    def of_value(self, value: int, pin: Pin | None, held: bool = True) -> Layouts:
        """The pinned layout, then those that add splits over the free axes. If the value is `held` by the
        caller, only such as a DTensor can state."""
        shape = self._graph.values[value].shape
        cuts = tuple(self._any_cuts.get(self._classes.find((value, dim)), ()) for dim in range(len(shape)))
        return self._shared.get((shape, pin, cuts, held), lambda: self._extensions(shape, pin, cuts, held))

    def _extensions(
        self, shape: Shape, pin: Pin | None, cuts: tuple[tuple[Cut, ...], ...], held: bool
    ) -> Layouts:
        grid, found = self._grid, [pin.layout if pin else replicated(len(shape))]
        free = [axis for axis, size in enumerate(grid) if size > 1 and (pin is None or axis in pin.free)]
        places, seen = [(dim, cut) for dim, options in enumerate(cuts) for cut in options], set(found)
        for layout in found:
            for axis, (dim, cut) in itertools.product(sorted(set(free) - set(layout.split_axes)), places):
                dims = (*layout.dims[:dim], (*layout.dims[dim], Split(axis, *cut)), *layout.dims[dim + 1 :])
                if fits(shape[dim], dims[dim], grid) and (more := make_layout(shape, dims, grid)) not in seen:
                    seen.add(more)
                    found.append(more)
        return self._shared.intern(
            found[:1] + [x for x in found[1:] if not held or storable(shape, x, grid) == x]
        )

    def of_node(self, number: int, summed: frozenset[int]) -> Menu:
        """`summed` are the operands that can arrive as partial sums."""
        node = self._graph.nodes[number]
        if pin := self._request.constraint(node):
            layouts = self.of_value(node.results[0], pin, held=False)
            return self._shared.get(
                (node.bound, id(layouts)), lambda: self._priced(node, [Strategy((x,), (x,)) for x in layouts])
            )
        factors = node.bound.splittable
        roots = [self._classes.find((number, factor)) for factor in factors]
        tables = self._update_cuts if node.phase == UPDATE else self._cuts
        cuts = tuple(tuple(table.get(root, ()) for root in roots) for table in tables)

        def make() -> Menu:
            return self._priced(
                node, expand(node.bound, self._grid, [dict(zip(factors, each)) for each in cuts], summed)
            )

        return self._shared.get((node.bound, cuts, summed if node.bound.linear else None), make)

    def _priced(self, node: Node, strategies: list[Strategy]) -> Menu:
        results = [self._shared.intern(column) for column in zip(*(s.results for s in strategies))]
        costs = np.array([work(node.bound, s, self._grid, self._request.hardware).time for s in strategies])
        return Menu(
            strategies,
            costs,
            [self._shared.intern(column) for column in zip(*(s.operands for s in strategies))],
            results,
            tuple(any(layout.monoid == "sum" for layout in layouts) for layouts in results),
            float(costs.min()),
        )


def data_parallel_axes(request: Request, phase: str) -> list[int]:
    """The axes over which the caller split an argument and pinned every trained parameter replicated.

    That spells data parallelism, so on such an axis forward and backward follow the caller's split and make
    none of their own, even where moving activations is predicted to be a little quicker. The update
    does so too if the optimizer's state is pinned replicated as well.
    """
    graph = request.graph
    read = {value for node in graph.nodes if node.phase in (FORWARD, phase) for value in node.operands}
    trained = {
        like for _, like in request.outputs if like in read and graph.values[like].dtype.is_floating_point
    }
    pins = [request.inputs[value] for value in trained if graph.values[value].ndim]
    if not pins or all(node.phase != BACKWARD for node in graph.nodes):
        return []
    split = {axis for pin in request.inputs if pin for axis in pin.layout.split_axes}
    return [
        axis
        for axis in sorted(split)
        if all(pin and axis not in pin.free and axis not in pin.layout.split_axes for pin in pins)
    ]

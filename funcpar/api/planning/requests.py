"""Turns specs, the layouts that arguments bring and the pairing of results into the planner's request."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import tree_unflatten
from funcpar.api.arguments import Arguments
from funcpar.api.options import Options
from funcpar.api.planning.boundary import Boundary
from funcpar.api.trees import children, named_leaves, spread
from funcpar.capture import Captured
from funcpar.core.hardware import Hardware
from funcpar.core.layout import Grid, Layout, replicated, storable
from funcpar.core.mesh import Mesh
from funcpar.core.meta import Meta
from funcpar.core.spec import P, Pin, resolve, spec_of
from funcpar.ir.graph import Graph
from funcpar.ir.passes import BoundaryConstraint, with_detours
from funcpar.planner import Output, Request, resolve_pins


def result_specs(captured: Captured, options: Options) -> list[P | None]:
    """The spec of each of the result's tensors, then of each stored one."""
    result = tree_unflatten(list(captured.result_leaves), captured.result_tree)
    leaves = zip(
        captured.result_leaves, spread(options.out_specs, result, "result", "out_specs"), strict=True
    )
    tensors = [(meta, spec) for meta, spec in leaves if isinstance(meta, Meta)]
    returned, stored = [meta for meta, _ in tensors], _stored_metas(captured)
    # The caller has no spec for a stored tensor. It is whole, unless it takes the place of an input.
    is_whole = options.whole or (lambda meta, returned: False)
    specs = [P() if spec is None and is_whole(meta, returned) else spec for meta, spec in tensors]
    for store, meta in zip(captured.stored, stored):
        is_free = store.replaces is not None or (options.whole and not is_whole(meta, returned))
        specs.append(None if is_free else P())
    return specs


def _stored_metas(captured: Captured) -> list[Meta]:
    graph, end = captured.graph, captured.results.stop
    return [graph.values[value] for value in graph.outputs[end - len(captured.stored) : end]]


def pins_of(specs: Sequence[P | None], arguments: Arguments, mesh: Mesh) -> list[Pin | None]:
    return [
        None
        if spec is None
        else resolve(spec, tuple(x.shape), mesh.axis_names, mesh.grid, f"in_specs for argument '{name}'")
        for spec, x, name in zip(specs, arguments.tensors, arguments.tensor_names)
    ]


def binding_layout(x: Tensor, brought: Layout | None, pin: Pin | None, grid: Grid) -> Layout | None:
    """The layout that an argument brings, if the plan has to take it as it is."""
    if brought is None or pin is None:
        return brought
    return brought if pin.free and pin.admits(tuple(x.shape), brought, grid) else None


def make_boundary(
    captured: Captured,
    arguments: Arguments,
    specs: Sequence[P | None],
    brought: Sequence[Layout | None],
    out_specs: Sequence[P | None],
    mesh: Mesh,
    hardware: Hardware,
    memory_limit: int,
    device: str,
    donated: Sequence[int] = (),
) -> Boundary:
    """`brought` has an entry for each hidden input, then for each argument's tensor. `donated` numbers
    the latter; one that the function changes in place stays the caller's, as do all that backward may
    read."""
    graph, grid, first = captured.graph, mesh.grid, captured.first_argument
    pins = pins_of(specs, arguments, mesh)
    brought = [*brought[: len(captured.hidden)], *[None] * captured.random, *brought[len(captured.hidden) :]]
    inputs: list[Pin | None] = []
    for value, (layout, pin) in enumerate(zip(brought, [None] * first + pins, strict=True)):
        if layout is None and pin is None and (value < first or value in captured.mutated):
            layout = replicated(graph.values[value].ndim)
        inputs.append(pin if layout is None else Pin(layout))

    result = tree_unflatten(list(captured.result_leaves), captured.result_tree)
    named = [(name, meta) for name, meta in named_leaves(result, "result") if isinstance(meta, Meta)]
    named += [(store.name, meta) for store, meta in zip(captured.stored, _stored_metas(captured))]
    results = [(name, meta, spec) for (name, meta), spec in zip(named, out_specs, strict=True)]
    constrained = resolve_pins(graph, mesh.axis_names, grid)
    partners = {name: first + at for name, at in _pair(result, arguments).items()}
    partners |= {store.name: store.replaces for store in captured.stored if store.replaces is not None}
    outputs = [Output(like=value) for value in captured.mutated]
    for (name, meta, spec), value in zip(results, graph.outputs[captured.results], strict=True):
        if spec is not None:
            outputs.append(
                Output(resolve(spec, meta.shape, mesh.axis_names, grid, f"out_specs for '{name}'"))
            )
        else:
            outputs.append(Output(constrained.get(value)))
        if name in partners:
            outputs[-1] = outputs[-1]._replace(like=partners[name])

    # An argument that comes with neither a spec nor a layout is whole, so its gradient must be.
    for value in captured.pullback.wrt:
        outputs.append(Output(None if inputs[value] else Pin(replicated(graph.values[value].ndim)), value))
    detours = _through_storable(graph, inputs, outputs, mesh)
    _add_cotangents(captured.pullback.seeds, inputs, outputs)
    donated = () if captured.pullback.wrt else donated
    graph = with_detours(graph, detours)
    names = (
        ["a closed-over tensor"] * first
        + arguments.tensor_names
        + ["a cotangent"] * len(captured.pullback.seeds)
    )
    fixed = [None if spec is None or spec.free else spec for spec in specs]
    by_argument: dict[int | None, P | None] = dict(zip(itertools.count(first), fixed))
    return Boundary(
        Request(
            graph,
            grid,
            hardware,
            tuple(inputs),
            tuple(outputs),
            mesh.axis_names,
            memory_limit,
            names,
            donated=tuple(first + at for at in donated if first + at not in captured.mutated),
            may_donate=captured.parameter_count is None and not captured.pullback.wrt,
            pauses=bool(captured.pullback.wrt),
        ),
        captured,
        mesh,
        arguments.tree,
        tuple(isinstance(leaf, Tensor) for leaf in arguments.leaves),
        tuple(zip(arguments.tensor_names, fixed)),
        tuple(
            (
                name,
                by_argument.get(out.like) if out.pin is None else None if spec is None or spec.free else spec,
            )
            for (name, _, spec), out in zip(results, outputs[captured.results])
        ),
        detours,
        device,
    )


def cotangents_beside_a_loss(captured: Captured) -> frozenset[int]:
    """The inputs that are cotangents of other results than a loss, if there is one to start backward from."""
    cotangents = range(captured.arguments.stop, captured.graph.inputs)
    others = frozenset(value for value in cotangents if captured.graph.values[value].ndim)
    return others if len(others) < len(cotangents) else frozenset()


def _add_cotangents(seeds: Sequence[int], inputs: list[Pin | None], outputs: list[Output]) -> None:
    """A cotangent most likely arrives in its output's layout."""
    for at in seeds:
        pin, like = outputs[at]
        if pin is None and like is None:
            outputs[at] = Output(like=len(inputs))
        inputs.append(pin if pin or like is None else inputs[like])


def _pair(result: Any, arguments: Arguments) -> dict[str, int]:
    """For a result's tensor, by name, the number of the argument's tensor whose layout it takes."""

    def outline(tree: Any) -> dict[str, Any]:
        return {
            path: (tuple(x.shape), x.dtype)
            for path, x in named_leaves(tree, "")
            if isinstance(x, Tensor | Meta)
        }

    numbers = {name: i for i, name in enumerate(arguments.tensor_names)}
    unpaired = {root: outline(tree) for root, tree in arguments.roots.items()}

    def match(name: str, tree: Any) -> Iterator[tuple[str, int]]:
        wanted = outline(tree)
        if root := next((root for root, has in unpaired.items() if has == wanted), None):
            yield from ((name + path, numbers[root + path]) for path in unpaired.pop(root))

    items = (children(result) or {}).items()
    return dict(match("result", result)) or dict(
        pair for step, tree in items for pair in match(f"result{step}", tree)
    )


def _through_storable(
    graph: Graph, inputs: list[Pin | None], outputs: list[Output], mesh: Mesh
) -> tuple[BoundaryConstraint, ...]:
    """A result pinned to a layout that no DTensor can hold leaves in one that it can. So does one that is
    paired with such an argument, which will come back that way. Changes those pins, and returns the
    constraints that take their place inside the graph."""
    detours = []

    def held(pin: Pin | None, is_output: bool, at: int) -> Pin | None:
        shape = graph.values[graph.outputs[at] if is_output else at].shape
        if pin is None or (layout := storable(shape, pin.layout, mesh.grid)) == pin.layout:
            return pin
        spec = P(*spec_of(pin.layout, mesh.axis_names), free=[mesh.axis_names[axis] for axis in pin.free])
        detours.append(BoundaryConstraint(is_output, at, spec))
        return Pin(layout)

    for value in dict.fromkeys(like for pin, like in outputs if pin is None and like is not None):
        inputs[value] = held(inputs[value], False, value)
    outputs[:] = [output._replace(pin=held(output.pin, True, at)) for at, output in enumerate(outputs)]
    return tuple(detours)

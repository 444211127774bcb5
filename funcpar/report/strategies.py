"""`strategies`: every way to run one op on a mesh, with its costs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcpar._torch.ops import argument_values, is_composite, is_mutable, overload_for, split_arguments
from funcpar.capture import capture
from funcpar.capture.tape import Recorder, map_tensors, tensors_in
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.core.meta import Meta
from funcpar.core.spec import P, Pin, listed, resolve, spec_of
from funcpar.errors import ArgumentError, Error
from funcpar.ir.graph import FORWARD, Graph, make_call
from funcpar.ir.schedule import Move, Run
from funcpar.planner import Output, Request, search
from funcpar.report.costs import Directions, Memory, both_ways
from funcpar.report.summary import Collective, collective_of
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Strategy, expand, strategy_name, work
from funcpar.rules.notation import Call, replace_metas
from funcpar.rules.reshard import Step, local_bytes, route, step_time
from funcpar.rules.tables import bind_call

T = TypeVar("T")


class _Pass(NamedTuple):
    """One direction's ops and reshards."""

    ops: list[tuple[Bound, Strategy]]
    steps: list[tuple[Meta, Step]]


class _Vjp(NamedTuple):
    graph: Graph
    """From the operands and a cotangent for each floating result, to the gradients."""
    wanted: list[int]
    """The operands that have gradients."""


class OpStrategy:
    """One way to run an op. Times are predicted seconds on the fullest device.

    Forward communication is the reduction of partial results. Backward is the op's vjp, from a cotangent laid
    out like the result to gradients laid out like the operands.
    """

    def __init__(
        self,
        bound: Bound,
        strategy: Strategy,
        mesh: Mesh,
        weights: Sequence[bool],
        vjp: Callable[[], _Vjp | None],
    ) -> None:
        self._bound, self._strategy, self._mesh = bound, strategy, mesh
        self._weights, self._vjp = weights, vjp
        self.name = strategy_name(bound, strategy)
        """Such as `RRS1 = RR x S0S1`: the reduced results, then the operands."""
        self.operands, self.results = strategy.operands, strategy.results
        """The layouts of the op's tensors, in the order of its arguments. They print as in `name`."""
        self.in_specs = tuple(spec_of(layout, mesh.axis_names) for layout in self.operands)
        self.out_specs = tuple(spec_of(layout, mesh.axis_names) for layout in self.results)

    def __repr__(self) -> str:
        return f"<Strategy {self.name}>"

    @functools.cached_property
    def _passes(self) -> tuple[_Pass, _Pass]:
        grid, hardware, call = self._mesh.grid, self._mesh.hardware, self._bound.call
        reductions = [
            (m, s)
            for m, x in zip(call.results, self.results)
            for s in route(m, x, x.reduced(), grid, hardware)
        ]
        forward = _Pass([(self._bound, self._strategy)], reductions)
        if (vjp := self._vjp()) is None:
            return forward, _Pass([], [])
        graph = vjp.graph
        pins = [Pin(layout.reduced()) for layout in (*self.operands, *_floating(call.results, self.results))]
        outputs = tuple(Output(pins[i]) for i in vjp.wanted)
        inputs = (*[None] * (graph.inputs - len(pins)), *pins)
        schedule = search(Request(graph, grid, hardware, inputs, outputs, stay=True))
        runs = [(graph.nodes[x.node], x.strategy) for x in schedule.instructions if isinstance(x, Run)]
        moves = [
            (graph.values[x.value], x.step)
            for x in schedule.instructions
            if isinstance(x, Move) and x.phase != FORWARD
        ]
        return forward, _Pass(
            [(node.bound, strategy) for node, strategy in runs if node.phase != FORWARD], moves
        )

    def _summed(self, cost: Callable[[_Pass], Any]) -> Directions[Any]:
        forward, backward = map(cost, self._passes)
        return Directions(forward, backward, forward + backward)

    @property
    def flops(self) -> Directions[float]:
        return self._summed(
            lambda p: sum(work(*op, self._mesh.grid, self._mesh.hardware).flops for op in p.ops)
        )

    @property
    def compute(self) -> Directions[float]:
        return self._summed(
            lambda p: sum(work(*op, self._mesh.grid, self._mesh.hardware).time for op in p.ops)
        )

    @property
    def collectives(self) -> Directions[tuple[Collective, ...]]:
        return self._summed(
            lambda p: tuple(filter(None, (collective_of(s, m, self._mesh.shape) for m, s in p.steps)))
        )

    @property
    def communication(self) -> Directions[float]:
        return self._summed(
            lambda p: self._time([(m, s) for m, s in p.steps if collective_of(s, m, self._mesh.shape)])
        )

    @property
    def memory(self) -> Directions[Memory]:
        """Forward holds the operands and the results, and backward the operands' gradients."""
        call, grid = self._bound.call, self._mesh.grid
        held = [
            (local_bytes(m, x, grid), weight)
            for m, x, weight in zip(call.operands, self.operands, self._weights)
        ]
        made = sum(local_bytes(meta, layout, grid) for meta, layout in zip(call.results, self.results))

        def by_kind(sizes: list[tuple[int, bool]], more: int) -> Memory:
            return Memory(
                more + sum(n for n, weight in sizes if not weight), sum(n for n, weight in sizes if weight)
            )

        gradients = [held[i] for i in vjp.wanted] if (vjp := self._vjp()) else []
        return both_ways(by_kind(held, made), by_kind(gradients, 0))

    def reshard_cost(self, specs: Sequence[P]) -> float:
        """Seconds to bring the operands from these specs, one for each tensor in the arguments' order."""
        mesh, metas = self._mesh, self._bound.call.operands
        if not isinstance(specs, tuple | list) or [type(spec) for spec in specs] != [P] * len(metas):
            raise ArgumentError(
                f"reshard_cost takes a list of {len(metas)} specs, one for each tensor, but got {specs!r}."
            )
        steps = []
        for i, (meta, spec, target) in enumerate(zip(metas, specs, self.operands)):
            source = resolve(spec, meta.shape, mesh.axis_names, mesh.grid, f"The spec of operand {i}").layout
            steps += [(meta, step) for step in route(meta, source, target, mesh.grid, mesh.hardware)]
        return self._time([(meta, step) for meta, step in steps if collective_of(step, meta, mesh.shape)])

    def _time(self, steps: list[tuple[Meta, Step]]) -> float:
        return float(sum(step_time(step, meta, self._mesh.grid, self._mesh.hardware) for meta, step in steps))


def _floating(metas: Sequence[Meta], items: Sequence[T]) -> list[T]:
    return [item for meta, item in zip(metas, items) if meta.dtype.is_floating_point]


def strategies(op: Any, mesh: Mesh | DeviceMesh, /, *args: Any, **kwargs: Any) -> list[OpStrategy]:
    """Every way to run one ATen op on the mesh, the replicated one first. Meta tensors serve.

    An op without a rule has only that one. An operand counts as a parameter if it is an `nn.Parameter`, or
    if the op calls it `weight` or `bias`.
    """
    mesh, call = as_mesh(mesh), _call_of(op, args, kwargs)
    named = zip(call.arguments, argument_values(call.op, args, kwargs))
    weights = [
        isinstance(x, torch.nn.Parameter) or name in ("weight", "bias")
        for name, value in named
        for x in tensors_in(value)
    ]
    bound, vjp = bind_call(call), functools.cache(lambda: _find_vjp(call))
    return [OpStrategy(bound, strategy, mesh, weights, vjp) for strategy in expand(bound, mesh.grid)]


def _call_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    with Recorder() as recorder, torch.no_grad():
        args, kwargs = map_tensors(lambda x: recorder.like(x, torch.device("cpu")), (args, kwargs))
        op = overload_for(op, args, kwargs)
        if is_mutable(op):
            raise ArgumentError(
                f"{op} changes its arguments. Ask for its out-of-place form, which is what gets planned."
            )
        result = op(*args, **kwargs)
    if is_composite(op) and (parts := dict.fromkeys(str(record.op) for record in recorder.tape)):
        raise ArgumentError(f"{op} is taken apart into {listed(parts)} before planning. Ask for those.")
    return make_call(op, args, kwargs, result)


def _find_vjp(call: Call) -> _Vjp | None:
    """Only trying tells which floating operands PyTorch can differentiate: not a mask, for example."""
    floating = _floating(call.operands, range(len(call.operands)))
    if vjp := _trace_vjp(call, floating):
        return vjp
    return _trace_vjp(call, [i for i in floating if len(floating) > 1 and _trace_vjp(call, [i])])


def _trace_vjp(call: Call, wanted: list[int]) -> _Vjp | None:
    operands = [_empty(meta).requires_grad_(i in wanted) for i, meta in enumerate(call.operands)]
    cotangents = [_empty(meta) for meta in _floating(call.results, call.results)]

    def vjp(operands: list[Tensor], cotangents: list[Tensor]) -> Sequence[Tensor]:
        given = iter(operands)
        args, kwargs = split_arguments(call.op, [replace_metas(value, given) for value in call.values])
        pairs = zip(_floating(call.results, tensors_in(call.op(*args, **kwargs))), cotangents)
        if not (live := [(y, cotangent) for y, cotangent in pairs if y.requires_grad]):
            return []
        results, used = zip(*live)
        return torch.autograd.grad(results, [operands[i] for i in wanted], used, materialize_grads=True)

    try:
        with torch.enable_grad():
            graph = capture(vjp, (operands, cotangents), {}).graph
    except RuntimeError as error:
        if isinstance(error, Error):
            raise
        return None  # autograd has no class of its own for a missing derivative
    return _Vjp(graph, wanted) if graph.outputs else None


def _empty(meta: Meta) -> Tensor:
    return torch.empty(meta.shape, dtype=meta.dtype, device="meta")

"""Implements `funcpar.strategies`, which lists every way to run one op on a mesh, with its costs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from funcpar._torch.ops import argument_values, is_composite, is_mutable, overload_for, split_arguments
from funcpar.capture import capture
from funcpar.capture.tape import Recorder
from funcpar.core.layout import Layout
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.core.meta import Meta
from funcpar.core.nested import map_tensors, tensors_in
from funcpar.core.spec import P, Pin, listed, resolve, spec_of
from funcpar.errors import ArgumentError, Error
from funcpar.ir.graph import FORWARD, Graph, make_call
from funcpar.ir.schedule import Move, phase_of
from funcpar.planner import Output, Request, search
from funcpar.planner.plan.events import Collective
from funcpar.report.costs import Directions, Memory, both_ways
from funcpar.rules.binding import Bound
from funcpar.rules.interpreter import Strategy, expand, strategy_name, work
from funcpar.rules.notation import Call, replace_metas
from funcpar.rules.reshard import ReshardStep, local_bytes, route, row_of, step_bytes, step_time
from funcpar.rules.tables import bind_call

T = TypeVar("T")


class _Direction(NamedTuple):
    """The ops and the reshards that an op's forward pass, or its backward pass, consists of."""

    ops: list[tuple[Bound, Strategy]]
    steps: list[tuple[Meta, ReshardStep]]


class _Vjp(NamedTuple):
    """The traced backward pass of one op."""

    graph: Graph
    """It takes the operands and a cotangent for each floating result, and returns the gradients."""
    differentiable: list[int]
    """The indices of the operands that have gradients."""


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
        is_parameter: Sequence[bool],
        vjp: Callable[[], _Vjp | None],
    ) -> None:
        self._bound, self._strategy, self._mesh = bound, strategy, mesh
        self._is_parameter, self._vjp = is_parameter, vjp
        self.name = strategy_name(bound, strategy)
        """Such as `RRS1 = RR x S0S1`: the reduced results, then the operands."""
        self.operands, self.results = strategy.operands, strategy.results
        """The layouts of the op's tensors, in the order of its arguments. They print as in `name`."""
        self.in_specs = tuple(spec_of(layout, mesh.axis_names) for layout in self.operands)
        self.out_specs = tuple(spec_of(layout, mesh.axis_names) for layout in self.results)

    def __repr__(self) -> str:
        return f"<Strategy {self.name}>"

    @functools.cached_property
    def _forward(self) -> _Direction:
        reductions = []
        for meta, layout in zip(self._bound.call.results, self.results):
            reductions += self._route(meta, layout, layout.reduced())
        return _Direction([(self._bound, self._strategy)], reductions)

    @functools.cached_property
    def _backward(self) -> _Direction:
        backward = _Direction([], [])
        vjp = self._vjp()
        if vjp is None:
            return backward
        graph = vjp.graph
        cotangent_layouts = _floating(self._bound.call.results, self.results)
        pins = [Pin(layout.reduced()) for layout in (*self.operands, *cotangent_layouts)]
        inputs: list[Pin | None] = [None] * graph.input_count
        for argument, pin in zip(graph.signature.arguments, pins, strict=True):
            inputs[argument.position] = pin
        outputs = tuple(Output(pins[index]) for index in vjp.differentiable)
        request = Request(
            graph, self._mesh.grid, self._mesh.hardware, tuple(inputs), outputs, keeps_splits=True
        )
        for instruction in search(request).instructions:
            if phase_of(instruction, graph) == FORWARD:
                continue
            if isinstance(instruction, Move):
                backward.steps.append((graph.values[instruction.value], instruction.step))
            else:
                backward.ops.append((graph.nodes[instruction.node].bound_rule, instruction.strategy))
        return backward

    def _in_both_directions(self, cost: Callable[[_Direction], Any]) -> Directions[Any]:
        forward, backward = cost(self._forward), cost(self._backward)
        return Directions(forward, backward, forward + backward)

    @property
    def flops(self) -> Directions[float]:
        grid, hardware = self._mesh.grid, self._mesh.hardware
        return self._in_both_directions(
            lambda direction: sum(work(*op, grid, hardware).flops for op in direction.ops)
        )

    @property
    def compute(self) -> Directions[float]:
        grid, hardware = self._mesh.grid, self._mesh.hardware
        return self._in_both_directions(
            lambda direction: sum(work(*op, grid, hardware).time for op in direction.ops)
        )

    @property
    def collectives(self) -> Directions[tuple[Collective, ...]]:
        def collectives_in(direction: _Direction) -> tuple[Collective, ...]:
            collectives = []
            for meta, step in direction.steps:
                if kind := row_of(step).collective:
                    axes = tuple(self._mesh.axis_names[axis] for axis in step.axes)
                    collectives.append(Collective(kind, axes, step_bytes(step, meta, self._mesh.grid)))
            return tuple(collectives)

        return self._in_both_directions(collectives_in)

    @property
    def communication(self) -> Directions[float]:
        return self._in_both_directions(lambda direction: self._time_in_collectives(direction.steps))

    @property
    def memory(self) -> Directions[Memory]:
        """Forward holds the operands and the results, and backward the operands' gradients."""
        call, grid = self._bound.call, self._mesh.grid
        sizes = [local_bytes(meta, layout, grid) for meta, layout in zip(call.operands, self.operands)]
        result_bytes = sum(
            local_bytes(meta, layout, grid) for meta, layout in zip(call.results, self.results)
        )

        def memory_of(operands: Sequence[int], more_activations: int = 0) -> Memory:
            parameters = sum(sizes[index] for index in operands if self._is_parameter[index])
            activations = sum(sizes[index] for index in operands if not self._is_parameter[index])
            return Memory(activations + more_activations, parameters)

        vjp = self._vjp()
        return both_ways(
            memory_of(range(len(sizes)), result_bytes), memory_of(vjp.differentiable if vjp else [])
        )

    def reshard_cost(self, specs: Sequence[P]) -> float:
        """Seconds to bring the operands from these specs, one for each tensor in the arguments' order."""
        mesh, metas = self._mesh, self._bound.call.operands
        if not isinstance(specs, tuple | list) or [type(spec) for spec in specs] != [P] * len(metas):
            raise ArgumentError(
                f"reshard_cost takes a list of {len(metas)} specs, one for each tensor, but got {specs!r}."
            )
        steps = []
        for index, (meta, spec, target) in enumerate(zip(metas, specs, self.operands)):
            pin = resolve(spec, meta.shape, mesh.axis_names, mesh.grid, f"The spec of operand {index}")
            steps += self._route(meta, pin.layout, target)
        return self._time_in_collectives(steps)

    def _route(self, meta: Meta, source: Layout, target: Layout) -> list[tuple[Meta, ReshardStep]]:
        return [(meta, step) for step in route(meta, source, target, self._mesh.grid, self._mesh.hardware)]

    def _time_in_collectives(self, steps: list[tuple[Meta, ReshardStep]]) -> float:
        grid, hardware = self._mesh.grid, self._mesh.hardware
        return float(
            sum(step_time(step, meta, grid, hardware) for meta, step in steps if row_of(step).collective)
        )


def _floating(metas: Sequence[Meta], items: Sequence[T]) -> list[T]:
    """Returns the items that belong to tensors of a floating dtype."""
    return [item for meta, item in zip(metas, items) if meta.dtype.is_floating_point]


def strategies(op: Any, mesh: Mesh | DeviceMesh, /, *args: Any, **kwargs: Any) -> list[OpStrategy]:
    """Every way to run one ATen op on the mesh, the replicated one first. Meta tensors serve.

    An op without a rule has only that one. An operand counts as a parameter if it is an `nn.Parameter`, or
    if the op calls it `weight` or `bias`.
    """
    mesh, call = as_mesh(mesh), _call_of(op, args, kwargs)
    is_parameter = []
    for name, value in zip(call.arguments, argument_values(call.op, args, kwargs)):
        for tensor in tensors_in(value):
            is_parameter.append(isinstance(tensor, torch.nn.Parameter) or name in ("weight", "bias"))
    bound, vjp = bind_call(call), functools.cache(lambda: _find_vjp(call))
    return [OpStrategy(bound, strategy, mesh, is_parameter, vjp) for strategy in expand(bound, mesh.grid)]


def _call_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """Runs the op on tensors without data, to find its overload and the shapes of its results."""
    with Recorder() as recorder, torch.no_grad():
        args, kwargs = map_tensors(lambda tensor: recorder.like(tensor, torch.device("cpu")), (args, kwargs))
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
    """Returns the op's backward pass, or None if it has none.

    Only trying tells which floating operands PyTorch can differentiate: not a mask, for example.
    """
    floating = _floating(call.operands, range(len(call.operands)))
    if vjp := _trace_vjp(call, floating):
        return vjp
    differentiable = [index for index in floating if len(floating) > 1 and _trace_vjp(call, [index])]
    return _trace_vjp(call, differentiable)


def _trace_vjp(call: Call, wanted: list[int]) -> _Vjp | None:
    """Traces the gradients of these operands. Returns None if PyTorch lacks a derivative for one."""
    operands = [_empty(meta).requires_grad_(index in wanted) for index, meta in enumerate(call.operands)]
    cotangents = [_empty(meta) for meta in _floating(call.results, call.results)]

    def vjp(operands: list[Tensor], cotangents: list[Tensor]) -> Sequence[Tensor]:
        remaining = iter(operands)
        args, kwargs = split_arguments(call.op, [replace_metas(value, remaining) for value in call.values])
        floating = _floating(call.results, tensors_in(call.op(*args, **kwargs)))
        pairs = [
            (result, cotangent) for result, cotangent in zip(floating, cotangents) if result.requires_grad
        ]
        if not pairs:
            return []
        results, their_cotangents = zip(*pairs)
        inputs = [operands[index] for index in wanted]
        return torch.autograd.grad(results, inputs, their_cotangents, materialize_grads=True)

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

"""Turns a call's specs, and the layouts that its tensors arrive in, into a request for the planner."""

from collections.abc import Sequence
from typing import NamedTuple

from funcpar.api.arguments import Arguments
from funcpar.api.function import UserFunction
from funcpar.api.options import Options
from funcpar.api.planning.pairing import paired_arguments
from funcpar.api.planning.query import PlanQuery, layouts_to_keep
from funcpar.api.spec_trees import spread
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.core.hardware import Hardware
from funcpar.core.layout import Layout, replicated, storable
from funcpar.core.mesh import Mesh
from funcpar.core.meta import Meta
from funcpar.core.spec import P, Pin, resolve, spec_of
from funcpar.ir.graph import Graph
from funcpar.ir.loops.early_backward import starts_from_one_number
from funcpar.ir.passes import BoundaryConstraint, with_boundary_constraints
from funcpar.ir.signature import InputRole, Signature
from funcpar.planner import Output, Request, resolve_pins


class CallToPlan(NamedTuple):
    """What a query needs to know of a call, beside its trace and its specs."""

    function: UserFunction
    inputs: CallInputs
    layouts: Sequence[Layout | None]
    """For each of the call's tensors, the layout that it arrives in. A plain tensor has none."""
    hardware: Hardware
    memory_limit: int
    device: str
    """The type of the device on which the call is traced."""


def query_for(
    call: CallToPlan, traced: Traced, in_specs: Sequence[P | None], out_specs: Sequence[P | None]
) -> PlanQuery:
    """The query for a call, given a spec or None for each of its arguments' tensors and for each result."""
    function, graph, signature = call.function, traced.graph, traced.signature
    mesh = function.mesh
    pins = _pins(in_specs, traced, mesh)
    donated = _donated_inputs(call.inputs.arguments, function.options, signature)
    incoming_layouts = layouts_to_keep(call.layouts, pins, graph, signature, mesh.grid)

    inputs = _forward_inputs(traced, pins, incoming_layouts)
    outputs = _forward_outputs(traced, out_specs, call.inputs.arguments, mesh)
    outputs += _backward_outputs(traced, inputs)
    boundary_constraints = _move_unstorable_pins_inside(graph, inputs, outputs, mesh)
    _add_cotangents(signature, inputs, outputs)

    graph = with_boundary_constraints(graph, boundary_constraints)
    request = Request(
        graph,
        mesh.grid,
        call.hardware,
        tuple(inputs),
        tuple(outputs),
        mesh.axis_names,
        call.memory_limit,
        donated=donated,
        may_donate=not function.options.is_module and not signature.has_backward,
        microbatches=_microbatches(function.options, graph),
    )
    argument_specs = tuple(map(_unless_free, in_specs))
    return PlanQuery(
        function=function,
        traced=traced,
        request=request,
        device=call.device,
        pins=pins,
        incoming_layouts=incoming_layouts,
        argument_specs=argument_specs,
        result_specs=_fixed_result_specs(signature, outputs, argument_specs, out_specs),
        boundary_constraints=boundary_constraints,
    )


def _microbatches(options: Options, graph: Graph) -> int | None:
    """If a call's backward pass comes later, the planner adds loops of its own only if that starts from a
    loss alone. Otherwise it could only do so by running forward twice."""
    if options.microbatches is None and graph.signature.has_backward and not starts_from_one_number(graph):
        return 1
    return options.microbatches


def specs_of_results(traced: Traced, options: Options) -> list[P | None]:
    """The spec of each result, from `out_specs`. None leaves its layout to the planner."""
    graph, signature = traced.graph, traced.signature
    leaves = traced.captured.result_leaves
    leaf_specs = spread(options.out_specs, traced.result_metas, "result", "out_specs")
    specs = [spec for leaf, spec in zip(leaves, leaf_specs, strict=True) if isinstance(leaf, Meta)]

    returned = [leaf for leaf in leaves if isinstance(leaf, Meta)]
    wants_whole = options.wants_whole
    if wants_whole:
        for index, meta in enumerate(returned):
            if specs[index] is None and wants_whole(meta, returned):
                specs[index] = P()

    # The caller has no spec for a stored tensor. It is whole, unless it takes the place of an input.
    for stored in signature.stored:
        meta = graph.values[graph.outputs[stored.position]]
        is_whole = stored.input is None and (wants_whole is None or wants_whole(meta, returned))
        specs.append(P() if is_whole else None)
    return specs


def _pins(in_specs: Sequence[P | None], traced: Traced, mesh: Mesh) -> tuple[Pin | None, ...]:
    """For each of the call's tensors, its spec, checked against its shape and the mesh."""
    pins: list[Pin | None] = [None for _ in traced.signature.closed_over]
    for argument, spec in zip(traced.signature.arguments, in_specs, strict=True):
        shape = traced.graph.values[argument.position].shape
        subject = f"in_specs for argument '{argument.name}'"
        pins.append(None if spec is None else resolve(spec, shape, mesh.axis_names, mesh.grid, subject))
    return tuple(pins)


def _donated_inputs(arguments: Arguments, options: Options, signature: Signature) -> tuple[int, ...]:
    """The positions of the inputs whose memory the program may reuse. One that the function changes in place
    stays the caller's, and so do all if a backward pass may still read them."""
    is_donated = arguments.donated(options.donate_argnums)
    if signature.has_backward:
        return ()
    positions = [each.position for each, flag in zip(signature.arguments, is_donated) if flag]
    return tuple(position for position in positions if position not in signature.updated_inputs)


def _forward_inputs(
    traced: Traced, pins: Sequence[Pin | None], incoming_layouts: Sequence[Layout | None]
) -> list[Pin | None]:
    """The pin of each input but the cotangents. None leaves its layout to the planner."""
    signature = traced.signature
    inputs: list[Pin | None] = []
    for graph_input in signature.forward_inputs:
        pin = None
        if (index := graph_input.call_index) is not None:
            layout = incoming_layouts[index]
            pin = pins[index] if layout is None else Pin(layout)
        # Only an argument that is read, and never written, can be handed back in a layout of our choice.
        is_updated = graph_input.position in signature.updated_inputs
        if pin is None and (graph_input.role is not InputRole.ARGUMENT or is_updated):
            pin = Pin(replicated(traced.graph.values[graph_input.position].ndim))
        inputs.append(pin)
    return inputs


def _forward_outputs(
    traced: Traced, out_specs: Sequence[P | None], arguments: Arguments, mesh: Mesh
) -> list[Output]:
    """What is asked of the layout of each update and each result."""
    graph, signature = traced.graph, traced.signature
    constrained = resolve_pins(graph, mesh.axis_names, mesh.grid)
    arguments_by_name = {each.name: each for each in signature.arguments}
    metas = {each.name: graph.values[each.position] for each in signature.arguments}
    partner_names = paired_arguments(traced.result_metas, arguments, metas)

    outputs = [Output(like=update.input.position) for update in signature.updates if update.input]
    for result, spec in zip(signature.results, out_specs, strict=True):
        value = graph.outputs[result.position]
        if spec is None:
            pin = constrained.get(value)
        else:
            subject = f"out_specs for '{result.name}'"
            pin = resolve(spec, graph.values[value].shape, mesh.axis_names, mesh.grid, subject)
        partner = result.input
        if partner is None and result.name in partner_names:
            partner = arguments_by_name[partner_names[result.name]]
        outputs.append(Output(pin, like=partner.position if partner else None))
    return outputs


def _backward_outputs(traced: Traced, inputs: Sequence[Pin | None]) -> list[Output]:
    """A gradient takes the layout of its input, as the caller has that."""
    outputs = []
    for gradient in traced.signature.backward_outputs:
        assert gradient.input
        position = gradient.input.position
        if inputs[position]:
            outputs.append(Output(like=position))
        else:  # it came with neither a spec nor a layout, so the caller has it whole
            outputs.append(Output(Pin(replicated(traced.graph.values[position].ndim)), like=position))
    return outputs


def _add_cotangents(signature: Signature, inputs: list[Pin | None], outputs: list[Output]) -> None:
    """Appends the cotangents to `inputs`. Each most likely arrives in the layout of its output."""
    for cotangent in signature.cotangents:
        assert cotangent.cotangent_of is not None
        pin, like = outputs[cotangent.cotangent_of]
        if pin is not None:
            inputs.append(pin)
        elif like is not None:
            inputs.append(inputs[like])
        else:
            inputs.append(None)
            outputs[cotangent.cotangent_of] = Output(like=cotangent.position)


def _move_unstorable_pins_inside(
    graph: Graph, inputs: list[Pin | None], outputs: list[Output], mesh: Mesh
) -> tuple[BoundaryConstraint, ...]:
    """Replaces each pin that no DTensor can hold with one that it can, in `inputs` and `outputs`.

    That concerns results, and arguments that are paired with one, since they will come back as DTensors. It
    returns the constraints that keep the original pins in force, just inside the graph.
    """
    constraints = []

    def storable_pin(pin: Pin | None, value: int, is_output: bool, position: int) -> Pin | None:
        if pin is None:
            return None
        layout = storable(graph.values[value].shape, pin.layout, mesh.grid)
        if layout == pin.layout:
            return pin
        spec = P(*spec_of(pin.layout, mesh.axis_names), free=[mesh.axis_names[axis] for axis in pin.free])
        constraints.append(BoundaryConstraint(is_output, position, spec))
        return Pin(layout)

    paired = [output.like for output in outputs if output.pin is None and output.like is not None]
    for position in dict.fromkeys(paired):
        inputs[position] = storable_pin(inputs[position], position, False, position)
    for position, output in enumerate(outputs):
        pin = storable_pin(output.pin, graph.outputs[position], True, position)
        outputs[position] = output._replace(pin=pin)
    return tuple(constraints)


def _fixed_result_specs(
    signature: Signature,
    outputs: Sequence[Output],
    argument_specs: Sequence[P | None],
    out_specs: Sequence[P | None],
) -> tuple[P | None, ...]:
    """For each result, the user's spec that fixes its layout: its own, or that of its partner."""
    by_position: dict[int | None, P | None] = {
        argument.position: spec for argument, spec in zip(signature.arguments, argument_specs)
    }
    specs = []
    for result, spec in zip(signature.results, out_specs):
        output = outputs[result.position]
        specs.append(by_position.get(output.like) if output.pin is None else _unless_free(spec))
    return tuple(specs)


def _unless_free(spec: P | None) -> P | None:
    return None if spec is None or spec.free else spec

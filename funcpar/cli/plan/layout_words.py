"""Says in a few words what a plan for the training step does: what it splits, slices and recomputes."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from funcpar.cli.plan.step import STATE_NAME, TOKENS_NAME, WEIGHTS_NAMES
from funcpar.core.layout import Layout
from funcpar.core.spec import parts
from funcpar.ir.graph import FORWARD, Graph, Node
from funcpar.ir.schedule import RunOp
from funcpar.planner.plan import Plan
from funcpar.rules.interpreter import Strategy

_NEARLY_ALL, _SOME = 0.75, 0.15
"""The shares of the weights from which an axis is said to split the matmuls, or some of them."""
_BATCH, _SEQUENCE, _EXPERTS, _MATMULS = "batch", "sequence", "experts", "matmuls"
_OVER_ONE_AXIS = {"hosts": "over hosts", "devices": "within each host"}
"""The words for each axis of a `Mesh.auto` that has both."""


def describe_layout(plan: Plan) -> str:
    """Returns a phrase such as "weights split over all 64, batch over hosts, 4 microbatches"."""
    phrases = ["one device"]
    if math.prod(plan.axes.values()) > 1:
        phrases = [*_how_tensors_are_held(plan), *_how_work_is_split(plan)]
    if loops := plan.events.loops:
        turns = loops[0].turns
        phrases.append(
            f"largest values in {turns} slices" if loops[0].is_partial else f"{turns} microbatches"
        )
    if percent := round(100 * plan.recomputation_time / plan.time):
        phrases.append(f"recomputes {percent}%")
    return ", ".join(phrases)


def _over(axes: Collection[str], mesh: Mapping[str, int]) -> str:
    if len(axes) == len(mesh):
        return f"over all {math.prod(mesh.values())}"
    (axis,) = axes
    return _OVER_ONE_AXIS[axis]


def _how_tensors_are_held(plan: Plan) -> Iterator[str]:
    """Yields a phrase for the weights, and one for the optimizer's state if that is split further."""
    weights, share = _commonest_split(plan, WEIGHTS_NAMES)
    subject = "weights" if share >= _NEARLY_ALL else "most weights"
    yield f"{subject} split {_over(weights, plan.axes)}" if weights else f"{subject} replicated"
    state, _ = _commonest_split(plan, (STATE_NAME,))
    if state - weights:
        yield f"optimizer state split {_over(state, plan.axes)}"


def _commonest_split(plan: Plan, arguments: tuple[str, ...]) -> tuple[frozenset[str], float]:
    """Returns the axes that split the most elements of these arguments, and those elements' share."""
    elements = Counter[frozenset[str]]()
    for tensor in plan.arguments:
        if tensor.name.startswith(arguments):
            axes = frozenset(part.axis for entry in tensor.spec for part in parts(entry))
            elements[axes] += math.prod(tensor.shape)
    ((axes, count),) = elements.most_common(1)
    return axes, count / elements.total()


def _how_work_is_split(plan: Plan) -> Iterator[str]:
    """Yields a phrase for each of batch, sequence, experts and matmuls that some axis splits in forward.

    The arguments' specs cannot tell, since a split weight may be gathered for its matmul or stay split.
    """
    assert plan.timeline  # only a plan from a file lacks one
    graph = plan.timeline.tasks.graph
    runs = [each for each in plan.schedule.instructions if isinstance(each, RunOp)]
    forward = [
        (graph.nodes[run.node], run.strategy) for run in runs if graph.nodes[run.node].phase == FORWARD
    ]
    shares = {name: _shares_of_splits(graph, forward, axis) for axis, name in enumerate(plan.axes)}
    for what in (_BATCH, _SEQUENCE, _EXPERTS, _MATMULS):
        if axes := [name for name in plan.axes if shares[name].get(what, 0) >= _SOME]:
            is_partly = what == _MATMULS and min(shares[name][what] for name in axes) < _NEARLY_ALL
            yield f"{'some ' if is_partly else ''}{what} {_over(axes, plan.axes)}"


def _shares_of_splits(graph: Graph, forward: list[tuple[Node, Strategy]], axis: int) -> dict[str, float]:
    """Returns what the axis splits in the matmuls with weights, each counted by the size of its weights."""
    activations = _values_made_from_tokens(graph)
    split_of_tokens = _split_of_tokens(graph, forward, axis)
    elements = Counter[str]()
    for node, strategy in forward:
        operands = list(zip(node.operands, strategy.operands))
        weights = [(graph.values[value], layout) for value, layout in operands if value not in activations]
        if not _is_matmul(node) or not weights or len(weights) == len(operands):
            continue
        weight, layout = max(weights, key=lambda each: each[0].numel)
        if weight.ndim == 3 and _split_dimension(layout, axis) == 0:
            elements[_EXPERTS] += weight.numel
        elif axis in layout.split_axes:
            elements[_MATMULS] += weight.numel
        elif any(axis in each.split_axes for each in strategy.operands):
            elements[split_of_tokens] += weight.numel
        else:
            elements["nothing"] += weight.numel
    return {what: count / elements.total() for what, count in elements.items()}


def _is_matmul(node: Node) -> bool:
    """Whether the op multiplies matrices. Only those and attention have kernels whose shape matters."""
    rule = node.bound_rule.rule
    return rule is not None and rule.shape is not None and "attention" not in node.call.op.name()


def _tokens_input(graph: Graph) -> int:
    return next(each.position for each in graph.signature.arguments if each.name == TOKENS_NAME)


def _values_made_from_tokens(graph: Graph) -> set[int]:
    values = {_tokens_input(graph)}
    for node in graph.nodes:
        if not values.isdisjoint(node.operands):
            values.update(node.results)
    return values


def _split_of_tokens(graph: Graph, forward: list[tuple[Node, Strategy]], axis: int) -> str:
    """Says whether the axis more often splits the batch or the sequence, in values that have both apart."""
    batch_and_sequence = graph.values[_tokens_input(graph)].shape
    counts = Counter[int | None]()
    for node, strategy in forward:
        for value, layout in zip(node.results, strategy.results):
            if graph.values[value].shape[:-1] == batch_and_sequence:
                counts[_split_dimension(layout, axis)] += 1
    return _SEQUENCE if counts[1] > counts[0] else _BATCH


def _split_dimension(layout: Layout, axis: int) -> int | None:
    """Returns the dimension that the axis splits, if any."""
    for dim, splits in enumerate(layout.dims):
        if any(split.axis == axis for split in splits):
            return dim
    return None

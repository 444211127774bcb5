"""Says, in the user's terms, which tensor a collective carries and which op makes it necessary."""

import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from funcpar.core.layout import Layout
from funcpar.core.spec import spec_of
from funcpar.ir.graph import BACKWARD, UPDATE, Graph, Node, Origin
from funcpar.ir.loops.edges import edge_name
from funcpar.ir.timeline.tasks import Task, Tasks
from funcpar.planner.plan.events import Cause, CodeSite
from funcpar.rules.reshard import step_bytes

aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.clone.default)
_LONGEST_LINE = 240
_NOUN_FOR_PHASE = {BACKWARD: "gradient", UPDATE: "update"}


def site_of(origin: Origin) -> CodeSite:
    """Returns an op's origin with the text of its line of source."""
    code = linecache.getline(origin.file, origin.line).strip()[:_LONGEST_LINE]
    return CodeSite(origin.module, origin.type, _as_imported(origin.file), origin.line, code)


def _as_imported(file: str) -> str:
    """Returns a path relative to `sys.path`, so that a shared plan does not reveal the user's folders."""
    path = Path(file)
    roots = [root for root in map(os.path.abspath, sys.path) if path.is_relative_to(root)]
    return path.relative_to(max(roots, key=len)).as_posix() if roots else path.name


def op_name(node: Node) -> str:
    """Returns the short name by which reports call a node's op, such as `mm`."""
    return "constrain" if node.pin is not None else edge_name(node) or node.call.op.overloadpacket.__name__


def causes_of(
    tasks: Tasks,
    axes: Mapping[str, int],
    boundary_names: Mapping[int, str],
    site_at: Callable[[Origin], CodeSite],
) -> dict[Task, Cause]:
    """Returns the cause of each collective. `boundary_names` names the graph's inputs and outputs."""
    names, grid = _value_names(tasks.graph, boundary_names), tasks.settings.grid
    in_words = functools.cache(lambda layout: _in_words(layout, list(axes)))
    causes = {}
    for task, reason, node in _reasons(tasks):
        (operand,) = task.reads
        meta = tasks.meta(operand)
        causes[task] = Cause(
            tensor=names[tasks.slots[operand].value],
            shape=str(meta),
            source=in_words(task.step.source),
            target=in_words(task.step.target),
            bytes=step_bytes(task.step, meta, grid),
            reason=reason.format(op_name(node) if node else ""),
            site=site_at(node.origin if node else Origin()),
        )
    return causes


def _reasons(tasks: Tasks) -> Iterator[tuple[Task, str, Node | None]]:
    """Yields each collective with its reason and the node to blame. A `{}` in the reason is for its name.

    A reduction is due to the op that first left partial values, however many ops have passed them on. Any
    other collective is due to the first op that reads its result.
    """
    makers = _makers(tasks)
    first_readers: dict[int, Node] = {}
    for task in reversed(tasks.tasks):
        reader = node = tasks.node(task)
        if node is None or _only_passes_on(node):  # such a task needs no layout for its own sake
            reader = _first_known(first_readers, task.writes) or node
        if reader:
            first_readers.update(dict.fromkeys(task.reads, reader))
        if not task.is_collective:
            continue
        if len(task.step.target.partial) < len(task.step.source.partial):
            yield task, "{} leaves partial results", makers.get(task.reads[0])
        elif reader:
            yield task, "{} reads another layout", reader
        else:
            yield task, "the result has another layout", makers.get(task.reads[0])


def _makers(tasks: Tasks) -> dict[int, Node]:
    """Returns the node that made each tensor's value or, if the tensor is partial, that first made it so."""

    def is_partial(tensor: int) -> bool:
        return bool(tasks.slots[tensor].layout.partial)

    makers: dict[int, Node] = {}
    for task in tasks.tasks:
        node = tasks.node(task)
        passed_on = [tensor for tensor in task.reads if node is None or is_partial(tensor)]
        earlier = _first_known(makers, passed_on)
        for tensor in task.writes:
            maker = (earlier or node) if is_partial(tensor) else (node or earlier)
            if maker:
                makers[tensor] = maker
    return makers


def _first_known(nodes: Mapping[int, Node], tensors: Iterable[int]) -> Node | None:
    return next((nodes[tensor] for tensor in tensors if tensor in nodes), None)


def _only_passes_on(node: Node) -> bool:
    """Returns whether the node is a view, a copy or a cast."""
    return node.is_view or node.call.op in _COPIES


def _value_names(graph: Graph, boundary_names: Mapping[int, str]) -> dict[int, str]:
    """Names each value. A view or a cast keeps its operand's name, and a gradient is named for its output."""
    outputs = _outputs_fed(graph, boundary_names)
    names = {value: boundary_names[value] for value in range(graph.input_count)}
    for node in graph.nodes:
        noun = _NOUN_FOR_PHASE.get(node.phase)
        for value in node.results:
            if noun and value in outputs:
                names[value] = f"{noun} for {outputs[value]}"
            elif _only_passes_on(node):
                names[value] = names[node.operands[0]]
            else:
                names[value] = noun or boundary_names.get(value, "activation")
    return names


def _outputs_fed(graph: Graph, boundary_names: Mapping[int, str]) -> dict[int, str]:
    """Returns the name of the output that each value goes into by views, sums and the update, if it does."""
    outputs = {}
    for value in graph.outputs:
        if value in boundary_names:  # of `result[0]["bias"]`, only `bias` is kept
            outputs[value] = re.sub(r'^.*\["(.*)"\]$', r"\1", boundary_names[value])
    for node in reversed(graph.nodes):
        if not (node.phase == UPDATE or _only_passes_on(node) or node.call.op is aten.add.Tensor):
            continue
        for result in node.results:
            for operand in node.operands:
                if result in outputs and graph.values[operand].numel == graph.values[result].numel:
                    outputs[operand] = outputs[result]
    return outputs


def _in_words(layout: Layout, axis_names: Sequence[str]) -> str:
    """Describes a layout over the mesh's axes. In a loop, that is the layout of one turn's slice or term."""
    dims = tuple(tuple(split for split in splits if split.axis < len(axis_names)) for splits in layout.dims)
    layout = Layout(dims).with_partial(set(layout.partial) - {len(axis_names)}, layout.monoid)
    phrases = []
    if any(layout.dims):
        phrases.append(repr(spec_of(layout, axis_names)))
    if layout.partial:
        phrases.append(
            f"partial {layout.monoid} over {', '.join(axis_names[axis] for axis in layout.partial)}"
        )
    return ", ".join(phrases) or "replicated"

"""Says, in the user's terms, which tensor a collective carries and which op makes it necessary."""

import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from funcpar.core.layout import Layout
from funcpar.core.spec import spec_of
from funcpar.ir.graph import BACKWARD, UPDATE, Graph, Node, Origin
from funcpar.ir.schedule import Run
from funcpar.ir.timeline.tasks import Task, Tasks
from funcpar.report.course import Cause, Site
from funcpar.rules.reshard import step_bytes

aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.clone.default)
_LONGEST_LINE = 240


def site_of(origin: Origin) -> Site:
    code = linecache.getline(origin.file, origin.line).strip()[:_LONGEST_LINE]
    return Site(origin.module, origin.type, _as_imported(origin.file), origin.line, code)


def _as_imported(file: str) -> str:
    """Pages and plan files are passed around, so they say nothing of this machine's directories."""
    path = Path(file)
    roots = [root for root in map(os.path.abspath, sys.path) if path.is_relative_to(root)]
    return path.relative_to(max(roots, key=len)).as_posix() if roots else path.name


def op_name(node: Node) -> str:
    return node.call.op.overloadpacket.__name__


def causes_of(
    tasks: Tasks, axes: Mapping[str, int], given: Mapping[int, str], sites: Callable[[Origin], Site]
) -> dict[Task, Cause]:
    """The cause of each collective. `given` names the graph's inputs and outputs."""
    names, grid = _names(tasks.graph, given), tuple(axes.values())
    words = functools.cache(lambda layout: _in_words(layout, list(axes)))
    causes = {}
    for task, reason, node in _culprits(tasks):
        meta, step = tasks.meta(task.reads[0]), task.step
        causes[task] = Cause(
            names[tasks.slots[task.reads[0]].value],
            str(meta),
            words(step.source),
            words(step.target),
            step_bytes(step, meta, grid),
            reason.format(op_name(node) if node else ""),
            sites(node.origin if node else Origin()),
        )
    return causes


def _culprits(tasks: Tasks) -> Iterator[tuple[Task, str, Node | None]]:
    """A reduction is due to the op that first left partial values, however many ops have passed them on.
    Any other collective is due to the first op that reads its result."""
    nodes = [
        tasks.graph.nodes[task.instruction.node] if isinstance(task.instruction, Run) else None
        for task in tasks.tasks
    ]
    makers: dict[int, Node | None] = {}
    for task, node in zip(tasks.tasks, nodes):
        passed = (x for x in task.reads if not node or tasks.slots[x].layout.partial)
        first = next(filter(None, map(makers.get, passed)), node)
        makers.update((x, first if tasks.slots[x].layout.partial else node or first) for x in task.writes)

    readers: dict[int, Node] = {}
    for task, node in zip(reversed(tasks.tasks), reversed(nodes)):
        # A view or a cast needs no layout for its own sake.
        passes = not node or node.is_view or node.call.op in _COPIES
        reader = next(filter(None, map(readers.get, task.writes if passes else ())), node)
        readers.update(dict.fromkeys(task.reads, reader) if reader else {})
        if not task.is_collective:
            continue
        if len(task.step.target.partial) < len(task.step.source.partial):
            yield task, "{} leaves partial results", makers[task.reads[0]]
        elif reader:
            yield task, "{} reads another layout", reader
        else:
            yield task, "the result has another layout", makers.get(task.reads[0])


def _names(graph: Graph, given: Mapping[int, str]) -> list[str]:
    """A view or a cast of an input has the input's name, and a gradient that of the result it goes into."""
    names = [given[value] for value in range(graph.inputs)]
    names += [""] * (len(graph.values) - graph.inputs)
    goals = {
        value: re.sub(r'^.*\["(.*)"\]$', r"\1", given[value]) for value in graph.outputs if value in given
    }
    for node in reversed(graph.nodes):
        passes = node.phase == UPDATE or node.is_view or node.call.op in (*_COPIES, aten.add.Tensor)
        for result in node.results if passes else ():
            for value in node.operands if result in goals else ():
                if graph.values[value].numel == graph.values[result].numel:
                    goals[value] = goals[result]
    for node in graph.nodes:
        kind = {BACKWARD: "gradient", UPDATE: "update"}.get(node.phase)
        for value in node.results:
            same = node.operands and (node.is_view or node.call.op in _COPIES)
            if same and (value not in goals or not kind):
                names[value] = names[node.operands[0]]
            elif kind:
                names[value] = f"{kind} for {goals[value]}" if value in goals else kind
            else:
                names[value] = given.get(value, "activation")
    return names


def _in_words(layout: Layout, axes: Sequence[str]) -> str:
    spec = repr(spec_of(layout, axes)) if any(layout.dims) else ""
    over = ", ".join(axes[i] for i in layout.partial)
    partial = over and f"partial {layout.monoid} over {over}"
    return ", ".join(filter(None, (spec, partial))) or "replicated"

"""The captured program as the planner reads it: numbered values, and the ops between them."""

import hashlib
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from funcpar._torch.ops import Op, argument_values, draws, result_count
from funcpar.core.meta import Meta
from funcpar.rules.binding import Bound
from funcpar.rules.notation import Call
from funcpar.rules.tables import bind_call

FORWARD, RECOMPUTE, BACKWARD, UPDATE = "forward", "recompute", "backward", "update"

CAPTURE_REVISION = 2
"""Raise this in any release that captures some function as another graph than the last release did. A plan
file names its revision, and one from another is searched again where its graph's fingerprint differs."""


class Origin(NamedTuple):
    """Where in the user's code an op comes from. It is no part of a graph's fingerprint."""

    module: str = ""
    """The innermost running module's path; empty for the traced module itself, and outside all modules."""
    type: str = ""
    """That module's class."""
    file: str = ""
    line: int = 0


class Node(NamedTuple):
    bound: Bound
    """Shared by all nodes that make the same call, so that work on one serves the others."""
    call: Call
    operands: tuple[int, ...]
    results: tuple[int, ...]
    phase: str
    origin: Origin = Origin()

    @property
    def is_view(self) -> bool:
        return self.bound.rule is not None and self.bound.rule.view

    @property
    def draws(self) -> bool:
        """Whether the op uses PyTorch's generator, for want of a counter-based form."""
        return draws(self.call.op, self.call.values, {})


@dataclass(frozen=True, eq=False)
class Graph:
    """The first `inputs` values are the program's inputs."""

    values: tuple[Meta, ...]
    strides: tuple[tuple[int, ...], ...]
    """What each value had when it was captured."""
    inputs: int
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def phase_at(self, number: int) -> str:
        """The phase of a node; past the end, the last one's."""
        return self.nodes[min(number, len(self.nodes) - 1)].phase if self.nodes else FORWARD

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal programs, in any process and on any GPU's index."""
        calls = {id(node.bound.call): node.bound.call for node in self.nodes}
        numbers = {key: number for number, key in enumerate(calls)}
        nodes: list[Any] = [(numbers[id(node.bound.call)], node.operands) for node in self.nodes]
        nodes += [(str(call.op), call.values, call.returns) for call in calls.values()]
        text = re.sub(r", index=\d+\)", ")", repr((self.values[: self.inputs], nodes, self.outputs)))
        return hashlib.sha256(text.encode()).hexdigest()


def freeze(value: Any) -> Any:
    """An argument or a result with `Meta`s for its tensors and tuples for its lists."""
    if isinstance(value, fx.Node):
        value = value.meta["val"]
    if isinstance(value, list | tuple):
        return tuple(map(freeze, value))
    return Meta.of(value) if isinstance(value, torch.Tensor) else value


def make_call(op: Op, args: Any, kwargs: Any, result: Any) -> Call:
    returns = freeze(result)
    return Call(
        op, freeze(argument_values(op, args, kwargs)), (returns,) if result_count(op) == 1 else returns or ()
    )


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def read_graph(program: ExportedProgram) -> Graph:
    values: list[Meta] = []
    strides: list[tuple[int, ...]] = []
    nodes: list[Node] = []
    numbers: dict[fx.Node, Any] = {}
    bounds: dict[Call, Bound] = {}

    def number(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [number(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return None
        values.append(Meta.of(value))
        strides.append(value.stride())
        return len(values) - 1

    *body, output = program.graph.nodes
    for node in body:
        if node.target is operator.getitem:
            numbers[node] = numbers[node.args[0]][node.args[1]]
            continue
        first = len(values)
        numbers[node] = number(node.meta["val"])
        if node.op == "call_function":
            call = make_call(node.target, node.args, node.kwargs, node.meta["val"])
            if call not in bounds:
                bounds[call] = bind_call(call)
            arguments = leaves(argument_values(node.target, node.args, node.kwargs))
            operands = tuple(numbers[item] for item in arguments if isinstance(item, fx.Node))
            results = tuple(range(first, len(values)))
            custom = node.meta["custom"]
            nodes.append(Node(bounds[call], call, operands, results, custom["phase"], custom["origin"]))
    inputs = sum(node.op == "placeholder" and numbers[node] is not None for node in body)
    outputs = tuple(numbers[item] for item in output.args[0] if isinstance(item, fx.Node))
    return Graph(tuple(values), tuple(strides), inputs, tuple(nodes), outputs)

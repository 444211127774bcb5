"""Writes a tape as a `torch.export.ExportedProgram` with the function's own signature."""

import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from funcpar._torch.pytree import TreeSpec
from funcpar._torch.sizes import template_of
from funcpar.capture.tape import Record
from funcpar.core.nested import map_tensors
from funcpar.core.symbols import Expression


class Buffer(NamedTuple):
    """An input of the program that the caller does not pass, such as a closed-over tensor."""

    name: str
    fake: Tensor
    real: Tensor


class _SizeNodes:
    """Adds the nodes that compute symbolic numbers from the shapes of a program's inputs."""

    def __init__(self, graph: fx.Graph, symbols: Any) -> None:
        self._graph = graph
        self._symbols = symbols
        self._nodes: dict[Expression, fx.Node] = {}
        self._input_sizes: list[tuple[torch.SymInt, fx.Node]] = []
        for placeholder in list(graph.nodes) if symbols else ():
            for dim, size in enumerate(getattr(placeholder.meta["val"], "shape", ())):
                expression = template_of(size)
                if isinstance(expression, Expression) and expression not in self._nodes:
                    node = graph.call_function(torch.ops.aten.sym_size.int, (placeholder, dim))
                    node.meta["val"] = size
                    self._nodes[expression] = node
                    self._input_sizes.append((size, node))

    def in_place_of_sizes(self, value: Any) -> Any:
        """Returns an op's arguments with a node for each symbolic number."""
        if type(value) is dict:
            return {name: self.in_place_of_sizes(item) for name, item in value.items()}
        if type(value) in (tuple, list, torch.Size):
            items = [self.in_place_of_sizes(item) for item in value]
            return tuple(items) if type(value) is tuple else items
        template = template_of(value)
        if not isinstance(template, Expression):
            return template
        if template not in self._nodes:
            self._nodes[template] = self._computing(value)
        return self._nodes[template]

    def _computing(self, number: Any) -> fx.Node:
        result = node = self._symbols.node_for(number, self._input_sizes)
        while "val" not in node.meta:  # Export wants one on each new node, though only the result's is read.
            node.meta["val"] = number
            node = node.prev
        return result


def export_tape(
    tape: list[Record],
    buffers: Sequence[Buffer],
    arguments: Sequence[tuple[str, Any]],
    updates: Sequence[tuple[Tensor, Tensor]],
    results: Sequence[Any],
    trees: tuple[TreeSpec, TreeSpec],
    symbols: Any = None,
) -> ExportedProgram:
    """Returns the recorded ops as a program. Each node's `meta["custom"]` has its phase and origin.

    Args:
        arguments: The name and the value of each leaf of the function's arguments.
        updates: Each input that the function changes in place, with its new value.
        results: The leaves of the function's result.
        trees: The structures of the arguments and of the result.
        symbols: The trace's `Symbols`, if it has symbolic sizes.
    """
    graph = fx.Graph()
    nodes: dict[int, fx.Node] = {}  # by the `id` of the tensor that each one gives

    def define(node: fx.Node, value: Any, record: Record | None = None) -> fx.Node:
        node.meta["val"] = value
        if record:
            node.meta["custom"] = {"phase": record.phase, "origin": record.origin}
        if isinstance(value, Tensor):
            nodes.setdefault(id(value), node)
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if isinstance(item, Tensor | list | tuple):
                    define(graph.call_function(operator.getitem, (node, index)), item, record)
        return node

    def placeholder(name: str, value: Any) -> Any:
        node = graph.placeholder(re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "argument")
        node.target = node.name
        define(node, value if isinstance(value, Tensor) else _literal(value))
        return _argument(node, node.name)

    inputs = []
    for name, fake, _ in buffers:
        inputs.append(InputSpec(InputKind.BUFFER, placeholder(name, fake), name, persistent=False))
    for name, value in arguments:
        inputs.append(InputSpec(InputKind.USER_INPUT, placeholder(name, value), None))
    size_nodes = _SizeNodes(graph, symbols)
    for record in tape:
        args, kwargs = map_tensors(lambda tensor: nodes[id(tensor)], (record.args, record.kwargs))
        if symbols:
            args, kwargs = size_nodes.in_place_of_sizes((args, kwargs))
        define(graph.call_function(record.op, args, kwargs), record.out, record)

    buffer_names = {id(buffer.fake): buffer.name for buffer in buffers}
    outputs = []
    for old, new in updates:
        new_value = TensorArgument(nodes[id(new)].name)
        if id(old) in buffer_names:
            outputs.append(OutputSpec(OutputKind.BUFFER_MUTATION, new_value, buffer_names[id(old)]))
        else:
            outputs.append(OutputSpec(OutputKind.USER_INPUT_MUTATION, new_value, nodes[id(old)].name))
    returned = [nodes[id(leaf)] if isinstance(leaf, Tensor) else _literal(leaf) for leaf in results]
    outputs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(leaf, ""), None) for leaf in returned]
    graph.output((*(nodes[id(new)] for _, new in updates), *returned))
    return ExportedProgram(
        root=torch.nn.Module(),
        graph=graph,
        graph_signature=ExportGraphSignature(inputs, outputs),
        state_dict={},
        range_constraints=symbols.ranges() if symbols else {},
        module_call_graph=[ModuleCallEntry("", ModuleCallSignature([], [], *trees))],
        constants={buffer.name: buffer.real for buffer in buffers},
    )


def _literal(value: Any) -> Any:
    """Returns a static value if export can state its type, and otherwise None. The ops have it built in."""
    return value if type(value) in (bool, int, float, str) else None


def _argument(item: Any, name: str) -> TensorArgument | ConstantArgument:
    """Describes a node or a literal for the program's signature."""
    value = item.meta["val"] if isinstance(item, fx.Node) else item
    return TensorArgument(item.name) if isinstance(value, Tensor) else ConstantArgument(name, value)

"""Defines the graph that the planner reads, of numbered values and ops, and reads it from a capture."""

import functools
import hashlib
import operator
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from funcpar._torch.ops import Op, argument_values, draws, may_alias, result_count
from funcpar._torch.sizes import SYMBOLIC_NUMBERS, meta_of, template_of, traced_value
from funcpar.core.layout import Layout
from funcpar.core.meta import Meta
from funcpar.core.nested import leaves
from funcpar.core.spec import P
from funcpar.ir.signature import Signature
from funcpar.ops.constraint import constrain_op, decode, encode
from funcpar.rules.binding import Bound, bind
from funcpar.rules.interpreter import Strategy
from funcpar.rules.notation import Call, Rule
from funcpar.rules.reshard import local_bytes
from funcpar.rules.tables import bind_call

FORWARD, RECOMPUTE, BACKWARD, UPDATE = "forward", "recompute", "backward", "update"
"""The phases: which part of a training step an op belongs to. A graph may go through each many times."""

CAPTURE_REVISION = 2
"""Raise this, once for each release, when a change such as a new fusion gives any function a different graph.
A plan file from another revision is then searched again where its graph differs, and not refused."""
SYMBOLIC_CAPTURE = 0
"""The revision of a plan that was made with symbolic sizes. `shard(plan=)` captures with plain sizes, which
gives a few other ops, so it must take such a plan as it takes one from another release."""

_IDENTITY = Rule("... -> ...", view=True)
_may_alias = functools.cache(may_alias)


class Origin(NamedTuple):
    """Says where in the user's code an op comes from. It is no part of a graph's fingerprint."""

    module: str = ""
    """The innermost running module's path; empty for the traced module itself, and outside all modules."""
    type: str = ""
    """That module's class."""
    file: str = ""
    line: int = 0
    checkpoints: tuple[int, ...] = ()
    """The numbers of the blocks under `torch.utils.checkpoint` around it, outermost first."""


class Node(NamedTuple):
    """One op of a graph. Its operands and results are the numbers of the graph's values."""

    bound_rule: Bound
    """The op's sharding rule, applied to its shapes. All nodes that make an equal call share this object, so
    that work on one serves the others."""
    call: Call
    operands: tuple[int, ...]
    results: tuple[int, ...]
    phase: str
    origin: Origin = Origin()
    pin: P | None = None
    """The layout that the result must have. A node with a pin hands its one operand on unchanged."""
    in_time: Strategy | None = None
    """For a node in a loop, its strategy on a grid of the turns alone."""

    @property
    def is_view(self) -> bool:
        return is_view(self.bound_rule)

    @property
    def is_identity(self) -> bool:
        """Whether the result is the operand itself, so that there is nothing to run."""
        return self.bound_rule.rule is _IDENTITY

    @property
    def draws(self) -> bool:
        """Whether the op draws from PyTorch's generator, because it has no counter-based form."""
        return draws(self.call.op, self.call.values, {})

    @property
    def is_repeatable(self) -> bool:
        """Whether the op has results, and would give the same ones again but for rounding."""
        rule = self.bound_rule.rule
        return bool(self.results) and not self.draws and not (rule and rule.chooses)


def is_view(bound: Bound) -> bool:
    """Returns whether an op's results share its first operand's memory, by its rule or by its schema."""
    if bound.rule is not None and bound.rule.view:
        return True
    return _may_alias(bound.call.op) and bool(bound.operands)


def identity_node(meta: Meta, operand: int, result: int, phase: str, pin: P | None = None) -> Node:
    """Returns a node that hands on a value like `meta` unchanged, in the layout `pin` if there is one."""
    bound = _bind_identity(meta)
    return Node(bound, bound.call, (operand,), (result,), phase, pin=pin)


@functools.lru_cache(maxsize=1024)
def _bind_identity(meta: Meta) -> Bound:
    return bind(_IDENTITY, Call(torch.ops.aten.alias.default, (meta,), (meta,)))


class Loop(NamedTuple):
    """Consecutive nodes that run once for each slice of their tensors."""

    nodes: range
    obstacle: Node | None = None
    """If another loop follows, an op that needs all the slices and so keeps the two apart."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A straight-line program on whole tensors. Each value is written once, and is known by its number."""

    values: tuple[Meta, ...]
    strides: tuple[tuple[int, ...], ...]
    """The strides that each value had when it was captured. Only their order holds at other sizes."""
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    """The value of each output."""
    signature: Signature
    """What each input and each output is to the function."""
    loops: tuple[Loop, ...] = ()
    turns: int = 1
    """How many slices each loop goes through."""

    @functools.cached_property
    def loop_of_value(self) -> dict[int, Loop]:
        """For each value that a loop reads, that loop. Nothing else reads it."""
        return {
            value: loop
            for loop in self.loops
            for number in loop.nodes
            for value in self.nodes[number].operands
        }

    def bytes_in_turn(self, value: int) -> int:
        """Returns the size of a value, or of its largest slice if a loop makes it in slices."""
        meta, layout = self.values[value], self._layouts_in_time.get(value)
        return meta.nbytes if layout is None else local_bytes(meta, layout, (self.turns,))

    @functools.cached_property
    def _layouts_in_time(self) -> dict[int, Layout]:
        in_loops = [(node.results, node.in_time.results) for node in self.nodes if node.in_time]
        return {value: layout for results, layouts in in_loops for value, layout in zip(results, layouts)}

    def loop_of_node(self, number: int) -> Loop | None:
        return next((loop for loop in self.loops if number in loop.nodes), None)

    @functools.cached_property
    def input_count(self) -> int:
        """The number of inputs. They are the first values."""
        return len(self.signature.inputs)

    @functools.cached_property
    def has_checkpoints(self) -> bool:
        """Whether any op comes from a block under `torch.utils.checkpoint`."""
        return any(node.origin.checkpoints for node in self.nodes)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for equal programs, in any process and on any GPU's index.

        Plan files store it, so the text that is hashed must not change.
        """
        return self._hash(as_templates=False)

    @functools.cached_property
    def symbolic_fingerprint(self) -> str:
        """A hash like `fingerprint`, which is the same at all values of the symbolic sizes."""
        is_symbolic = any(meta.symbolic_shape for meta in self.values[: self.input_count])
        return self._hash(as_templates=True) if is_symbolic else self.fingerprint

    def _hash(self, as_templates: bool) -> str:
        call_numbers: dict[Hashable, int] = {}
        calls: list[Any] = []
        nodes: list[Any] = []
        for node in self.nodes:
            call = node.bound_rule.call
            key: Hashable = id(call)
            if node.pin is not None:  # it is hashed as the op that capture recorded for it
                key = call = Call(constrain_op, (call.out, encode(node.pin)), call.returns)
            if key not in call_numbers:
                call_numbers[key] = len(calls)
                values, returns = call.values, call.returns
                if as_templates:
                    values, returns = _as_template((call.symbolic_values or values, returns))
                calls.append((str(call.op), values, returns))
            nodes.append((call_numbers[key], node.operands))
        inputs = self.values[: self.input_count]
        text = repr((_as_template(inputs) if as_templates else inputs, nodes + calls, self.outputs))
        without_gpu_indices = re.sub(r", index=\d+\)", ")", text)
        return hashlib.sha256(without_gpu_indices.encode()).hexdigest()


def _as_template(value: Any) -> Any:
    """Returns nested tuples with the templates of the `Meta`s' shapes, and not the shapes of one call."""
    if isinstance(value, Meta):
        return value.template, value.dtype, value.device
    return tuple(map(_as_template, value)) if isinstance(value, tuple) else value


def freeze(value: Any, read_number: Callable[[Any], Any] = traced_value) -> Any:
    """Returns a hashable form of an op's argument or result: `Meta`s for tensors, and tuples for lists."""
    if isinstance(value, fx.Node):
        value = value.meta["val"]
    if isinstance(value, list | tuple):
        return tuple([freeze(item, read_number) for item in value])
    return meta_of(value) if isinstance(value, torch.Tensor) else read_number(value)


def make_call(op: Op, args: Any, kwargs: Any, result: Any) -> Call:
    """Describes one use of an op by its arguments and its result, without their data."""
    returns = freeze(result)
    if result_count(op) == 1:
        returns = (returns,)
    values = argument_values(op, args, kwargs)
    symbolic_values = freeze(values, template_of) if any(map(_is_size, leaves(values))) else None
    return Call(op, freeze(values), returns or (), symbolic_values)


def _is_size(argument: Any) -> bool:
    """Returns whether an argument is the node of a number that depends on symbolic sizes."""
    return isinstance(argument, fx.Node) and type(argument.meta["val"]) in SYMBOLIC_NUMBERS


def read_graph(program: ExportedProgram, signature: Signature) -> Graph:
    """Converts a captured program to a graph. Each call of `funcpar::constrain` becomes a node with a pin."""
    values: list[Meta] = []
    strides: list[tuple[int, ...]] = []
    nodes: list[Node] = []
    numbers: dict[fx.Node, Any] = {}  # a value's number, a list of those, or None for what is no tensor
    bounds: dict[Call, Bound] = {}

    def add_values(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [add_values(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return None
        values.append(meta_of(value))
        strides.append(traced_value(value.stride()))
        return len(values) - 1

    def read_node(fx_node: fx.Node, results: tuple[int, ...]) -> Node:
        op: Any = fx_node.target
        phase, origin = fx_node.meta["custom"]["phase"], fx_node.meta["custom"]["origin"]
        call = make_call(op, fx_node.args, fx_node.kwargs, fx_node.meta["val"])
        arguments = leaves(argument_values(op, fx_node.args, fx_node.kwargs))
        operands = tuple(
            numbers[item] for item in arguments if isinstance(item, fx.Node) and not _is_size(item)
        )
        if op is constrain_op:
            pinned = identity_node(call.out, operands[0], results[0], phase, decode(call.spec))
            return pinned._replace(origin=origin)
        if call not in bounds:
            bounds[call] = bind_call(call)
        return Node(bounds[call], call, operands, results, phase, origin)

    *body, output = program.graph.nodes
    for fx_node in body:
        if _is_size(fx_node):
            continue
        if fx_node.target is operator.getitem:
            source, index = fx_node.args
            numbers[fx_node] = numbers[source][index]
            continue
        first_result = len(values)
        numbers[fx_node] = add_values(fx_node.meta["val"])
        if fx_node.op == "call_function":
            nodes.append(read_node(fx_node, tuple(range(first_result, len(values)))))
    outputs = tuple(numbers[item] for item in output.args[0] if isinstance(item, fx.Node))
    return Graph(tuple(values), tuple(strides), tuple(nodes), outputs, signature)

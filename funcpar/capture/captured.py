"""What capture gives for one call: the program, and all else that a plan for it depends on."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import ExportedProgram

from funcpar._torch.pytree import TreeSpec
from funcpar.capture.links import Links
from funcpar.capture.state import Guard, Writes
from funcpar.capture.symbolic import SizeGuard
from funcpar.capture.tape_order import TapeOrder
from funcpar.ir.graph import Graph
from funcpar.ops.value_check import ValueCheck


class PythonState(NamedTuple):
    """What a trace read of Python state, and what it wrote there."""

    guard: Guard
    sources: tuple[int | None, ...]
    """For each closed-over input, the number by which a call's `State` gives its tensor. It is None for one
    that never changes, such as a literal."""
    inspected: tuple[int, ...]
    """The numbers in `State` of the tensors that the function looked at, but the program does not read."""
    writes: Writes
    computed: tuple[int, ...]
    """For each tensor that the writes take from the program, its index in `Signature.results`."""
    unrepeatable: str | None
    """What the function does that has to be traced anew for every call, such as "draws from random"."""
    generators: list[Any]
    """The random generators of Python and NumPy that the function can reach, if it draws from any."""


@dataclass(frozen=True, eq=False)
class Captured:
    """One call of a function as a graph, with all that must hold for the graph to stand in for the call."""

    program: ExportedProgram
    graph: Graph
    """The same program as the planner reads it, with its signature."""
    closed_over: tuple[Tensor, ...]
    """The tensors that the function closed over in the traced call, and its literals."""
    result_tree: TreeSpec
    result_leaves: tuple[Any, ...]
    """Static values, a `Meta` for each tensor, and an `Expression` for each number that depends on a size."""
    state: PythonState
    size_guard: SizeGuard
    calls_autograd: bool
    """Whether the function takes gradients of its inputs, outside `torch.func`."""
    touches_gradients: bool
    """Whether it reads or clears an input's `.grad`, which must then be None."""
    reads_grad_flags: bool
    """Whether the graph may depend on which inputs require gradients."""
    grad_flags: tuple[tuple[int, bool], ...]
    """Each input whose `requires_grad` it changes, by its `GraphInput.call_index`, with the new value."""
    reads_strides: bool
    """Whether the graph holds only for inputs with the traced strides."""
    links: Links
    needed_cotangents: tuple[frozenset[int], ...]
    """Sets of outputs, by position. A backward pass must have a cotangent for at least one output of each
    set. They lead to a custom backward that returns a gradient whatever its cotangent is, so a zero
    cotangent cannot stand for a missing one."""
    refusal: str
    """Why there is no backward pass, though some outputs require gradients."""
    checks: tuple[ValueCheck, ...]
    """The error for each check of values, by the index that its op in the graph has."""
    uses_autocast: bool
    """Whether the function runs under autocast, whose policy depends on the device."""
    as_on_gpu: bool
    """Whether it was traced on the CPU under CUDA's autocast policy."""
    order: TapeOrder
    """The order of its ops, for a rank that has traced them in another."""


class Backward(enum.Enum):
    """When to add a backward pass, if grad mode is on and an output requires gradients."""

    NEVER = enum.auto()
    UNLESS_INSIDE = enum.auto()
    """A function that takes gradients itself is most likely a whole training step, which needs none."""
    ALWAYS = enum.auto()

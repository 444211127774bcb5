"""What capture gives for one call: the program, and all else that a plan for it depends on."""

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import ExportedProgram

from funcpar._torch.pytree import TreeSpec, tree_unflatten
from funcpar.capture.links import Links
from funcpar.capture.names import named_leaves
from funcpar.capture.pullback import Pullback
from funcpar.capture.state import Guard, Writes
from funcpar.core.meta import Meta
from funcpar.ir.graph import Graph, read_graph
from funcpar.ir.signature import GraphInput, GraphOutput, InputRole, OutputRole, Signature


class PythonState(NamedTuple):
    """What a trace read of Python state, and what it wrote there."""

    guard: Guard
    sources: tuple[int | None, ...]
    """Where a call's `State` has each hidden input. None for one that is always the same, as a literal is."""
    inspected: tuple[int, ...]
    """Where it has the tensors that the function looked at, but that the program does not read."""
    writes: Writes
    computed: tuple[int, ...]
    """For each tensor that the writes take from the program, its position among the `results`."""
    stored_in_backward: int
    """How many of the pullback's last gradients are tensors that hooks store."""
    unrepeatable: str | None
    """What the function does that has to be traced anew for every call, such as "draws from random"."""
    generators: list[Any]
    """Those of Python and NumPy that it can reach, if it draws from any."""


class StoredResult(NamedTuple):
    """A tensor that the function leaves in Python state and does not return."""

    name: str
    replaces: int | None
    """The input of the same shape and dtype whose place it takes."""


@dataclass(frozen=True, eq=False)
class Captured:
    """A program's inputs are `hidden`, the key if it is `random`, then the arguments' tensors. Its outputs
    are the new values of the `mutated` inputs, then the result's tensors and the `stored` ones. A `pullback`
    adds to both."""

    program: ExportedProgram
    hidden: tuple[Tensor, ...]
    """The tensors that the function closed over in the traced call, and its literals."""
    random: bool
    mutated: tuple[int, ...]
    result_tree: TreeSpec
    result_leaves: tuple[Any, ...]
    """Static values, and a `Meta` for each tensor."""
    stored: tuple[StoredResult, ...]
    differentiable: tuple[bool, ...]
    """Which of the `results` would require gradients."""
    state: PythonState
    calls_autograd: bool
    """Whether the function takes gradients of its inputs, outside `torch.func`."""
    touches_gradients: bool
    """Whether it reads or clears an input's `.grad`, which must then be None."""
    reads_grad_flags: bool
    grad_flags: tuple[tuple[int, bool], ...]
    """Each input whose `requires_grad` it changes, by its position among a call's, with the new value."""
    reads_strides: bool
    links: Links
    pullback: Pullback
    refusal: str
    """Why there is no backward pass, though some outputs require gradients."""
    tracked: tuple[int, ...]
    """The positions in `mutated` of the changes that autograd would record."""
    uses_autocast: bool
    """Whether the function runs under autocast, whose policy depends on the device."""
    as_on_gpu: bool
    """Whether it was traced on the CPU under CUDA's autocast policy."""
    argument_names: tuple[str, ...] = ()

    @cached_property
    def graph(self) -> Graph:
        return read_graph(self.program)

    @cached_property
    def signature(self) -> Signature:
        inputs: list[GraphInput] = []
        outputs: list[GraphOutput] = []
        for index in range(len(self.hidden)):
            inputs.append(GraphInput(len(inputs), InputRole.CLOSED_OVER, "a closed-over tensor", index))
        if self.random:
            inputs.append(GraphInput(len(inputs), InputRole.RANDOM_KEY, "the random key"))
        for index, name in enumerate(self.argument_names, len(self.hidden)):
            inputs.append(GraphInput(len(inputs), InputRole.ARGUMENT, name, index))
        for seed in self.pullback.seeds:
            inputs.append(GraphInput(len(inputs), InputRole.COTANGENT, "a cotangent", cotangent_of=seed))
        for position in self.mutated:
            x = inputs[position]
            outputs.append(
                GraphOutput(len(outputs), OutputRole.UPDATE, x.name, x, len(outputs) in self.tracked)
            )
        flags = iter(self.differentiable)
        for name, leaf in named_leaves(tree_unflatten(list(self.result_leaves), self.result_tree), "result"):
            if isinstance(leaf, Meta):
                outputs.append(GraphOutput(len(outputs), OutputRole.RETURNED, name, None, next(flags)))
        for name, replaces in self.stored:
            old = None if replaces is None else inputs[replaces]
            outputs.append(GraphOutput(len(outputs), OutputRole.STORED, name, old, next(flags)))
        gradient_count = len(self.pullback.wrt) - self.state.stored_in_backward
        for index, position in enumerate(self.pullback.wrt):
            role = OutputRole.GRADIENT if index < gradient_count else OutputRole.STORED_BY_HOOK
            outputs.append(GraphOutput(len(outputs), role, inputs[position].name, inputs[position]))
        return Signature(tuple(inputs), tuple(outputs))

    @property
    def first_argument(self) -> int:
        return len(self.hidden) + self.random

    @property
    def arguments(self) -> slice:
        """Of the program's inputs."""
        return slice(self.first_argument, self.graph.inputs - len(self.pullback.seeds))

    @property
    def results(self) -> slice:
        """Of the program's outputs: the result's tensors, then the stored ones."""
        return slice(len(self.mutated), len(self.graph.outputs) - len(self.pullback.wrt))


class Backward(enum.Enum):
    """When to add a backward pass, if grad mode is on and an output requires gradients."""

    NEVER = enum.auto()
    UNLESS_INSIDE = enum.auto()
    """A function that takes gradients itself is most likely a whole training step, which needs none."""
    ALWAYS = enum.auto()

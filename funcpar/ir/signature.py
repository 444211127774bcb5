"""A graph's signature: what each of its inputs and outputs is to the function that was captured."""

import enum
import itertools
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


class InputRole(enum.Enum):
    """Where an input's value comes from."""

    CLOSED_OVER = enum.auto()
    """A tensor that the function finds in Python state, or a literal such as `torch.tensor([1, 2])`."""
    RANDOM_KEY = enum.auto()
    """The key that all of the call's random ops draw from."""
    ARGUMENT = enum.auto()
    """A tensor that the caller passes."""
    COTANGENT = enum.auto()
    """The gradient with respect to one output, which a later backward pass supplies."""


class OutputRole(enum.Enum):
    """Where an output's value goes."""

    UPDATE = enum.auto()
    """The new value of an input that the function changes in place."""
    RETURNED = enum.auto()
    """A tensor that the function returns."""
    STORED = enum.auto()
    """A tensor that the function leaves in Python state, and does not return."""
    GRADIENT = enum.auto()
    """The gradient with respect to one input, which the backward pass gives to autograd."""
    STORED_BY_HOOK = enum.auto()
    """A tensor that a hook leaves in Python state during the backward pass."""


@dataclass(frozen=True)
class GraphInput:
    """One input of a graph."""

    position: int
    """Its index among the graph's inputs, which is also its value's number."""
    role: InputRole
    name: str
    """What to call it in a message, such as `params["wte"]`."""
    call_index: int | None = None
    """Its index in `Signature.call_tensors`. The key and the cotangents have none."""
    cotangent_of: int | None = None
    """For a cotangent, the position of the output that it belongs to."""


@dataclass(frozen=True)
class GraphOutput:
    """One output of a graph."""

    position: int
    """Its index among the graph's outputs."""
    role: OutputRole
    name: str
    """What to call it in a message, such as `result.loss`."""
    input: GraphInput | None = None
    """For an update, the input that is changed. For a stored tensor, the input that it replaces in Python
    state, if any. For a gradient, the input that it belongs to."""
    requires_grad: bool = False
    """Whether autograd would record, in the plain function, how it was computed."""


@dataclass(frozen=True)
class Signature:
    """All inputs and outputs of a graph, in order. The properties select them by role."""

    inputs: tuple[GraphInput, ...] = ()
    outputs: tuple[GraphOutput, ...] = ()

    @cached_property
    def closed_over(self) -> tuple[GraphInput, ...]:
        return self._inputs_with(InputRole.CLOSED_OVER)

    @cached_property
    def arguments(self) -> tuple[GraphInput, ...]:
        return self._inputs_with(InputRole.ARGUMENT)

    @cached_property
    def call_tensors(self) -> tuple[GraphInput, ...]:
        """The inputs that are the user's own tensors: the closed-over ones, then the arguments."""
        return self._inputs_with(InputRole.CLOSED_OVER, InputRole.ARGUMENT)

    @cached_property
    def random_key(self) -> GraphInput | None:
        """The key, or None if the graph draws no random numbers."""
        return next(iter(self._inputs_with(InputRole.RANDOM_KEY)), None)

    @cached_property
    def forward_inputs(self) -> tuple[GraphInput, ...]:
        """All inputs but the cotangents."""
        return self._inputs_with(InputRole.CLOSED_OVER, InputRole.RANDOM_KEY, InputRole.ARGUMENT)

    @cached_property
    def cotangents(self) -> tuple[GraphInput, ...]:
        return self._inputs_with(InputRole.COTANGENT)

    @cached_property
    def updates(self) -> tuple[GraphOutput, ...]:
        return self._outputs_with(OutputRole.UPDATE)

    @cached_property
    def returned(self) -> tuple[GraphOutput, ...]:
        return self._outputs_with(OutputRole.RETURNED)

    @cached_property
    def stored(self) -> tuple[GraphOutput, ...]:
        return self._outputs_with(OutputRole.STORED)

    @cached_property
    def results(self) -> tuple[GraphOutput, ...]:
        """The new tensors that the forward pass hands over: the returned ones, then the stored ones."""
        return self._outputs_with(OutputRole.RETURNED, OutputRole.STORED)

    @cached_property
    def forward_outputs(self) -> tuple[GraphOutput, ...]:
        """The updates, then the results."""
        return self._outputs_with(OutputRole.UPDATE, OutputRole.RETURNED, OutputRole.STORED)

    @cached_property
    def backward_outputs(self) -> tuple[GraphOutput, ...]:
        """The gradients, then the tensors that hooks store."""
        return self._outputs_with(OutputRole.GRADIENT, OutputRole.STORED_BY_HOOK)

    @property
    def has_backward(self) -> bool:
        """Whether the graph has a backward pass that runs later, when autograd asks for it."""
        return bool(self.backward_outputs)

    @cached_property
    def updated_inputs(self) -> frozenset[int]:
        """The positions of the inputs that the function changes in place."""
        return frozenset(update.input.position for update in self.updates if update.input)

    def _inputs_with(self, *roles: InputRole) -> tuple[GraphInput, ...]:
        return tuple(each for each in self.inputs if each.role in roles)

    def _outputs_with(self, *roles: OutputRole) -> tuple[GraphOutput, ...]:
        return tuple(each for each in self.outputs if each.role in roles)


class SignatureBuilder:
    """Numbers a graph's inputs and outputs as they are added. An input is known by its tensor's identity."""

    def __init__(self) -> None:
        self._inputs: list[GraphInput] = []
        self._outputs: list[GraphOutput] = []
        self._by_tensor_id: dict[int, GraphInput] = {}
        self._call_indices = itertools.count()

    def add_input(self, tensor: Tensor, role: InputRole, name: str, cotangent_of: int | None = None) -> None:
        is_users_tensor = role in (InputRole.CLOSED_OVER, InputRole.ARGUMENT)
        call_index = next(self._call_indices) if is_users_tensor else None
        graph_input = GraphInput(len(self._inputs), role, name, call_index, cotangent_of)
        self._inputs.append(graph_input)
        self._by_tensor_id[id(tensor)] = graph_input

    def add_output(
        self, role: OutputRole, name: str, input: GraphInput | None = None, requires_grad: bool = False
    ) -> None:
        self._outputs.append(GraphOutput(len(self._outputs), role, name, input, requires_grad))

    def has_input(self, tensor: Tensor) -> bool:
        return id(tensor) in self._by_tensor_id

    def input_for(self, tensor: Tensor) -> GraphInput:
        return self._by_tensor_id[id(tensor)]

    def call_indices(self) -> dict[int, int]:
        """Returns the `call_index` of each input that has one, by its tensor's `id`."""
        inputs = self._by_tensor_id.items()
        return {tensor_id: each.call_index for tensor_id, each in inputs if each.call_index is not None}

    def build(self) -> Signature:
        return Signature(tuple(self._inputs), tuple(self._outputs))

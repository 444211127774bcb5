"""Makes a stand-in for every tensor that a traced function reads: its arguments, and those it closes over."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from funcpar._torch.tracing import (
    FakeTensor,
    FunctionalTensor,
    fake_mode_of,
    is_transformed,
    make_fake,
    mark_as_parameter,
    to_functional,
    unobserved,
    untransformed,
    version,
)
from funcpar.capture.devices import HomeDevice
from funcpar.capture.escapes import LEFT_BEHIND, StandIns
from funcpar.capture.selections import Selection
from funcpar.capture.state import copy_user_attributes
from funcpar.capture.tape import Recorder
from funcpar.errors import CaptureError


class Input(NamedTuple):
    """One tensor that the function reads, in its three forms."""

    real: Tensor
    fake: Tensor
    """The value on the tape that it has before the function runs."""
    stand_in: Tensor
    """The functional tensor that the function gets."""
    initial_grad_fn: Node | None
    """The stand-in's `grad_fn` before the function runs."""


class Inputs:
    """The inputs of one trace. More are added whenever the function uses a tensor that it closes over."""

    def __init__(
        self, recorder: Recorder, place: Callable[[Tensor], torch.device], in_transform: bool, as_leaves: bool
    ) -> None:
        self.recorder = recorder
        self._place = place
        self._as_leaves = as_leaves
        self.in_transform = in_transform
        """Whether the caller is inside a `torch.func` transform, whose tensors the function must not read."""
        self.home_device = HomeDevice(place(torch.empty(0, device="meta")))
        self.closed_over: dict[int, Input] = {}
        """The inputs that are no arguments, by the `id` of the real tensor."""
        self.by_stand_in: dict[int, Input] = {}
        """All inputs, by the `id` of the stand-in."""
        self.stand_ins = StandIns()

    def add(self, real: Tensor, sizes: tuple[Sequence[Any], Sequence[Any]] | None = None) -> Input:
        """Makes a stand-in with the tensor's dtype, autograd flags and attributes. It has the shape and the
        strides in `sizes`, or else the tensor's."""
        if real.layout != torch.strided or real.is_nested or real.is_quantized:
            raise CaptureError("Sparse, nested and quantised tensors cannot be sharded. Pass dense ones.")
        shape, strides = sizes or (real.shape, real.stride())
        fake = make_fake(self.recorder, shape, strides, real.dtype, self._place(real))
        stand_in = to_functional(fake, real.requires_grad, leaf=self._as_leaves or real.is_leaf)
        copy_user_attributes(real, stand_in)
        if isinstance(real, nn.Parameter):
            mark_as_parameter(stand_in)
        self.stand_ins.add([stand_in])
        added = Input(real, fake, stand_in, stand_in.grad_fn)
        self.by_stand_in[id(stand_in)] = added
        return added

    def traced(self, tensor: Tensor) -> Tensor:
        """Returns the stand-in of a real tensor, which makes it an input. A traced tensor stays as it is."""
        if isinstance(tensor, FunctionalTensor) and fake_mode_of(tensor) is not self.recorder:
            raise CaptureError(LEFT_BEHIND)
        if self.is_traced(tensor):
            return tensor
        if isinstance(tensor, Selection):
            raise tensor.refusal
        if is_transformed(tensor):
            if self.in_transform:
                raise CaptureError(
                    "The function closes over a tensor that a torch.func transform is tracking. Pass that "
                    "tensor to the sharded function as an argument."
                )
            return tensor  # The real tensor inside is swapped once the transform has unwrapped it.
        if id(tensor) not in self.closed_over:
            with unobserved():
                self.closed_over[id(tensor)] = self.add(tensor)
        return self.closed_over[id(tensor)].stand_in

    def sort_closed_over(self, names: Sequence[str], wanted: Sequence[str]) -> None:
        """Puts the closed-over inputs, which have these names, in the wanted order, if that has them all."""
        positions = {name: position for position, name in enumerate(wanted)}
        if not positions.keys() >= set(names):
            return
        by_name = dict(zip(names, self.closed_over.values(), strict=True))
        for name in sorted(names, key=positions.__getitem__):  # Each moves to the end of both dicts.
            input = by_name[name]
            self.closed_over[id(input.real)] = self.closed_over.pop(id(input.real))
            self.by_stand_in[id(input.stand_in)] = self.by_stand_in.pop(id(input.stand_in))

    def is_traced(self, tensor: Tensor) -> bool:
        inner = untransformed(tensor)
        if isinstance(inner, FunctionalTensor):
            return True
        return isinstance(inner, FakeTensor) and inner.fake_mode is self.recorder

    def source_of(self, tensor: Tensor) -> Tensor | None:
        """Returns the real tensor if `tensor` is or stands for a closed-over one, the stand-in if it is an
        argument, and None if the function computed it."""
        if not self.is_traced(tensor):
            return tensor
        found = self.by_stand_in.get(id(untransformed(tensor)))
        if found is None:
            return None
        return found.real if self.closed_over.get(id(found.real)) is found else found.stand_in

    def mutation_count(self) -> int:
        """Returns how often the function has changed its inputs in place so far."""
        with unobserved():
            return sum(version(input.stand_in) for input in self.by_stand_in.values())

    def with_changed_requires_grad(self) -> list[Input]:
        """Returns the leaves on which the function has changed `requires_grad`."""
        leaves = [
            input for input in self.by_stand_in.values() if input.real.is_leaf and input.stand_in.is_leaf
        ]
        return [leaf for leaf in leaves if leaf.stand_in.requires_grad != leaf.real.requires_grad]

    def differentiable(self, function_calls_autograd: bool) -> list[Input]:
        """Returns the inputs whose gradients a backward pass around the call may need."""
        changed = self.with_changed_requires_grad()
        changed_ids = {id(input) for input in changed}
        found = []
        for input in self.by_stand_in.values():
            if input.real.requires_grad and id(input) not in changed_ids:
                found.append(input)
        # A function that calls autograd has set the flags for the sake of its own gradients.
        if not function_calls_autograd:
            found += [input for input in changed if input.stand_in.requires_grad]
        return found

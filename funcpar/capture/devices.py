"""Keeps a trace for a GPU on that GPU, although the function may have been written for the CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.tracing import really
from funcpar.core.nested import map_tensors, tensors_in

_TAKES_TWO_DEVICES = {
    Tensor.to,
    Tensor.type_as,
    Tensor.copy_,
    Tensor.new_tensor,
    Tensor.backward,
    torch.autograd.grad,
    torch.autograd.backward,
}
_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


class HomeDevice:
    """Puts the tensors that the function makes on the home device, to which its inputs are moved.

    Only what the function itself copies to the CPU is traced there, until it meets a tensor on the GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_cpu_values = False

    def move_literal(self, literal: Tensor) -> Tensor:
        """Moves the data of a `torch.tensor([...])` to the home device now, so that no call has to."""
        if self._device.type == "cpu" or literal.device.type != "cpu":
            return literal
        with really():
            return literal.to(self._device)

    def factory_kwargs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns an ATen op's keywords, with the home device in place of the CPU if the op is a factory."""
        if self._device.type == "cpu" or kwargs.get("device") != torch.device("cpu"):
            return kwargs
        if tensors_in(args):
            self._has_cpu_values = True
            return kwargs
        kwargs = kwargs | {"device": self._device}
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return kwargs

    def on_one_device(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Moves a torch function's tensors together if some are on the CPU: to the device of the one that it
        changes, or else to the home device."""
        if not self._has_cpu_values or func in _TAKES_TWO_DEVICES:
            return args, kwargs
        operands = tensors_in((args, tuple(kwargs.values())))
        if {operand.device.type for operand in operands} != {"cpu", self._device.type}:
            return args, kwargs
        if outs := tensors_in(kwargs.get("out")):
            device = outs[0].device
        elif _is_in_place(func):
            device = operands[0].device
        else:
            device = self._device
        return map_tensors(lambda operand: operand.to(device), (args, kwargs))


def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__setitem__" or name in _IN_PLACE_OPERATORS:
        return True
    return name.endswith("_") and not name.endswith("__")


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Turns autocast off for the CPU, and for CUDA if there is a GPU."""
    gpu_or_cpu = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.autocast("cpu", enabled=False), torch.autocast(gpu_or_cpu, enabled=False):
        yield

"""Keeps a trace for a GPU on that GPU, although the function may have been written for the CPU."""

from typing import Any

import torch
from torch import Tensor

from funcpar._torch.tracing import really
from funcpar.capture.tape import map_tensors, tensors_in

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
    """Puts the tensors that the function makes on the device to which its inputs are moved.

    Only what the function itself copies to the CPU is traced there, until it meets a tensor on the GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_cpu_values = False

    def literal(self, value: Tensor) -> Tensor:
        """Moves the data of a `torch.tensor([...])` now, so that no call has to."""
        if self._device.type == "cpu" or value.device.type != "cpu":
            return value
        with really():
            return value.to(self._device)

    def options(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """An ATen op's keyword arguments, with the home device in place of the CPU if the op is a factory."""
        if self._device.type == "cpu" or kwargs.get("device") != torch.device("cpu"):
            return kwargs
        if tensors_in(args):
            self._has_cpu_values = True
            return kwargs
        return kwargs | {"device": self._device} | ({"pin_memory": False} if "pin_memory" in kwargs else {})

    def together(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A torch function's arguments, on one device: the home device, or that of the tensor it changes."""
        if not self._has_cpu_values or func in _TAKES_TWO_DEVICES:
            return args, kwargs
        operands = tensors_in((args, tuple(kwargs.values())))
        if {x.device.type for x in operands} != {"cpu", self._device.type}:
            return args, kwargs
        changed = tensors_in(kwargs.get("out")) or (operands if _is_in_place(func) else [])
        device = changed[0].device if changed else self._device
        return map_tensors(lambda x: x.to(device), (args, kwargs))


def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return (
        name == "__setitem__"
        or name in _IN_PLACE_OPERATORS
        or (name.endswith("_") and not name.endswith("__"))
    )

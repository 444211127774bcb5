"""Reaches the tables in which a module keeps its members and hooks. The public iterators skip empty slots,
and cannot assign."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
"""The attributes of a module that hold its parameters, buffers and submodules by name."""
HOOK_TABLES = {
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
}
"""The attributes of a module that hold its hooks by serial number."""
MODULE_FILE = nn.Module.__init__.__code__.co_filename
"""The file that defines `nn.Module`. Its code uses `__dict__` only to find the member tables."""


def parameters_and_buffers(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns what `named_parameters()` and `named_buffers()` yield. Those take three times as long."""
    cls = type(module)
    if (cls.named_parameters, cls.named_buffers) != (nn.Module.named_parameters, nn.Module.named_buffers):
        return dict(module.named_parameters()), dict(module.named_buffers())
    parameters: dict[int, tuple[str, Tensor]] = {}  # by id, since a tied tensor goes by its first name
    buffers: dict[int, tuple[str, Tensor]] = {}
    for path, submodule in module.named_modules():
        for found, members in (parameters, submodule._parameters), (buffers, submodule._buffers):
            for name, tensor in members.items():
                if tensor is not None and id(tensor) not in found:
                    found[id(tensor)] = f"{path}.{name}" if path else name, tensor
    return dict(parameters.values()), dict(buffers.values())


@contextlib.contextmanager
def holding(module: nn.Module, replacements: Mapping[int, Tensor]) -> Iterator[None]:
    """Replaces each parameter and buffer of a module with `replacements[id(tensor)]`, for the block.

    What the block itself assigns stays.
    """
    originals: list[tuple[dict[str, Any], str, Tensor]] = []
    for submodule in module.modules():
        for members in (submodule._parameters, submodule._buffers):
            originals += [(members, name, tensor) for name, tensor in members.items() if tensor is not None]
    for table, name, original in originals:
        table[name] = replacements[id(original)]
    try:
        yield
    finally:
        for table, name, original in originals:
            if name in table and table[name] is replacements[id(original)]:
                table[name] = original


def has_pre_hooks(module: nn.Module) -> bool:
    """Returns whether the module has any forward pre-hook."""
    return bool(module._forward_pre_hooks)


def after_pre_hooks(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Runs the module's forward pre-hooks, and returns the arguments that `forward` would get."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    return args, kwargs


def scripted_attributes(module: Any) -> dict[str, Any]:
    """Returns the attributes that a TorchScript module and its submodules keep in C++, by dotted name."""
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]  # type: ignore[attr-defined]
    return {
        name: value for name, value in found if not isinstance(value, torch.ScriptModule | torch.ScriptObject)
    }

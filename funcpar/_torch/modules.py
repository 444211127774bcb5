"""Where a module keeps its members and hooks. The public iterators skip empty slots, and cannot assign."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = {
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_backward_hooks", "_backward_pre_hooks"),
}
MODULE_FILE = nn.Module.__init__.__code__.co_filename
"""Its code uses `__dict__` only to find the member tables."""


@contextlib.contextmanager
def holding(module: nn.Module, replacements: Mapping[int, Tensor]) -> Iterator[None]:
    """Swaps each parameter and buffer for the tensor under its `id`. What the block assigns stays."""
    swapped: list[tuple[dict[str, Any], str, Tensor]] = [
        (table, name, x)
        for submodule in module.modules()
        for table in (submodule._parameters, submodule._buffers)
        for name, x in table.items()
        if x is not None
    ]
    for table, name, x in swapped:
        table[name] = replacements[id(x)]
    try:
        yield
    finally:
        for table, name, x in swapped:
            if name in table and table[name] is replacements[id(x)]:
                table[name] = x


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def after_pre_hooks(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that `forward` would get."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    return args, kwargs


def scripted_attributes(module: Any) -> dict[str, Any]:
    """What a TorchScript module and its submodules keep in C++, by dotted name."""
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]  # type: ignore[attr-defined]
    return {name: x for name, x in found if not isinstance(x, torch.ScriptModule | torch.ScriptObject)}

"""Changes what a parameter holds while its hooks, attributes and ties stay.

Nothing public lists a tensor's hooks, or lets a module see `.to()` and `to_empty()`, which call `_apply`.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_DTENSOR_SLOTS = ("_local_tensor", "_spec")

without_overrides = torch._C.DisableTorchFunctionSubclass
"""In this block, a tensor's `__torch_function__` is not asked."""


def move_hooks(source: Tensor, target: Tensor) -> None:
    """Moves all gradient hooks from one tensor to another. The dicts themselves move, so a hook's handle
    still removes it."""
    for name in _HOOKS:
        if (hooks := getattr(source, name)) is not None:
            setattr(source, name, None)
            setattr(target, name, hooks)


def has_accumulator(x: Tensor) -> bool:
    """Returns whether anything keeps alive the autograd node that accumulates the gradient of `x`. That node
    refers to `x`."""
    return x.requires_grad and x._use_count() > 1 and not x.is_inference()  # type: ignore[attr-defined]


def has_load_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    """Returns whether `hook` is among those that run before the module loads a state dict."""
    return any(
        getattr(wrapped, "hook", None) is hook for wrapped in module._load_state_dict_pre_hooks.values()
    )


def keep_parameters_when_converted(module: nn.Module) -> None:
    """Makes `.to()`, `.double()` and `to_empty()` convert the parameters of the module in place.

    PyTorch makes new ones on the way to or from the meta device, which unties them. It swaps a DTensor's
    contents, which drops its hooks and attributes, and fails while a graph or a weak reference leads to it.
    """
    for submodule in module.modules():
        if submodule._parameters and "_apply" not in vars(submodule):
            vars(submodule)["_apply"] = _ApplyInPlace(submodule)


class _ApplyInPlace:
    """Replaces one module's `_apply`. PyTorch converts aliases of the parameters, and the parameters then
    take the aliases' contents."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, table = self._module, self._module._parameters
        originals = {}
        for name, parameter in table.items():
            if parameter is not None and _can_convert_in_place(parameter):
                originals[name] = parameter
        table.update({name: _alias(parameter) for name, parameter in originals.items()})
        try:
            return type(module)._apply(module, *args, **kwargs)
        finally:
            for name, parameter in originals.items():
                _take_with_gradient(parameter, table[name])
                setattr(module, name, parameter)  # A recurrent layer follows assignments in its own list.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ApplyInPlace":
        return _ApplyInPlace(copy.deepcopy(self._module, memo))

    def __reduce__(self) -> Any:
        """Pickles as PyTorch's own `_apply`, since a pickled submodule must load without funcpar."""
        return functools.partial, (type(self._module)._apply, self._module)


def _is_dtensor(x: Tensor) -> bool:
    """Recognises a DTensor without importing its class, which takes a second."""
    return hasattr(type(x), "_local_tensor")


def _can_convert_in_place(x: Tensor) -> bool:
    # Other subclasses may have conversions of their own.
    return type(x) is nn.Parameter or _is_dtensor(x)


def _alias(x: Tensor) -> nn.Parameter:
    alias = nn.Parameter(x.detach(), x.requires_grad)
    alias.grad = None if x.grad is None else x.grad.detach()
    return alias


def _take_with_gradient(x: Tensor, converted: Any) -> None:
    """Gives `x` and its `.grad` the contents of `converted` and its `.grad`."""
    gradient, converted_gradient = x.grad, converted.grad
    x.grad = converted.grad = None
    _take_contents(x, converted)
    if gradient is not None:
        _take_contents(gradient, converted_gradient)
        x.grad = gradient


def _take_contents(x: Any, converted: Any) -> None:
    if torch._has_compatible_shallow_copy_type(x, converted):  # type: ignore[attr-defined]
        Tensor.data.__set__(x, converted)  # type: ignore[attr-defined]
    else:  # to or from the meta device
        hooks = {name: getattr(x, name) for name in _HOOKS}
        torch._C._swap_tensor_impl(x, converted)
        for name, table in hooks.items():
            if table is not None:
                setattr(x, name, table)  # The assignment tells autograd of the hooks again.
    if _is_dtensor(x):
        for slot in _DTENSOR_SLOTS:
            setattr(x, slot, getattr(converted, slot))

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
    """The dicts themselves move, so a hook's handle still removes it."""
    for name in _HOOKS:
        if (hooks := getattr(source, name)) is not None:
            setattr(source, name, None)
            setattr(target, name, hooks)


def has_accumulator(x: Tensor) -> bool:
    """Whether anything keeps alive the node that accumulates the gradient of `x`, which refers to `x`."""
    return x.requires_grad and x._use_count() > 1 and not x.is_inference()  # type: ignore[attr-defined]


def has_load_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return any(getattr(each, "hook", None) is hook for each in module._load_state_dict_pre_hooks.values())


def keep_parameters_when_converted(module: nn.Module) -> None:
    """Makes `.to()`, `.double()` and `to_empty()` convert the parameters of the module in place.

    PyTorch makes new ones on the way to or from the meta device, which unties them. It swaps a DTensor's
    contents, which drops its hooks and attributes, and fails while a graph or a weak reference leads to it.
    """
    for each in module.modules():
        if each._parameters and "_apply" not in vars(each):
            vars(each)["_apply"] = _ApplyInPlace(each)


class _ApplyInPlace:
    """One module's `_apply`. PyTorch converts aliases of the parameters, whose contents these then take."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, held = self._module, self._module._parameters
        kept = {name: x for name, x in held.items() if x is not None and _is_kept(x)}
        held.update({name: _alias(x) for name, x in kept.items()})
        try:
            return type(module)._apply(module, *args, **kwargs)
        finally:
            for name, x in kept.items():
                _take_with_gradient(x, held[name])
                setattr(module, name, x)  # a recurrent layer follows assignments in a list of its own

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ApplyInPlace":
        return _ApplyInPlace(copy.deepcopy(self._module, memo))

    def __reduce__(self) -> Any:
        """A pickled submodule must load without funcpar."""
        return functools.partial, (type(self._module)._apply, self._module)


def _is_wrapper(x: Tensor) -> bool:
    return hasattr(type(x), _DTENSOR_SLOTS[0])


def _is_kept(x: Tensor) -> bool:
    """Other subclasses may have conversions of their own."""
    return type(x) is nn.Parameter or _is_wrapper(x)


def _alias(x: Tensor) -> nn.Parameter:
    alias = nn.Parameter(x.detach(), x.requires_grad)
    alias.grad = None if x.grad is None else x.grad.detach()
    return alias


def _take_with_gradient(x: Tensor, converted: Any) -> None:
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
        for name, each in hooks.items():
            if each is not None:
                setattr(x, name, each)  # which tells autograd of them again
    for slot in _DTENSOR_SLOTS if _is_wrapper(x) else ():
        setattr(x, slot, getattr(converted, slot))

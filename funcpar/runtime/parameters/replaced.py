"""Hands a parameter's hooks and attributes to the DTensor that replaces it, and bars the old one from use."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from funcpar._torch.parameters import has_accumulator, move_hooks, without_overrides
from funcpar.errors import ArgumentError
from funcpar.runtime.parameters.references import ReplacedObject

_METADATA_GETTERS = {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_leaf")
}
"""What may still be read of a parameter that has been replaced."""


def hand_over(old: Tensor, new: Tensor, name: str) -> list[ReplacedObject]:
    """Moves a parameter's hooks and attributes to its replacement, and makes any use of the old one raise.

    Returns the old gradient and autograd node, each with the new one, since the user may hold those too.
    """
    replacements = []
    if old.grad is not None and new.grad is not None:
        replacements.append(ReplacedObject(weakref.ref(old.grad), new.grad))
    old.grad = None
    if has_accumulator(old):  # `register_multi_grad_hook` holds these nodes, and some libraries hook them
        node, new_node = get_gradient_edge(old).node, get_gradient_edge(new).node
        _forward_hooks(node.register_prehook, new_node.register_prehook)
        _forward_hooks(node.register_hook, new_node.register_hook)
        replacements.append(ReplacedObject(lambda: node, new_node))
    vars(new).update(vars(old) | vars(new))  # libraries mark parameters with attributes
    move_hooks(old, new)
    if old.requires_grad:
        old.register_hook(functools.partial(_refuse_gradient, name))
    with contextlib.suppress(TypeError):  # a DTensor cannot change its class
        old.__class__ = ReplacedParameter
        vars(old)["_replaced_name"] = name
    return replacements


def _forward_hooks(register_on_old: Callable[..., Any], register_on_new: Callable[..., Any]) -> None:
    """Makes a new autograd node run the hooks of an old one, for as long as the user does not remove them."""
    # The only way to a node's hooks is through the handle of one, so this adds one for a moment.
    with register_on_old(lambda *_: None) as handle:
        hooks = handle.hooks_dict_ref()

    def run_unless_removed(key: int, *gradients: Any) -> Any:
        return hooks[key](*gradients) if key in hooks else None

    for key in hooks:
        register_on_new(functools.partial(run_unless_removed, key))


def _refuse_gradient(name: str, gradient: Tensor) -> NoReturn:
    raise ArgumentError(
        f"This backward pass goes through a value that was computed from the parameter '{name}' before "
        "shard_module replaced it with a DTensor. Compute that value again, after shard_module."
    )


class ReplacedParameter(nn.Parameter):
    """The class that a replaced parameter gets, so that a reference that could not be repointed raises."""

    _replaced_name: str

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the parameter '{self._replaced_name}', from before shard_module>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA_GETTERS:
            with without_overrides():
                return func(*args)
        name = next((f" '{arg._replaced_name}'" for arg in args if isinstance(arg, cls)), "")
        raise ArgumentError(
            f"This is the parameter{name} from before shard_module, which replaced it with a DTensor. Take "
            "it from the module again, after shard_module."
        )

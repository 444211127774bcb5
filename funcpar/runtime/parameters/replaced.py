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
from funcpar.runtime.parameters.references import Pair

_DESCRIBING = {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_leaf")
}


def succeed(old: Tensor, new: Tensor, name: str) -> list[Pair]:
    """Returns what belonged to `old`, each with what belongs to `new` in its place."""
    pairs: list[Pair] = []
    if old.grad is not None and new.grad is not None:
        pairs.append((weakref.ref(old.grad), new.grad))
    old.grad = None
    if has_accumulator(old):  # `register_multi_grad_hook` holds these nodes, and some libraries hook them
        node, new_node = get_gradient_edge(old).node, get_gradient_edge(new).node
        _forward_hooks(node.register_prehook, new_node.register_prehook)
        _forward_hooks(node.register_hook, new_node.register_hook)
        pairs.append((lambda: node, new_node))
    vars(new).update(vars(old) | vars(new))  # libraries mark parameters with attributes
    move_hooks(old, new)
    if old.requires_grad:
        old.register_hook(functools.partial(_refuse_gradient, name))
    with contextlib.suppress(TypeError):  # a DTensor cannot change its class
        old.__class__ = ReplacedParameter
        vars(old)["_replaced_name"] = name
    return pairs


def _forward_hooks(register_on_old: Callable[..., Any], register_on_new: Callable[..., Any]) -> None:
    """A node shows its hooks only through the handle of another."""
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
    """An old parameter, to which a reference remains that could not be pointed at the new one."""

    _replaced_name: str

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the parameter '{self._replaced_name}', from before shard_module>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            with without_overrides():
                return func(*args)
        name = next((f" '{x._replaced_name}'" for x in args if isinstance(x, cls)), "")
        raise ArgumentError(
            f"This is the parameter{name} from before shard_module, which replaced it with a DTensor. Take "
            "it from the module again, after shard_module."
        )

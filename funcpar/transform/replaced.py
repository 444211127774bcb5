"""Hands a parameter's hooks and attributes to the DTensor that replaces it, and bars the old one from use."""

import contextlib
import functools
from typing import Any, NoReturn

from torch import Tensor, nn

from funcpar._torch.parameters import move_hooks, without_overrides
from funcpar.errors import ArgumentError

_DESCRIBING = {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_leaf")
}


def succeed(old: Tensor, new: Tensor, name: str) -> None:
    vars(new).update(vars(old) | vars(new))  # libraries mark parameters with attributes
    move_hooks(old, new)
    if old.requires_grad:
        old.register_hook(functools.partial(_refuse_gradient, name))
    with contextlib.suppress(TypeError):  # a DTensor cannot change its class
        old.__class__ = ReplacedParameter
        vars(old)["_replaced_name"] = name


def _refuse_gradient(name: str, gradient: Tensor) -> NoReturn:
    raise ArgumentError(
        f"This backward pass goes through a value that was computed from the parameter '{name}' before "
        "shard_module replaced it with a DTensor. Compute that value again, after shard_module."
    )


class ReplacedParameter(nn.Parameter):
    """An old parameter, to which a reference remains that could not be pointed at the new one."""

    _replaced_name: str

    def __repr__(self, *, tensor_contents: Any = None) -> str:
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

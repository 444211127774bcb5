"""Turns a function that uses a module into a function of that module's parameters and buffers."""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from funcpar._torch.modules import holding, parameters_and_buffers
from funcpar.api.sharded import Sharded
from funcpar.api.stages import plan_together
from funcpar.core.mesh import Mesh


def following_class(module: nn.Module, name: str, bound: Callable[..., Any]) -> Callable[..., Any]:
    """If `bound` is the method of this name of the module's class, a function that looks that method up in
    each call. A later patch of the class then takes effect, as it does on a plain module."""
    method = inspect.getattr_static(type(module), name)
    if not (inspect.isfunction(method) and bound == types.MethodType(method, module)):
        return bound

    @functools.wraps(bound, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        return getattr(type(module), name)(module, *args, **kwargs)

    return run


def function_of_state(module: nn.Module, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with the module's parameters and buffers as two more arguments. `functional_call` would run the
    module's hooks again. The result is a method, so that capture names submodules from this module."""

    def run(
        module: nn.Module, params: dict[str, Tensor], buffers: dict[str, Tensor], /, *args: Any, **kwargs: Any
    ) -> Any:
        own_params, own_buffers = parameters_and_buffers(module)
        own = own_params | own_buffers
        replacements = {id(own[name]): x for name, x in (params | buffers).items()}
        with holding(module, replacements):
            return fn(*args, **kwargs)

    run.__name__ = type(module).__name__
    return types.MethodType(run, module)


class ModuleFunction:
    """A sharded `function_of_state`. Each call passes it the parameters and buffers that the module has."""

    def __init__(self, module: nn.Module, sharded: Sharded) -> None:
        self._module = module
        self._sharded = sharded

    def __call__(self, *args: Any) -> Any:
        return self._sharded(*parameters_and_buffers(self._module), *args)

    def planned_specs(self, *args: Any) -> tuple[Any, ...]:
        """The specs that the plan gives these arguments. Meta tensors serve. Every rank must call this."""
        cache = self._sharded._cache
        planned = plan_together(
            cache, cache.function.arguments((*parameters_and_buffers(self._module), *args), {})
        )
        _params, _buffers, *specs = planned.plan.in_specs
        return tuple(specs)


@dataclass(frozen=True, eq=False)
class ModuleSharding:
    """What `shard_module` has done to a module, as far as its other methods need to know."""

    mesh: Mesh
    sharded_forward: Callable[..., Any]
    plain_forward: Callable[..., Any]
    """The `forward` that the module had before."""
    shard_function: Callable[..., ModuleFunction]
    """`shard_function(fn, out_specs, donate_argnums=())` shards another function that uses the module."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleSharding":
        of_module = self.sharded_forward, self.plain_forward, self.shard_function
        return ModuleSharding(self.mesh, *copy.deepcopy(of_module, memo))

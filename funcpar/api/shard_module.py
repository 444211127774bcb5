"""`shard_module`: a module whose forward is a sharded function of its parameters, for an ordinary loop."""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from funcpar._torch.dynamo import never_compiled
from funcpar._torch.modules import after_pre_hooks, has_pre_hooks, holding
from funcpar._torch.parameters import keep_parameters_when_converted
from funcpar.api.arguments import Arguments, positional_names
from funcpar.api.generation_caches import withholding_caches
from funcpar.api.options import Options, checked_options
from funcpar.api.sharded import Sharded
from funcpar.capture import Backward
from funcpar.capture.state import watching
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.core.meta import Meta
from funcpar.core.spec import P
from funcpar.errors import ArgumentError, ArgumentTypeError, Error
from funcpar.report.plan import Plan
from funcpar.runtime import together

M = TypeVar("M", bound=nn.Module)

_OPTIONS = ("param_specs", "in_specs", "out_specs", "memory_limit", "compile", "plan", "reduce_dtype")
_SMALL = 1 << 20
"""A result of up to this many bytes is gathered even if nobody may read it."""


@never_compiled
def shard_module(
    module: M,
    mesh: Mesh | DeviceMesh,
    example_args: Sequence[Any] | Tensor,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> M:
    """Plans the module's forward and backward for the example, and lays rank 0's parameters out by that plan.

    The module is changed in place and returned. On real ranks DTensors replace its parameters, wherever they
    are held, and take over their hooks. Calls of other shapes or in other modes get plans of their own, with
    the same layouts. `module.forward.plan()` is the plan.

    Args:
        example_args: The positional arguments of one call. Meta tensors serve.
        example_kwargs: Its keyword arguments.
        options: `param_specs`, one `P` or a dict with one for some of the parameters' names, and `shard`'s
            `in_specs`, `out_specs`, `memory_limit`, `compile`, `plan` and `reduce_dtype`. A given limit and
            the plan's memory leave out the optimizer's state. The default limit leaves room for Adam's.
    """
    args = (example_args,) if isinstance(example_args, Tensor) else example_args
    with together(mesh := as_mesh(mesh)):
        _check(module, args, example_kwargs, options)
        specs = _parameter_specs(module, options.pop("param_specs", None))
        forward = ShardedForward(module, module.forward, mesh, checked_options(mesh, **options), specs)
        forward._settle(tuple(args), dict(example_kwargs or {}))
        if not mesh.is_simulated:
            from funcpar.runtime.parameters.distribute import distribute  # imports DTensor

            distribute(module, mesh, forward._specs)
        elif mesh.device.type == "cuda" and torch.cuda.is_available() and not _has_meta_tensors(module):
            module.to(mesh.device)  # as on real ranks, or each gradient would be copied back, with a wait
        keep_parameters_when_converted(module)
        module.forward = forward
    return module


class ShardedForward:
    """Stands in for a module's `forward`, with the same signature."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        mesh: Mesh,
        options: Options,
        specs: dict[str, P],
        example: Plan | None = None,
    ) -> None:
        self._module, self._forward, self._mesh, self._options = module, forward, mesh, options
        self._specs, self._example = specs, example
        self._shapes: dict[str, torch.Size] = {}
        self.__signature__, self.__name__ = inspect.signature(forward), "forward"
        self._names = positional_names(forward)
        state = [name + "_" * (name in self.__signature__.parameters) for name in ("params", "buffers")]
        options = options._replace(in_specs=self._in_specs, whole=_wanted_whole, is_module=True)
        pure = _pure(module, withholding_caches(_following_class(module, forward)))
        self._sharded = Sharded(pure, mesh, options, state + self._names, Backward.ALWAYS)

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._sharded(*self._state(), *args, **kwargs)

    @never_compiled
    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for this call, in the module's present mode. Without arguments, the example's."""
        if self._example and not (args or kwargs):
            return self._example
        return self._sharded.plan(*self._state(), *args, **kwargs)

    @never_compiled
    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Plans and compiles ahead of the first step, by a call whose results and changes are dropped."""
        self._sharded.warmup(*self._state(), *args, **kwargs)

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` asks for this, before it makes the call that tells the user why it cannot work."""
        return self._forward.__code__

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedForward":
        module, forward = copy.deepcopy((self._module, self._forward), memo)
        options = self._options._replace(plan=None)
        twin = ShardedForward(module, forward, self._mesh, options, self._specs, self._example)
        twin._shapes = self._shapes
        return twin

    def __reduce__(self) -> Any:
        raise ArgumentTypeError("A sharded module cannot be pickled. Write it with funcpar.save.")

    def _settle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plans the example. All later plans keep its parameters' layouts, and are searched for."""
        if has_pre_hooks(self._module):
            args, kwargs = self._fitted(args, kwargs)
        self._example = self._sharded._shared_plan((*self._state(), *args), kwargs)
        self._specs = self._example.in_specs[0]
        self._shapes = {name: x.shape for name, x in self._module.named_parameters()}
        self._sharded._cache.options = self._sharded._cache.options._replace(plan=None)

    def _fitted(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The module's own hooks run before `forward`, and may be what makes its arguments fit. They are not
        called without need, since they may change tensors."""
        try:
            self._sharded._trace((*self._state(), *args), kwargs)
        except Error:
            raise
        except Exception:
            with torch.no_grad(), watching(self._module, (), ()) as watch, watch.running():
                return after_pre_hooks(self._module, args, kwargs)
        return args, kwargs

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return dict(self._module.named_parameters()), dict(self._module.named_buffers())

    def _in_specs(self, arguments: Arguments) -> tuple[Any, ...]:
        (params, _, *rest), given = arguments.args, self._options.in_specs
        given = [given] * len(rest) if given is None or isinstance(given, P) else list(given)
        free = P(free=self._mesh.axis_names)
        specs = {name: self._specs.get(name, free) for name in params}
        if self._example:  # a spec is for the shape that it was chosen for
            specs.update({name: free for name, x in params.items() if self._shapes.get(name) != x.shape})
        return specs, P(), *given, *[None] * (len(rest) - len(given))


def _following_class(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """If `forward` is the method of the module's class, whichever that has at the time of the call."""
    method = inspect.getattr_static(type(module), "forward")
    if not (inspect.isfunction(method) and forward == types.MethodType(method, module)):
        return forward

    @functools.wraps(forward, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    return run


def _pure(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` as a function of the module's state too. `functional_call` would run the module's hooks
    again. It is a method so that capture names submodules from this module."""

    def run(
        module: nn.Module, params: dict[str, Tensor], buffers: dict[str, Tensor], /, *args: Any, **kwargs: Any
    ) -> Any:
        held = dict(module.named_parameters()) | dict(module.named_buffers())
        with holding(module, {id(held[name]): x for name, x in (params | buffers).items()}):
            return forward(*args, **kwargs)

    run.__name__ = type(module).__name__
    return types.MethodType(run, module)


def _has_meta_tensors(module: nn.Module) -> bool:
    return any(x.is_meta for x in (*module.parameters(), *module.buffers()))


def _wanted_whole(result: Meta, results: Sequence[Meta]) -> bool:
    """An ordinary loop mixes results with plain tensors. But a large one beside a loss, such as a language
    model's logits, is seldom read, and may not even fit on one device."""
    has_loss = any(meta.ndim == 0 and meta.dtype.is_floating_point for meta in results)
    return not has_loss or result.nbytes <= _SMALL


def _check(module: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> None:
    if not isinstance(module, nn.Module):
        raise ArgumentTypeError(
            f"shard_module takes a torch.nn.Module first, but got a {type(module).__name__}. For a function, "
            "use funcpar.shard."
        )
    if isinstance(module.forward, ShardedForward):
        raise ArgumentError(f"This {type(module).__name__} is already sharded. Call shard_module on it once.")
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise ArgumentTypeError(
            "example_args must be a tuple and example_kwargs a dict, as in shard_module(model, mesh, (x,)) "
            "or shard_module(model, mesh, (), batch)."
        )
    if unknown := next((name for name in options if name not in _OPTIONS), None):
        raise ArgumentTypeError(f"shard_module has no option {unknown}. It takes {', '.join(_OPTIONS)}.")
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ArgumentError("The module has lazy parameters, which have no shape yet. Call it once first.")


def _parameter_specs(module: nn.Module, given: Any) -> dict[str, P]:
    """A tied parameter goes by its first name, but may be given under any."""
    every = dict(module.named_parameters(remove_duplicate=False))
    first = {id(x): name for name, x in module.named_parameters()}
    if given is None or isinstance(given, P):
        given = {name: given for name, x in every.items() if given is not None and len(given) <= x.ndim}
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"param_specs is {given!r}, but must be a P, or a dict from names to them.")
    if unknown := next((name for name in given if name not in every), None):
        raise ArgumentError(
            f"param_specs names {unknown!r}, which is not among the module's named_parameters()."
        )
    return {first[id(every[name])]: spec for name, spec in given.items() if spec is not None}

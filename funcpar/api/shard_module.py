"""`shard_module`: a module whose forward is a sharded function of its parameters, for an ordinary loop."""

import contextlib
import copy
import inspect
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from funcpar._torch.dynamo import never_compiled
from funcpar._torch.modules import after_pre_hooks, has_pre_hooks, parameters_and_buffers
from funcpar._torch.parameters import keep_parameters_when_converted
from funcpar.api.arguments import Arguments, positional_names
from funcpar.api.function import UserFunction
from funcpar.api.generation import shard_generate_methods
from funcpar.api.generation_caches import withholding_caches
from funcpar.api.module_function import (
    ModuleFunction,
    ModuleSharding,
    following_class,
    function_of_state,
)
from funcpar.api.options import Options, checked_options
from funcpar.api.running.no_sync import Accumulator
from funcpar.api.sharded import Sharded
from funcpar.api.stages import plan_together
from funcpar.capture import Backward
from funcpar.capture.state import watching
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.core.meta import Meta
from funcpar.core.spec import P
from funcpar.errors import ArgumentError, ArgumentTypeError, Error
from funcpar.planner.plan import Plan
from funcpar.runtime import together

M = TypeVar("M", bound=nn.Module)

OPTIONS = ("param_specs", "in_specs", "out_specs", "memory_limit", "compile", "plan", "reduce_dtype")
_SMALL_RESULT_BYTES = 1 << 20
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
    are held, and take over their hooks. Calls of other sizes share one more plan, and other modes get their
    own, all with the same layouts. `module.forward.plan()` is the example's plan. Every rank must call
    `generate` and `save_pretrained`, if the module is transformers' or PEFT's. Within `module.no_sync()`,
    `backward()` puts off summing the gradients over the ranks, where memory allows.

    Args:
        example_args: The positional arguments of one call. Meta tensors serve.
        example_kwargs: Its keyword arguments.
        options: `param_specs`, one `P` or a dict with one for some of the parameters' names, and `shard`'s
            `in_specs`, `out_specs`, `memory_limit`, `compile`, `plan` and `reduce_dtype`. A given limit and
            the plan's memory leave out the optimizer's state. The default limit leaves room for Adam's.
    """
    shard_for_optimizer(module, mesh, example_args, example_kwargs, options, optimizer_copies=None)
    add_no_sync(module)
    return module


def add_no_sync(sharded_module: Any) -> None:
    """Gives the module the method that loops written for DDP call, unless it has one of its own."""
    if not hasattr(sharded_module, "no_sync"):
        sharded_module.no_sync = sharded_module.forward.no_sync


@never_compiled
def shard_for_optimizer(
    module: M,
    mesh: Mesh | DeviceMesh,
    example_args: Sequence[Any] | Tensor,
    example_kwargs: Mapping[str, Any] | None,
    options: dict[str, Any],
    optimizer_copies: int | None,
    ragged: Collection[str] = (),
) -> M:
    """`shard_module` for a loop that may know its optimizer. `Options` explains the last two arguments."""
    args = (example_args,) if isinstance(example_args, Tensor) else example_args
    mesh = as_mesh(mesh)
    with together(mesh):
        _check(module, args, example_kwargs, options)
        specs = _parameter_specs(module, options.pop("param_specs", None))
        checked = checked_options(mesh, **options)._replace(optimizer_copies=optimizer_copies)
        if checked.plan is None:  # A given plan is for one size.
            checked = checked._replace(ragged=frozenset(ragged))
        forward = ShardedForward(module, module.forward, mesh, checked, specs)
        forward._plan_example(tuple(args), dict(example_kwargs or {}))
        if not mesh.is_simulated:
            from funcpar.runtime.parameters.distribute import distribute  # imports DTensor

            distribute(module, mesh, forward._specs)
        elif mesh.device.type == "cuda" and torch.cuda.is_available() and not _has_meta_tensors(module):
            module.to(mesh.device)  # as on real ranks, or each gradient would be copied back, with a wait
        keep_parameters_when_converted(module)
        module.forward = forward
        sharding = ModuleSharding(mesh, forward, forward._forward, forward._shard_function)
        shard_generate_methods(module, sharding)
    return module


class ShardedForward:
    """Stands in for a module's `forward`, with the same signature. It calls a sharded function of the
    module's parameters, its buffers and the call's own arguments."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        mesh: Mesh,
        options: Options,
        specs: dict[str, P],
        example: Plan | None = None,
    ) -> None:
        self._module = module
        self._forward = forward
        self._mesh = mesh
        self._options = options
        self._specs = specs
        """The parameters' specs by name: the user's, and once the example is planned, that plan's."""
        self._example = example
        """The plan for the example that `shard_module` was given."""
        self._shapes: dict[str, torch.Size] = {}
        """The shapes that the parameters had for the example."""
        self.__signature__ = inspect.signature(forward)
        self.__name__ = "forward"

        taken_names = self.__signature__.parameters
        state_names = [f"{name}_" if name in taken_names else name for name in ("params", "buffers")]
        function = UserFunction(
            function_of_state(module, withholding_caches(following_class(module, "forward", forward))),
            mesh,
            options._replace(in_specs=self._in_specs, wants_whole=_wants_whole, is_module=True),
            parameter_names=state_names + positional_names(forward),
            backward=Backward.ALWAYS,
        )
        self._sharded = Sharded(function)
        self._accumulator = self._sharded._cache.accumulator = Accumulator()

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._sharded(*parameters_and_buffers(self._module), *args, **kwargs)

    @never_compiled
    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for this call, in the module's present mode. Without arguments, the example's."""
        if self._example and not (args or kwargs):
            return self._example
        return self._sharded.plan(*parameters_and_buffers(self._module), *args, **kwargs)

    @never_compiled
    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Plans and compiles ahead of the first step, by a call whose results and changes are dropped."""
        self._sharded.warmup(*parameters_and_buffers(self._module), *args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """A block in which `backward()` puts off summing gradients over ranks, where memory allows."""
        return self._accumulator.no_sync()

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

    def _plan_example(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plans the example. All later plans keep its parameters' layouts, and are searched for."""
        if has_pre_hooks(self._module):
            args, kwargs = self._as_forward_gets(args, kwargs)
        cache = self._sharded._cache
        arguments = cache.function.arguments((*parameters_and_buffers(self._module), *args), kwargs)
        self._example = plan_together(cache, arguments).plan
        self._specs = self._example.in_specs[0]
        self._shapes = {name: x.shape for name, x in self._module.named_parameters()}
        cache.traces.given_plan = None

    def _as_forward_gets(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example's arguments after the module's pre-hooks, if `forward` cannot take them as they are.
        The hooks are not called without need, since they may change tensors."""
        cache = self._sharded._cache
        try:
            arguments = cache.function.arguments((*parameters_and_buffers(self._module), *args), kwargs)
            cache.trace(arguments, will_run=False, on_all_ranks=False)
        except Error:
            raise
        except Exception:
            with torch.no_grad(), watching(self._module, (), ()) as watch, watch.running():
                return after_pre_hooks(self._module, args, kwargs)
        return args, kwargs

    def _shard_function(
        self, fn: Callable[..., Any], out_specs: Any, donate_argnums: Sequence[int] = ()
    ) -> ModuleFunction:
        """Shards another function that uses the module, with its parameters' layouts and memory limit."""

        def in_specs(arguments: Arguments) -> tuple[Any, ...]:
            params, _buffers, *own_args = arguments.args
            return self._param_specs(params), P(), *[None] * len(own_args)

        state_names = ["params", "buffers"]
        options = self._options._replace(
            in_specs=in_specs,
            out_specs=out_specs,
            donate_argnums=tuple(len(state_names) + number for number in donate_argnums),
            plan=None,
            microbatches=1,
            is_module=True,
        )
        names = state_names + positional_names(fn)
        sharded = Sharded(UserFunction(function_of_state(self._module, fn), self._mesh, options, names))
        # Its plans too must leave room for the optimizer's state.
        sharded._cache.trained_names = self._sharded._cache.trained_names
        return ModuleFunction(self._module, sharded)

    def _in_specs(self, arguments: Arguments) -> tuple[Any, ...]:
        """The `in_specs` of one call of the sharded function. Buffers are replicated."""
        params, _buffers, *forward_args = arguments.args
        given = self._options.in_specs
        if given is None or isinstance(given, P):
            given = [given] * len(forward_args)
        not_given = [None] * (len(forward_args) - len(given))
        return self._param_specs(params), P(), *given, *not_given

    def _param_specs(self, params: dict[str, Tensor]) -> dict[str, P]:
        specs = {}
        for name, parameter in params.items():
            # A spec holds for the shape that it was chosen for.
            was_replaced = self._example is not None and self._shapes.get(name) != parameter.shape
            if name in self._specs and not was_replaced:
                specs[name] = self._specs[name]
            else:
                specs[name] = P(free=self._mesh.axis_names)
        return specs


def has_effects(forward: ShardedForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call would change anything but the module's buffers, or could not be repeated, as with a draw
    from `random`. No rank is asked."""
    cache = forward._sharded._cache
    params, buffers = parameters_and_buffers(forward._module)
    arguments = cache.function.arguments((params, buffers, *args), kwargs)
    traced, _ = cache.trace(arguments, will_run=True, on_all_ranks=False)
    state, signature = traced.captured.state, traced.signature
    buffer_inputs = signature.arguments[len(params) : len(params) + len(buffers)]
    changes_other_tensor = any(update.input not in buffer_inputs for update in signature.updates)
    return changes_other_tensor or bool(state.writes.forward or state.writes.backward or state.unrepeatable)


def _has_meta_tensors(module: nn.Module) -> bool:
    return any(x.is_meta for x in (*module.parameters(), *module.buffers()))


def _wants_whole(result: Meta, results: Sequence[Meta]) -> bool:
    """Whether a module's result is gathered. Most are, since an ordinary loop mixes them with plain tensors.
    But a large one beside a loss, such as a language model's logits, is seldom read and may not even fit."""
    has_loss = any(meta.ndim == 0 and meta.dtype.is_floating_point for meta in results)
    return not has_loss or result.nbytes <= _SMALL_RESULT_BYTES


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
    if unknown := next((name for name in options if name not in OPTIONS), None):
        raise ArgumentTypeError(f"shard_module has no option {unknown}. It takes {', '.join(OPTIONS)}.")
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ArgumentError("The module has lazy parameters, which have no shape yet. Call it once first.")


def _parameter_specs(module: nn.Module, given: Any) -> dict[str, P]:
    """The user's `param_specs` as a dict by name. A tied parameter always gets its first name."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    first_names = {id(x): name for name, x in module.named_parameters()}
    if given is None:
        return {}
    if isinstance(given, P):
        given = {name: given for name, x in parameters.items() if len(given) <= x.ndim}
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"param_specs is {given!r}, but must be a P, or a dict from names to them.")
    if unknown := next((name for name in given if name not in parameters), None):
        raise ArgumentError(
            f"param_specs names {unknown!r}, which is not among the module's named_parameters()."
        )
    return {first_names[id(parameters[name])]: spec for name, spec in given.items() if spec is not None}

"""`shard`, and the callable that it returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from funcpar._torch.autograd import under_torch_func
from funcpar._torch.dynamo import never_compiled
from funcpar.api.arguments import positional_names
from funcpar.api.autograd.function import ForwardPass, ShardedCall, check_reverse_mode
from funcpar.api.autograd.refusal import is_refusal
from funcpar.api.cache.cache import StageCache
from funcpar.api.function import UserFunction
from funcpar.api.nested import call_inline
from funcpar.api.options import checked_options
from funcpar.api.stages import plan_alone, run_stages
from funcpar.api.transformed import TransformedCalls
from funcpar.capture import is_capturing
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.errors import ArgumentTypeError
from funcpar.planner.plan import Plan
from funcpar.runtime import together


def shard(
    fn: Callable[..., Any],
    mesh: Mesh | DeviceMesh,
    *,
    in_specs: Any = None,
    out_specs: Any = None,
    memory_limit: int | float | str | None = None,
    donate_argnums: int | Sequence[int] = (),
    compile: bool = False,
    plan: Plan | None = None,
    reduce_dtype: torch.dtype | None = None,
    microbatches: int | None = None,
) -> "Sharded":
    """`fn`, written for one device, as a function that runs on the mesh and returns the same up to rounding.

    `backward()`, `torch.func.grad`, `vjp` and `vmap` go through it, and it may be called inside another.

    Args:
        fn: A function of pytrees of tensors. It may call `torch.func` transforms, and close over modules.
        in_specs: One entry for each positional argument: a `P`, a pytree prefix of them, or None to leave the
            layout to the planner.
        out_specs: A pytree prefix of the result. By default a result that looks like an argument takes its
            layout.
        memory_limit: The most that tensors may take on one device, in bytes or as `"80GiB"`. By default, the
            hardware's memory, less room on a GPU for the CUDA context, NCCL and fragmentation.
        donate_argnums: The positional arguments whose memory may be reused for results, such as parameters
            and optimizer state. Using one of their tensors afterwards is an error.
        compile: Whether Inductor compiles each rank's program, in its first call.
        plan: A plan to follow in place of searching. A call that it was not made for is an error.
        reduce_dtype: The dtype in which ranks sum parameters' gradients. By default the parameter's own,
            except that float16 is summed in float32. The gradients keep their dtypes.
        microbatches: How many slices of the batch run one after another. The numbers do not depend on it. By
            default the planner chooses, and uses no loop if the call fits in memory without one.
    """
    if not callable(fn):
        raise ArgumentTypeError(f"shard takes a function first, then the mesh, but got {fn!r}.")
    mesh = as_mesh(mesh)
    options = checked_options(
        mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        memory_limit=memory_limit,
        donate_argnums=donate_argnums,
        compile=compile,
        plan=plan,
        reduce_dtype=reduce_dtype,
        microbatches=microbatches,
    )
    return Sharded(UserFunction(fn, mesh, options, positional_names(fn)))


class Sharded:
    """A sharded function. Every rank must make the same calls; `plan` alone may be called by one."""

    def __init__(self, function: UserFunction) -> None:
        functools.update_wrapper(self, function.fn, updated=())
        self._function = function
        self._cache = StageCache(function)
        self._transformed = TransformedCalls(self._cache)

    @never_compiled
    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments. Meta and fake tensors serve; nothing runs, and no rank is asked."""
        return plan_alone(self._cache, self._function.arguments(args, kwargs)).plan

    @never_compiled
    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Plans and compiles ahead of the first step, by a call whose results and changes are dropped."""
        with together(self._function.mesh):
            arguments = self._function.arguments(args, kwargs)
            _warm_up_backward(run_stages(self._cache, arguments, is_warmup=True))
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return call_inline(self._function, *args, **kwargs)
        with together(self._function.mesh):
            check_reverse_mode()
            _check_not_exporting()
            if under_torch_func():
                return self._transformed.call(args, kwargs)
            forward = run_stages(self._cache, self._function.arguments(args, kwargs))
            if forward.backward is None:
                return forward.finish(forward.outputs)
            *outputs, _ = ShardedCall.apply(forward, *forward.inputs)
            return forward.finish(outputs)


def _warm_up_backward(forward: ForwardPass) -> None:
    """Runs the backward pass that a loop will most likely ask for: from the losses, if there are any."""
    if forward.backward is None or is_refusal(forward.backward):
        return
    has_loss = any(flag and x.ndim == 0 for x, flag in zip(forward.outputs, forward.differentiable))
    cotangents = [None if has_loss and x.ndim else torch.zeros_like(x) for x in forward.outputs]
    forward.backward(list(forward.saved), cotangents, [x is not None for x in forward.inputs])


def _check_not_exporting() -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise ArgumentTypeError(
            "torch.export and torch.jit.trace cannot go through a sharded call. Load funcpar.gather of the "
            "state dict into a plain model."
        )

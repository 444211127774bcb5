"""`shard`, and the callable that it returns."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from funcpar._torch.autograd import under_torch_func
from funcpar._torch.dynamo import never_compiled
from funcpar.api.arguments import Arguments, positional_names
from funcpar.api.autograd.function import Dims, Finished, ShardedCall, check_reverse_mode
from funcpar.api.autograd.refusal import is_refusal
from funcpar.api.autograd.transformed import call_transformed, vmapped
from funcpar.api.cache.cache import PlanCache
from funcpar.api.cache.churn import warn_at_callers_line
from funcpar.api.nested import call_inline
from funcpar.api.options import Options, checked_options
from funcpar.api.out_of_memory import explained, is_out_of_memory
from funcpar.capture import Backward, is_capturing
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.errors import ArgumentTypeError
from funcpar.ir.schedule import SavedSchedule
from funcpar.report.plan import Plan
from funcpar.runtime import CallHeader, ranks_of, together
from funcpar.runtime.interrupts import interruptible
from funcpar.runtime.origins import mark_results
from funcpar.runtime.replicas import Replicas

_BATCHED = 16
"""How many ways of being called under `vmap` a function keeps plans for."""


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
    )
    return Sharded(fn, mesh, options, positional_names(fn))


class Sharded:
    """A sharded function. Every rank must make the same calls; `plan` alone may be called by one."""

    def __init__(
        self,
        fn: Callable[..., Any],
        mesh: Mesh,
        options: Options,
        parameters: list[str],
        backward: Backward = Backward.UNLESS_INSIDE,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._mesh, self._parameters, self._backward = mesh, parameters, backward
        self._cache = PlanCache(fn, mesh, options)
        self._batched = functools.lru_cache(_BATCHED)(self._vmapped)

    @never_compiled
    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments. Meta and fake tensors serve; nothing runs, and no rank is asked."""
        return self._cache.entry(Arguments(args, kwargs, self._parameters, self._backward)).plan

    @never_compiled
    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Plans and compiles ahead of the first step, by a call whose results and changes are dropped."""
        with together(self._mesh):
            call = self._forward(args, kwargs, rehearsal=True)
            if call.pull and not is_refusal(call.pull):
                # Backward most likely starts from the losses, if there are any.
                losses = any(flag and not x.ndim for x, flag in zip(call.outputs, call.differentiable))
                cotangents = [None if losses and x.ndim else torch.zeros_like(x) for x in call.outputs]
                call.pull(list(call.saved), cotangents, [x is not None for x in call.inputs])
        del call
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            arguments, options = Arguments(args, kwargs, self._parameters), self._cache.options
            specs = arguments.specs(options.in_specs)
            return call_inline(self._cache.fn, self._mesh, arguments, specs, options.out_specs)
        with together(self._mesh):
            check_reverse_mode()
            if torch.jit.is_tracing() or torch.compiler.is_exporting():
                raise ArgumentTypeError(
                    "torch.export and torch.jit.trace cannot go through a sharded call. Load funcpar.gather "
                    "of the state dict into a plain model."
                )
            if under_torch_func():
                return call_transformed(self, args, kwargs)
            call = self._forward(args, kwargs)
            return call.rebuild(ShardedCall.apply(call, *call.inputs)[:-1] if call.pull else call.outputs)

    def _forward(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        rehearsal: bool = False,
        enclosed: bool = False,
        backward: Backward | None = None,
    ) -> Finished:
        """Call it within `together`. The results are sure to be right only once that has ended."""
        ranks = ranks_of(self._mesh)
        with interruptible():
            arguments = Arguments(args, kwargs, self._parameters, backward or self._backward, enclosed)
            binding = self._cache.binding(arguments)
            header = binding.header(arguments, rehearsal)
            if binding.entry.captured.tracked or binding.traced.captured.state.writes.forward:
                header = header._replace(stores=True)  # in `rebuild`
            if self._cache.options.is_module and not rehearsal:
                header = header._replace(replicas=Replicas(list(args[0]), list(args[0].values())))

        def run(key: tuple[int, int], recipe: SavedSchedule | None) -> Finished:
            if recipe:
                binding.entry.adopt(recipe)
                if rehearsal:  # the first real call must still compare the ranks' data
                    binding.entry.agreed = 0
                _warn_of_idle_gpus(self._mesh.is_simulated and self._mesh.size > 1)
            return binding.run(ranks, arguments, key, rehearsal)

        try:
            call = ranks.call(header, lambda: binding.entry.plan._recipe, run)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise explained(error, binding.entry.plan, self._mesh.is_simulated) from None
            raise
        if not self._mesh.is_simulated:
            mark_results(call.outputs, ranks.call_number)
        self._cache.remember_layouts(binding.entry, call.outputs)
        call.together = functools.partial(together, self._mesh)
        return call

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Captures the call, and raises what that raises. Nothing is planned, and no rank is asked."""
        self._cache.entry(Arguments(args, kwargs, self._parameters, self._backward))

    def _shared_plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        """Rank 0's plan, on every rank. The arguments' values may differ, or be missing."""
        with together(self._mesh):
            ranks = ranks_of(self._mesh)
            with interruptible():
                arguments = Arguments(args, kwargs, self._parameters, self._backward)
                entry = self._cache.entry(arguments, on_all_ranks=True)
            fingerprint = hashlib.sha256(entry.fingerprint.encode()).hexdigest()
            header = CallHeader(fingerprint, 0, (0, 0), [], arguments.describe)
            _, recipe = ranks.agree(header, lambda: entry.plan._recipe)
            assert recipe
            entry.adopt(recipe)
        entry.agreed = 0
        return entry.plan

    def _vmapped(self, dims: Dims, size: int, randomness: str) -> "Sharded":
        """This function is called inside the new one, so its specs become constraints on each sample."""
        given = self._cache.options
        options = Options(
            memory_limit=given.memory_limit,
            compile=given.compile,
            reduce_dtype=given.reduce_dtype,
            whole=given.whole,
        )
        return Sharded(
            vmapped(self, dims, size, randomness), self._mesh, options, self._parameters, self._backward
        )


@functools.cache
def _warn_of_idle_gpus(simulating: bool) -> None:
    if simulating and (count := torch.cuda.device_count()) > 1:
        warn_at_callers_line(
            "This mesh is simulated in one process, which leaves GPUs idle. To use all "
            f"{count}, give it {count} ranks and launch with `torchrun --nproc-per-node {count}`."
        )

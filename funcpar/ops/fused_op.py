"""The record that describes a fused op: a `FusedOp`, with a `FusedPass` for each of its passes.

Each op's module ends with its record, and `table.py` lists the records. The sharding rules, `plan.kernels`
and `funcpar.warmup` all read that list. `gelu.py` is the simplest example. For `funcpar check`, an op also
needs cases in `cli/check/kernels.py` and `cli/check/speed.py`.

Two parts of an op stand elsewhere. Its Triton source is in `funcpar.triton_kernels`, so that Triton is only
imported when a kernel runs. The pattern that finds it in a model's code is in `funcpar.capture.fusions`,
because a pattern works on the tracer, which is built on these ops.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.ops.autograd import Function, define, differentiable
from funcpar.ops.backends import triton_runner
from funcpar.ops.replay_cache import with_replays


class FusedPass:
    """One custom op, `funcpar::<name>`, with a Triton kernel, a PyTorch formula and a sharding rule.

    Call it with all the schema's arguments, by position. Below, `args` are those arguments, and `results` is
    what `fake` returned: one tensor, or a tuple of them.

    Args:
        schema: The op's name and signature, as `torch.library.define` takes them.
        fake: `fake(*args)` checks the arguments and returns uninitialised results. It serves for tracing, and
            allocates the real results too.
        formula: `formula(*args)` computes the results in differentiable PyTorch ops. It stands in for each
            derivative that is not given. It is None for an op with no floating-point operand.
        kernel: `kernel(runner, results, *args)` fills the results by handing Triton launches to `runner`. Its
            launches are recorded and replayed, so it must not read a tensor's values or a global setting.
        blockwise: `blockwise(results, *args)` fills the results where no kernel runs, as on a CPU. It applies
            the formula to a block of rows at a time, so that temporaries stay small and in the cache.
        rule: The keyword arguments of the op's `funcpar.rules.notation.Rule`, which says how it may be split.
        kernel_accepts: `kernel_accepts(*args)` says whether the kernel can run this call. By default it can.
        derivatives: Any of `setup_context`, `backward`, `jvp` and `vmap`, as `autograd.Function` has them.
    """

    def __init__(
        self,
        schema: str,
        *,
        fake: Function,
        formula: Function | None,
        kernel: Function,
        blockwise: Function,
        rule: Mapping[str, Any],
        kernel_accepts: Function = lambda *args: True,
        **derivatives: Function,
    ) -> None:
        self.rule = rule
        self._schema = schema
        self._fake, self._kernel, self._blockwise = fake, kernel, blockwise
        self._kernel_accepts = kernel_accepts
        run = with_replays(self.run)
        self.op = define(schema, run, fake)
        self._call: Function = self.op
        if formula is not None:
            self._call = differentiable(self.op, formula, run=run, **derivatives)

    def __call__(self, *args: Any) -> Any:
        return self._call(*args)

    def run(self, *args: Any) -> Any:
        """Computes the results, below autograd, with the kernel if there is one for this call."""
        return self._fill(self._fake(*args), *args)

    def writing_into_operand(self) -> Op:
        """Defines the op `<name>_into`, which writes the one result into a further argument, `out`.

        It is for a pointwise pass whose kernel is not tuned, and `out` may be one of the operands.
        """
        name, _, parameters = self._schema.partition("(")
        schema = f"{name}_into({parameters.partition(') ->')[0]}, Tensor(a!) out) -> Tensor(a!)"

        def run_into(*args_and_out: Any) -> Tensor:
            *args, out = args_and_out
            return self._fill(out, *args) if out.is_contiguous() else out.copy_(self.run(*args))

        return define(schema, with_replays(run_into), lambda *args_and_out: args_and_out[-1])

    def _fill(self, results: Any, *args: Any) -> Any:
        tensors = results if isinstance(results, tuple) else (results,)
        first_operand = args[0]
        if first_operand.numel() == 0 or all(result.numel() == 0 for result in tensors):
            for result in tensors:
                result.zero_()  # A sum over no rows, such as a bias's gradient, is zero.
        elif self._kernel_accepts(*args) and (runner := triton_runner(first_operand.device)):
            self._kernel(runner, results, *args)
        else:
            self._blockwise(results, *args)
        return results


class TensorType(NamedTuple):
    """The shape and dtype of a tensor that has yet to be made."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class WarmupCall(NamedTuple):
    """A call that `funcpar.warmup` makes, with a random tensor for each operand that is not None."""

    function: Callable[..., Tensor]
    operands: list[TensorType | None]


@dataclass(frozen=True)
class FusedOp:
    """A function that does the work of several PyTorch ops in one kernel for each pass."""

    name: str
    """Its name in `plan.kernels` and in the report of `funcpar check`."""
    function: Function
    """What users and fusion patterns call. It checks its arguments, and calls the passes."""
    reference: Function
    """The unfused form of `function`, with the same arguments: the answer that `funcpar check` expects.
    It must use no code of the passes, or the check would repeat their faults."""
    forward: FusedPass
    other_forwards: tuple[FusedPass, ...] = ()
    """Other forms of the forward pass, such as one that also adds a residual."""
    other_passes: tuple[FusedPass, ...] = ()
    """The backward passes, and any that prepare the forward one."""
    is_counted: Callable[[Any], bool] = lambda call: True
    """Whether `plan.kernels` counts this `funcpar.rules.notation.Call` of a forward pass."""
    warmup_calls: Callable[[int, int, torch.dtype], Iterable[WarmupCall]] = lambda tokens, width, dtype: ()
    """The calls that a transformer makes, given its tokens in a batch, its width and its dtype."""

    @property
    def passes(self) -> tuple[FusedPass, ...]:
        return self.forward, *self.other_forwards, *self.other_passes

"""Runs a function and its backward pass through capture's tracer, and lists the ops as they are written.

No op is fused or rewritten. The ops are observed above functionalisation, where a view or an in-place op
still says whose memory it shares, which the tape no longer does.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from funcpar._torch.interception import is_from_checkpoint
from funcpar._torch.ops import Op, is_mutable
from funcpar._torch.patches import Patch, patched
from funcpar._torch.profiling import newest_node, nodes_behind, running_node
from funcpar._torch.pytree import tree_leaves
from funcpar._torch.tracing import untransformed
from funcpar.capture.checkpoints import without_checkpoints
from funcpar.capture.inputs import Input
from funcpar.capture.replacements import Replacements
from funcpar.capture.tape import Record
from funcpar.capture.tracer import Tracer, tracing
from funcpar.core.nested import tensors_in
from funcpar.ir.graph import make_call
from funcpar.rules.notation import Call

aten = torch.ops.aten


class ObservedOp(NamedTuple):
    """One op of forward or backward. It keeps its tensors alive, so their `id`s are never reused."""

    op: Op
    call: Call
    """The call in out-of-place form, which is the one that has a rule."""
    operands: list[Tensor]
    results: list[Tensor]
    requiring_grad: list[Tensor]
    """The operands that required gradients when it ran."""
    is_backward: bool
    autograd_node: int
    """The number of the running autograd node in backward, and of the newest one in forward."""
    modules: tuple[str, ...]
    """The names of the modules that were running, outermost first."""


@dataclass
class ObservedCall:
    """All that was seen of one call of a function. Its tensors are the tracer's stand-ins."""

    ops: list[ObservedOp] = field(default_factory=list)
    arguments: list[Input] = field(default_factory=list)
    closed_over: list[Input] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)
    """What the modules held as parameters while they ran. `functional_call` puts plain tensors there."""
    buffers: list[Tensor] = field(default_factory=list)
    module_results: list[Tensor] = field(default_factory=list)
    class_names: dict[str, str] = field(default_factory=dict)
    """The name of each module's class, by the module's name."""
    ran_own_backward: bool = False
    """Whether the function takes gradients itself, so that no backward pass was added."""
    nodes_in_added_backward: set[int] = field(default_factory=set)
    """The numbers of the autograd nodes that the added backward pass has run."""


def observe(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], differentiate_all: bool = False
) -> ObservedCall:
    """Traces a call. With `differentiate_all`, every floating argument gets a gradient."""
    try:
        return _observe(fn, args, kwargs, differentiate_all, {})
    except RuntimeError as error:
        if not is_from_checkpoint(error):
            raise
    # PyTorch has no checkpoints under `torch.func`, and no reentrant ones under `autograd.grad`. `shard`
    # takes such a step all the same, so it is profiled as if it had none.
    return _observe(fn, args, kwargs, differentiate_all, without_checkpoints())


def _observe(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    differentiate_all: bool,
    replacements: Replacements,
) -> ObservedCall:
    def differentiable_if_needed(argument: Input) -> Input:
        if argument.real.is_leaf and not (differentiate_all and argument.real.is_floating_point()):
            return argument
        # A copy is no leaf, so the function may change it in place, as it may change the real tensor.
        return argument._replace(stand_in=argument.stand_in.requires_grad_().clone())

    with _in_small_ops(), tracing():
        tracer = Tracer(fn, as_leaves=True)
        observer = _CallObserver(tracer)
        call = observer.call
        with tracer.standing_in(args, kwargs, adjust=differentiable_if_needed):
            call.results = observer.traced_tensors(tracer.call(replacements, observer=observer))
            call.ran_own_backward = any(op.is_backward for op in call.ops)
            if not call.ran_own_backward:
                outputs = [result for result in call.results if result.grad_fn]
                call.nodes_in_added_backward = nodes_behind(outputs)
                cotangents = [torch.empty_like(output) for output in outputs]
                with tracer.below_autograd(observer), tracer.watch.running():
                    torch.autograd.backward(outputs, cotangents)
    call.arguments = list(tracer.arguments.values())
    call.closed_over = list(tracer.inputs.closed_over.values())
    call.class_names = tracer.scopes.class_names
    return call


@contextlib.contextmanager
def _in_small_ops() -> Iterator[None]:
    """Has PyTorch take composite ops apart into ones that have rules."""
    is_grad_enabled = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),  # In inference mode, ops such as `linear` would arrive whole.
        torch.set_grad_enabled(is_grad_enabled),
        # The tracer does this around single calls, but it cannot see those that a checkpoint makes again.
        patched(Patch.DISABLE_CUDNN),
        patched(Patch.DISABLE_ONEDNN),
    ):
        yield


class _CallObserver:
    """Fills an `ObservedCall` with what the tracer shows it."""

    def __init__(self, tracer: Tracer) -> None:
        self.call = ObservedCall()
        self._tracer = tracer
        self._batch_counters: list[Tensor] = []
        """The `num_batches_tracked` of the running module, if it has one."""

    def traced_tensors(self, tree: Any) -> list[Tensor]:
        """Returns the stand-in of each tensor in a pytree, without `torch.func`'s wrappers."""
        tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
        return [self._tracer.inputs.traced(untransformed(tensor)) for tensor in tensors]

    def observe_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        if not self._tracer.scopes.running:
            self.call.parameters += self.traced_tensors(list(module.parameters()))
            self.call.buffers += self.traced_tensors(list(module.buffers()))
        self._batch_counters = self.traced_tensors(getattr(module, "num_batches_tracked", None))
        try:
            result = run()
        finally:
            self._batch_counters = []
        self.call.module_results += self.traced_tensors(result)
        return result

    def observe_op(self, op: Op, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if op is aten._local_scalar_dense.default and any(args[0] is each for each in self._batch_counters):
            return 1  # A cumulative average reads its momentum from data, but costs the same for any.
        newest, running = newest_node(), running_node()
        with self._tracer.recorder.watch() as records:
            out = run()
        results = tensors_in(out)
        if not results and not is_mutable(op):
            return out
        operands = []
        if op is not aten.lift_fresh.default:  # A literal's operand is its data, and no input.
            given = tensors_in((args, list(kwargs.values())))
            operands = [self._tracer.inputs.traced(operand) for operand in given]
        observed = ObservedOp(
            op=op,
            call=_out_of_place_call(op, records) or make_call(op, args, kwargs, out),
            operands=operands,
            results=results,
            requiring_grad=[operand for operand in operands if operand.requires_grad],
            is_backward=running is not None,
            autograd_node=newest if running is None else running,
            modules=self._tracer.scopes.running,
        )
        self.call.ops.append(observed)
        return out


def _out_of_place_call(op: Op, records: list[Record]) -> Call | None:
    """Returns an in-place op's out-of-place form, from the records that it has left on the tape."""
    if is_mutable(op):
        stem = op.overloadpacket.__name__.strip("_")
        for record in reversed(records):
            if stem in record.op.name():
                return make_call(record.op, record.args, record.kwargs, record.out)
    return None

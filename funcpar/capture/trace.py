"""Defines `capture`, which traces one call of a function and returns all that a plan for it depends on."""

import contextlib
import enum
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.cuda_autocast import autocast_as_on_gpu
from funcpar._torch.dynamo import preferring_eager_paths
from funcpar._torch.pytree import TreeSpec, contents, keystr, tree_flatten_with_path
from funcpar._torch.sizes import SYMBOLIC_NUMBERS
from funcpar._torch.transforms import without_saved_tensor_hooks
from funcpar.capture.after_checks import rewrites_after_checks
from funcpar.capture.assemble import RawTrace, assemble
from funcpar.capture.call_log import CallLog
from funcpar.capture.captured import Backward, Captured
from funcpar.capture.forward import read_forward
from funcpar.capture.fusions.channels_last import keep_channels_last
from funcpar.capture.fusions.fusion import Fusion, SiteNumber
from funcpar.capture.fusions.masks import Masks
from funcpar.capture.fusions.patterns import BY_LAST_OP, PATTERNS
from funcpar.capture.kept_rows import with_kept_rows
from funcpar.capture.pullback import TracedPullback, trace_pullback
from funcpar.capture.repeats import without_repeats
from funcpar.capture.replacements import for_planning
from funcpar.capture.rewriter import Rewriter
from funcpar.capture.rewrites import REWRITES
from funcpar.capture.symbolic import SymbolicDims, SymbolicSizes
from funcpar.capture.tape import Record, mark_update, prune
from funcpar.capture.tape_order import TapeEnds, TapeOrder, reordered
from funcpar.capture.tracer import Tracer, own_device, tracing
from funcpar.core.withheld import Withheld
from funcpar.errors import CaptureError
from funcpar.ir.graph import BACKWARD, FORWARD


@preferring_eager_paths
def capture(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    names: Sequence[str] | None = None,
    place: Callable[[Tensor], torch.device] = own_device,
    backward: Backward = Backward.NEVER,
    in_transform: bool = False,
    as_on_gpu: bool = False,
    order: TapeOrder | None = None,
    symbolic_dims: SymbolicDims | None = None,
) -> Captured:
    """Captures `fn(*args, **kwargs)` as a graph, without running any op on data.

    Args:
        names: A name for each leaf of the arguments.
        place: Returns the device on which to trace a tensor.
        backward: Says when to add a backward pass.
        in_transform: Whether the caller is inside a `torch.func` transform.
        as_on_gpu: Whether a trace on the CPU follows CUDA's autocast, for a plan that is made without a GPU.
        order: The order of another rank's capture. This one takes it too, if it computes the same.
        symbolic_dims: The dimensions of the arguments whose sizes may differ in the calls that it serves.
    """
    symbolic = SymbolicSizes(symbolic_dims) if symbolic_dims else None

    def new_tracer() -> Tracer:
        return Tracer(fn, place, in_transform=in_transform, as_on_gpu=as_on_gpu, symbolic=symbolic)

    autocast = autocast_as_on_gpu() if as_on_gpu else contextlib.nullcontext()
    with_symbols = symbolic.tracing() if symbolic else contextlib.nullcontext()
    with tracing(), without_saved_tensor_hooks(), autocast:
        with with_symbols:
            trace = _trace_until_fusions_hold(new_tracer, args, kwargs, names, backward, order)
            with contextlib.closing(trace.tracer):
                captured = _rewritten(trace, names, order)
        # A function that logs or draws from Python's generators must not run twice in a call.
        if trace.call_log and not captured.state.unrepeatable:
            tracer = Tracer(fn, place, in_transform=in_transform, as_on_gpu=as_on_gpu)
            _check_with_plain_sizes(tracer, args, kwargs, trace.call_log)
    return captured


def _rewritten(trace: RawTrace, names: Sequence[str] | None, order: TapeOrder | None) -> Captured:
    """Takes a trace through the rewrites, and makes its graph."""
    recorder, ends = trace.tracer.recorder, _ends_of(trace)
    tape, order = reordered(_with_phases(trace), ends, order)
    tape = trace.tracer.checks.renumbered(tape)
    tape, outputs = with_kept_rows(tape, trace.outputs, recorder)
    rewriter = Rewriter(REWRITES, recorder, trace.key.fake, trace.streams)
    tape, outputs = rewriter.run(tape, outputs)
    if trace.tracer.checks.found:
        rewriter = Rewriter(rewrites_after_checks(tape), recorder, trace.key.fake, trace.streams)
        tape, outputs = rewriter.run(tape, outputs)
    tape, outputs = keep_channels_last(tape, outputs, recorder)
    return assemble(trace, without_repeats(tape, ends.inputs, outputs), outputs, names, order)


class DiffersWithSymbols(Exception):
    """The function does otherwise with symbolic sizes than with plain ones. The message quotes where."""


def _check_with_plain_sizes(
    tracer: Tracer, args: Sequence[Any], kwargs: dict[str, Any], symbolic_log: CallLog
) -> None:
    """Runs the function once more, without symbols, fusions or backward. Raises if its calls differ."""
    log = CallLog(expected=symbolic_log)
    with contextlib.closing(tracer), tracer.standing_in(args, kwargs):
        tracer.call(for_planning(tracer.inputs), log=log)
    if log.difference is not None:
        raise DiffersWithSymbols(log.difference)


def _trace_until_fusions_hold(
    new_tracer: Callable[[], Tracer],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    names: Sequence[str] | None,
    backward: Backward,
    order: TapeOrder | None,
) -> RawTrace:
    """Traces the call with fused ops. A fusion can turn out wrong later on, as when the function uses a
    tensor that was fused away. The call is then traced again, without fusing at that site."""
    unfusable_sites: set[SiteNumber] = set()
    while True:
        tracer = new_tracer()
        key = tracer.add_input(torch.zeros(2, dtype=torch.int64, device="cpu"))
        fusion = Fusion(
            PATTERNS, BY_LAST_OP, tracer.recorder, Masks(tracer.constants), key.stand_in, unfusable_sites
        )
        log = CallLog() if tracer.symbolic else None
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(tracer.close)
            try:
                with tracer.standing_in(args, kwargs, names):
                    result = tracer.call(for_planning(tracer.inputs), fusion=fusion, log=log)
                    tracer.facts.raise_caught_refusal()
                    if order:
                        tracer.inputs.sort_closed_over(tracer.closed_over_names(), order.closed_over)
                    forward = read_forward(tracer, fusion, *_flatten_result(result))
                    pullback = _trace_backward(tracer, forward.seeds, backward)
            except Exception:
                # Asking for the gradient of a tensor that was fused away fails, and must not.
                failed_sites = fusion.failed_sites(())
                if not failed_sites:
                    raise
            else:
                outputs = forward.outputs + [gradient for _, gradient in pullback.gradients]
                tape = prune(tracer.recorder.tape, outputs)
                failed_sites = fusion.failed_sites(tape)
                if not failed_sites:
                    unless_kept.pop_all()
                    return RawTrace(tracer, key, fusion.streams, forward, pullback, tape, outputs, log)
        assert not failed_sites <= unfusable_sites, "a pattern was finished without `Fusion.recall`"
        unfusable_sites |= failed_sites


def _flatten_result(result: Any) -> tuple[list[Any], TreeSpec]:
    """Returns the result's leaves and structure. Each leaf must be a tensor or a plain value."""
    leaves_with_paths, tree = tree_flatten_with_path(result)
    for path, leaf in leaves_with_paths:
        if not isinstance(leaf, Tensor) and not is_static_result(leaf):
            raise CaptureError(
                f"result{keystr(path)} is a {type(leaf).__name__}, which is neither a tensor, a plain value "
                "nor a pytree. Return tensors in tuples, lists, dicts and dataclasses (for a transformers "
                "cache, pass use_cache=False)."
            )
    return [leaf for _, leaf in leaves_with_paths], tree


_STATIC_RESULTS = (
    type(None),
    numbers.Number,
    str,
    bytes,
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.Size,
    *SYMBOLIC_NUMBERS,
    Withheld,
)


def is_static_result(leaf: Any) -> bool:
    """Returns whether a leaf of a result is a plain value, or a container of nothing else."""
    values = contents(leaf)
    return values is not None and all(isinstance(value, _STATIC_RESULTS) for value in values)


def _trace_backward(tracer: Tracer, seeds: dict[int, Tensor], backward: Backward) -> TracedPullback:
    """Adds a backward pass to the tape if the caller wants one. Otherwise the result has no gradients."""
    if backward is Backward.NEVER or not torch.is_grad_enabled():
        return TracedPullback()
    takes_gradients = any(record.phase == BACKWARD for record in tracer.recorder.tape)
    if backward is Backward.UNLESS_INSIDE and takes_gradients:
        return TracedPullback(
            refusal="It takes gradients itself, so it has no backward pass of its own. Take this gradient "
            "inside it too, as in shard(torch.func.grad(loss), mesh)."
        )
    return trace_pullback(tracer, seeds)


def _ends_of(trace: RawTrace) -> TapeEnds:
    inputs = [input.fake for input in trace.tracer.inputs.by_stand_in.values()]
    inputs += trace.pullback.cotangents.values()
    return TapeEnds(trace.key.fake, inputs, trace.tracer.closed_over_names(), trace.outputs)


def _with_phases(trace: RawTrace) -> list[Record]:
    """Returns the tape with each op's final phase. If a backward pass has been added, all that the function
    itself does counts as forward, even where it takes gradients."""
    if not trace.pullback.gradients:
        return mark_update(trace.tape)
    added = {id(record) for record in trace.pullback.records}
    return [record._replace(phase=BACKWARD if id(record) in added else FORWARD) for record in trace.tape]

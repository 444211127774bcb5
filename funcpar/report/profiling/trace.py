"""Traces a function as it is written, with no fusion or rewrite, and then its backward.

This uses capture's stand-ins and modes, but looks at the ops above functionalisation. There a view or an
in-place op still says whose memory it shares.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.interception import is_from_checkpoint, without_checkpoints
from funcpar._torch.ops import Op, is_mutable
from funcpar._torch.profiling import newest_node, nodes_behind, running_node
from funcpar._torch.pytree import tree_leaves, tree_map_only
from funcpar._torch.tracing import FunctionalTensorMode, tracing, untransformed
from funcpar.capture.explain import explained
from funcpar.capture.inputs import Input, Inputs, LiftAbove, LiftBelow
from funcpar.capture.state import watching
from funcpar.capture.tape import Recorder, tensors_in
from funcpar.core.capturing import CAPTURING
from funcpar.ir.graph import make_call
from funcpar.report.profiling.modules import Holdings
from funcpar.rules.notation import Call

aten = torch.ops.aten


class Event(NamedTuple):
    """One op. It keeps its tensors alive, so their identities are never reused."""

    op: Op
    call: Call
    """In out-of-place form, which is the one that has a row."""
    operands: list[Tensor]
    results: list[Tensor]
    tracked: list[Tensor]
    """The operands that required gradients."""
    node: int
    """In forward the newest autograd node, and in backward the running one."""
    backward: bool
    modules: tuple[str, ...]


class Trace(NamedTuple):
    events: list[Event]
    given: list[Input]
    hidden: list[Input]
    results: list[Tensor]
    reached: set[int] | None
    """The autograd nodes that backward ran; None if the function ran its own."""
    scopes: Holdings


class _Watch(LiftBelow):
    def __init__(self, inputs: Inputs, scopes: Holdings) -> None:
        super().__init__(inputs)
        self._scopes = scopes
        self.events: list[Event] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._local_scalar_dense.default and any(args[0] is x for x in self._scopes.counter):
            return 1  # a cumulative average reads its momentum from data, but costs the same whatever that is
        newest, running, kwargs = newest_node(), running_node(), kwargs or {}
        with self._inputs.recorder.watch() as records:
            out = super().__torch_dispatch__(op, types, args, kwargs)
        if not (results := tensors_in(out)) and not is_mutable(op):
            return out
        literal = op is aten.lift_fresh.default
        operands = (
            [] if literal else [self._inputs.lift(x) for x in tensors_in((args, list(kwargs.values())))]
        )
        call = make_call(op, args, kwargs, out)
        if is_mutable(op):
            stem = op.overloadpacket.__name__.strip("_")
            call = next((make_call(*r[:4]) for r in reversed(records) if stem in r.op.name()), call)
        tracked = [x for x in operands if x.requires_grad]
        node = newest if running is None else running
        self.events.append(
            Event(op, call, operands, results, tracked, node, running is not None, self._scopes.now)
        )
        return out


def trace(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], every_argument: bool = False
) -> Trace:
    """With `every_argument`, all floating arguments get gradients, whether or not they require them."""
    try:
        return _trace(fn, args, kwargs, every_argument)
    except RuntimeError as error:
        if not is_from_checkpoint(error):
            raise
    # PyTorch has no checkpoints under `torch.func`, and no reentrant ones under `autograd.grad`. `shard`
    # takes such a step, by calling the checkpointed function directly.
    with without_checkpoints():
        return _trace(fn, args, kwargs, every_argument)


def _trace(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], every_argument: bool
) -> Trace:
    inputs = Inputs(Recorder(), lambda x: torch.device("cpu") if x.is_meta else x.device, as_leaves=True)
    scopes = Holdings(inputs.lift)
    watch, given = _Watch(inputs, scopes), dict[int, Input]()
    differentiates = torch.is_grad_enabled()

    def stand_in(x: Tensor) -> Tensor:
        if id(x) not in given:
            added = inputs.add(x)
            if not x.is_leaf or (every_argument and x.is_floating_point()):
                # A copy is no leaf, so the function may change it in place, as it may change `x`.
                added = added._replace(stand_in=added.stand_in.requires_grad_().clone())
            given[id(x)] = added
        return given[id(x)].stand_in

    with contextlib.ExitStack() as stack:
        stack.callback(CAPTURING.reset, CAPTURING.set(True))
        # In inference mode, composite ops such as `linear` would arrive whole.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(differentiates))
        if torch.cuda.is_available():  # as capture does
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        # oneDNN's LSTM is one op without a rule, and PyTorch's own is made of matmuls.
        stack.enter_context(torch.backends.mkldnn.flags(False, None, None, None))
        for layer in (tracing(), explained(), inputs.recorder, FunctionalTensorMode()):
            stack.enter_context(layer)
        arguments = args, kwargs
        args, kwargs = copy = tree_map_only(Tensor, stand_in, arguments)
        state = stack.enter_context(watching(fn, arguments, copy))  # which undoes the function's writes
        with watch:
            with scopes.watching(fn), LiftAbove(inputs), state.running():
                result = fn(*args, **kwargs)
            results = [untransformed(inputs.lift(x)) for x in tree_leaves(result) if isinstance(x, Tensor)]
        reached = None
        if not any(event.backward for event in watch.events):
            with state.running():
                reached = _backward(results, watch)
    return Trace(watch.events, list(given.values()), list(inputs.hidden.values()), results, reached, scopes)


def _backward(results: list[Tensor], watch: _Watch) -> set[int]:
    outputs = [y for y in results if y.grad_fn]
    reached, cotangents = nodes_behind(outputs), [torch.empty_like(y) for y in outputs]
    with watch:
        torch.autograd.backward(outputs, cotangents)
    return reached

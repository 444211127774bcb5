"""Traces a block under `torch.utils.checkpoint` once, and notes which ops it runs.

The note is in each op's `Origin`, which the ops of its backward pass share. `ir/checkpoints.py` later has
backward run those ops again.
"""

import contextlib
import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import noop_context_fn

from funcpar._torch.autograd import under_torch_func
from funcpar._torch.interception import ATTENTION_KERNELS, policy_saves
from funcpar._torch.patches import Patch
from funcpar._torch.transforms import without_saved_tensor_hooks
from funcpar.capture.inputs import Inputs
from funcpar.capture.tape import Recorder
from funcpar.ops import attention, efficient_attention

ContextFn = Callable[[], tuple[Any, Any]]
"""A checkpoint's `context_fn`, which returns a context manager for forward and one for the second run."""

_FUSED_ATTENTION = (attention.FORWARD.op, efficient_attention.forward_op)
_IS_IGNORING = contextvars.ContextVar("is ignoring checkpoints", default=False)


@contextlib.contextmanager
def ignoring_checkpoints() -> Iterator[None]:
    """Has the block's traces treat each checkpoint as a plain call. Some stored plans were made that way."""
    token = _IS_IGNORING.set(True)
    try:
        yield
    finally:
        _IS_IGNORING.reset(token)


def noting_checkpoints(inputs: Inputs) -> dict[Patch, Callable[..., Any]]:
    """Returns replacements with which a checkpoint calls its function once, and notes the ops of that."""
    if _IS_IGNORING.get():
        return without_checkpoints()
    return {
        **without_checkpoints(functools.partial(_in_block, inputs)),
        Patch.CHECKPOINT_POLICY: functools.partial(_run_under_policy, inputs.recorder),
    }


def without_checkpoints(
    around: Callable[[ContextFn], Any] = contextlib.nullcontext,
) -> dict[Patch, Callable[..., Any]]:
    """Returns replacements with which a checkpoint just calls its function, `with around(context_fn)`."""

    def without_hooks(original: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        # `checkpoint` advances this generator once before its function, and once after.
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        with around(arguments.get("context_fn", noop_context_fn)):
            yield

    def call_directly(original: Any, function: Callable[..., Any], keeps_rng_state: bool, *args: Any) -> Any:
        # The reentrant form gives no gradient, not even to parameters, unless an argument needs one.
        if under_torch_func() or any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            with around(noop_context_fn):
                return function(*args)
        with torch.no_grad():
            return function(*args)

    return {Patch.CHECKPOINT: without_hooks, Patch.REENTRANT_CHECKPOINT: call_directly}


@contextlib.contextmanager
def _in_block(inputs: Inputs, context_fn: ContextFn) -> Iterator[None]:
    """Goes around the one run of a checkpointed block."""
    forward_context, _ = context_fn()
    if not torch.is_grad_enabled():
        yield
        return
    mutations_before = inputs.mutation_count()
    with inputs.recorder.origins.scopes.inside_checkpoint() as contexts:
        had_hooks = contexts.enter_context(without_saved_tensor_hooks())
        if had_hooks:
            warnings.warn(
                "Saved-tensor hooks around torch.utils.checkpoint, such as save_on_cpu, do nothing under "
                "funcpar: the block's inputs are kept as they are. To save memory, lower memory_limit.",
                stacklevel=1,
            )
        contexts.enter_context(forward_context)
        yield
    if inputs.mutation_count() != mutations_before:
        warnings.warn(
            "A block under torch.utils.checkpoint changes a tensor in place, as batch norm and spectral "
            "norm do. funcpar does that once. PyTorch does it again when it recomputes the block.",
            stacklevel=1,
        )


def _run_under_policy(
    recorder: Recorder, original: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Runs one op of a selective checkpoint. If the policy saves it, it counts as outside every block."""
    kwargs = kwargs or {}
    start = len(recorder.tape)
    result = op(*args, **kwargs)
    if recorder.origins.override is not None:
        return result  # A fusion repeats a matmul, about which the policy has been asked.
    # A policy knows attention by the names of PyTorch's kernels.
    names = ATTENTION_KERNELS if op in _FUSED_ATTENTION else [op]
    if any(policy_saves(mode, name, args, kwargs, result) for name in names):
        recorder.tape[start:] = [
            record._replace(origin=record.origin._replace(checkpoints=())) for record in recorder.tape[start:]
        ]
    return result

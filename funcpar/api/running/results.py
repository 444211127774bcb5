"""Ends a call as the plain function would: repeats what it changed outside itself, and builds its result."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from funcpar.api.autograd.links import linked
from funcpar.api.tracing.traced import CallInputs, Traced
from funcpar.capture.state import CallWrites, subtrees_of
from funcpar.core.containers import is_plain_container
from funcpar.core.meta import Meta
from funcpar.core.symbols import Expression, SymbolValues
from funcpar.ir.signature import GraphOutput
from funcpar.runtime.donation import was_donated


def writes_of(traced: Traced, call: CallInputs) -> CallWrites | None:
    """The function's writes to Python state, aimed at this call's objects. None if it makes none."""
    writes = traced.captured.state.writes
    if not (writes.forward or writes.backward or writes.late_reads):
        return None
    arguments = call.arguments
    passed = subtrees_of((arguments.args, arguments.kwargs)) if writes.uses_arguments else ()
    return CallWrites(writes, call.state, passed, call.sizes)


def finish_call(
    traced: Traced,
    writes: CallWrites | None,
    tensors: Sequence[Tensor],
    sizes: SymbolValues,
    node_outputs: Sequence[GraphOutput],
    outputs: Sequence[Tensor],
) -> Any:
    """Returns the function's result, once autograd has made the call's node.

    Args:
        tensors: The call's tensors.
        node_outputs: What each of the node's `outputs` is: the results, then any updates.
    """
    captured, signature = traced.captured, traced.signature
    result_count = len(signature.results)
    for update, new_value in zip(node_outputs[result_count:], outputs[result_count:]):
        assert update.input and update.input.call_index is not None
        tensors[update.input.call_index].copy_(new_value)

    links = captured.links.at(sizes) if traced.sizes else captured.links
    results = linked(links, signature, outputs[:result_count], tensors)
    for index, requires_grad in captured.grad_flags:
        if not was_donated(tensors[index]):
            tensors[index].requires_grad_(requires_grad)
    if writes:
        writes.forward([results[index] for index in captured.state.computed])

    remaining = iter(results)
    if len(signature.returned) == len(captured.result_leaves):
        return traced.build_result(remaining)
    return traced.build_result(
        next(remaining) if isinstance(leaf, Meta) else _fresh(leaf, sizes) for leaf in captured.result_leaves
    )


def enable_gradients(traced: Traced, tensors: Sequence[Tensor]) -> None:
    """Sets `requires_grad` on those of a call's tensors on which the function sets it."""
    for index, requires_grad in traced.captured.grad_flags:
        if requires_grad and not was_donated(tensors[index]):
            tensors[index].requires_grad_()


def _fresh(leaf: Any, sizes: SymbolValues) -> Any:
    """A result's leaf that is no tensor. A container is copied for each call, as the caller may edit it."""
    if isinstance(leaf, Expression):
        return sizes[leaf]
    return copy.deepcopy(leaf) if is_plain_container(leaf) else leaf

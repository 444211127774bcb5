"""Results that require gradients as the plain function's would, and that raise rather than drop them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from funcpar.api.autograd.function import Finished, ShardedCall
from funcpar.errors import CaptureError


@dataclass(frozen=True)
class _Refusal:
    reason: str

    def __call__(self, *args: Any) -> NoReturn:
        raise CaptureError(f"Gradients cannot go through this sharded function. {self.reason}")


def is_refusal(pull: Any) -> bool:
    return type(pull) is _Refusal


def refusing(
    call: Finished, differentiable: Sequence[bool], inputs: Sequence[Tensor | None], reason: str
) -> Finished:
    """`autograd.grad` only visits nodes that lead to its inputs, so the node must be tied to them. It is not
    tied to what comes from an earlier such node, or a training loop's graph would grow without end."""
    clear: set[Any] = set()
    edges = [None if x is None or _follows_refusal(x, clear) else x for x in inputs]
    if all(x is None for x in edges):
        edges.insert(0, torch.empty(0, requires_grad=True))
    outputs = [x.detach() if flag else x for x, flag in zip(call.outputs, differentiable)]
    return replace(call, outputs=outputs, pull=_Refusal(reason), inputs=edges, differentiable=differentiable)


def refuse_through(x: Tensor, reason: str) -> None:
    """For an input that the function has changed in place, behind the back of the graph that made it."""
    if x.grad_fn is not None:
        call = refusing(Finished([x], list), [True], [x], reason)
        x.copy_(ShardedCall.apply(call, *call.inputs)[0])


def _follows_refusal(x: Tensor, clear: set[Any]) -> bool:
    """`clear` gathers the nodes that are known not to."""
    if (first := x.grad_fn) is None or first in clear:
        return False
    nodes, seen = [first], {first}
    for node in nodes:
        if is_refusal(getattr(node, "pull", None)):
            return True
        earlier = {each for each, _ in node.next_functions if each is not None and each not in clear} - seen
        nodes += earlier
        seen |= earlier
    clear |= seen
    return False

"""Makes `backward()` raise for a call that has no backward pass, where it would otherwise drop gradients.

The call's results still require gradients as the plain function's would.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from funcpar.api.autograd.function import ForwardPass, ShardedCall
from funcpar.errors import CaptureError


@dataclass(frozen=True)
class _Refusal:
    """A backward function that only raises."""

    reason: str

    def __call__(self, *args: Any) -> NoReturn:
        raise CaptureError(f"Gradients cannot go through this sharded function. {self.reason}")


def is_refusal(backward: Any) -> bool:
    """Whether a forward pass's `backward` only raises."""
    return type(backward) is _Refusal


def refusing(
    forward: ForwardPass, differentiable: Sequence[bool], inputs: Sequence[Tensor | None], reason: str
) -> ForwardPass:
    """The forward pass with a backward function that raises, and gives `reason`.

    `autograd.grad` only visits nodes that lead to its inputs, so the node is tied to the call's `inputs`. It
    is not tied to one that comes from an earlier such node, or a training loop's graph would grow for ever.
    """
    known_clean: set[Any] = set()
    edges = [None if x is None or _comes_from_refusal(x, known_clean) else x for x in inputs]
    if all(x is None for x in edges):
        edges.insert(0, torch.empty(0, requires_grad=True))
    outputs = [x.detach() if flag else x for x, flag in zip(forward.outputs, differentiable)]
    return replace(
        forward, outputs=outputs, backward=_Refusal(reason), inputs=edges, differentiable=differentiable
    )


def refuse_through(x: Tensor, reason: str) -> None:
    """Makes gradients raise at an input that the call has changed in place. The graph that computed its old
    value knows nothing of the change."""
    if x.grad_fn is not None:
        forward = refusing(ForwardPass([x], finish=list, mesh=None), [True], [x], reason)
        same_value, _ = ShardedCall.apply(forward, *forward.inputs)
        x.copy_(same_value)


def _comes_from_refusal(x: Tensor, known_clean: set[Any]) -> bool:
    """Whether a refusing node lies behind the tensor. If not, all nodes behind it join `known_clean`."""
    if x.grad_fn is None or x.grad_fn in known_clean:
        return False
    queue = [x.grad_fn]
    seen = {x.grad_fn}
    for node in queue:
        if is_refusal(getattr(node, "run_backward", None)):
            return True
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in known_clean and earlier not in seen:
                seen.add(earlier)
                queue.append(earlier)
    known_clean |= seen
    return False

"""Ties a call's results together as they would be in eager PyTorch, or refuses to differentiate them.

A view is made again from its base. The gradient of a result that feeds another lacks that one's share, which
stays inside the program, so a backward pass that would show it to anybody raises.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from funcpar._torch.autograd import under_torch_func
from funcpar._torch.dynamo import never_compiled
from funcpar._torch.hooks import add_hidden_hook, listed_inputs, open_hooks
from funcpar.api.autograd.unreached import ignore_missing_gradients
from funcpar.capture.links import Alias, Links
from funcpar.errors import CaptureError
from funcpar.runtime.ranks import dtensor_type, is_dtensor

_PLAIN = (Tensor, nn.Parameter)


def linked(
    links: Links, outputs: Sequence[Tensor], inputs: Sequence[Tensor], names: Sequence[str], stored: int
) -> Sequence[Tensor]:
    """The results, from the `outputs` of the call's autograd node. `names` has one for each, and the last
    `stored` are those that the function leaves in Python state."""
    if not (links.aliases or links.feeders or links.retained):
        return outputs
    if under_torch_func():  # the outputs are wrapped or batched, and the inputs are not
        return outputs
    results = _Results(links, outputs, inputs, len(outputs) - stored)
    tensors = [results.get(at) for at in range(len(outputs))]
    for at in links.retained:
        if tensors[at].requires_grad:
            tensors[at].retain_grad()

    seen = {at: _Seen(tensors[at]) for at in links.feeders if results.is_made_here(at)}
    for at in seen:
        add_hidden_hook(tensors[at], functools.partial(_check, at, results.hidden_feeders(at), seen, names))
        open_hooks(tensors[at], seen[at].hooks)
    return tensors


class _Results:
    def __init__(
        self, links: Links, outputs: Sequence[Tensor], inputs: Sequence[Tensor], first_stored: int
    ) -> None:
        self._links, self._outputs, self._inputs = links, outputs, inputs
        self._first_stored = first_stored
        self._made: dict[int, Tensor] = {}
        self._views: dict[int, Alias] = {}
        """The results that have been made from their bases."""

    def get(self, at: int) -> Tensor:
        if at not in self._made:
            self._made[at] = self._outputs[at]  # as its own base, it is a view of the program's output
            if (alias := self._links.aliases.get(at)) is not None:
                self._remake(at, alias)
            if self._links.aliases and self.is_made_here(at):
                self._put_after_views(at)
        return self._made[at]

    def _put_after_views(self, at: int) -> None:
        """No path leads from the call's node to a view that is made after it, so autograd is given one."""
        feeders = {
            other: self.get(other) for other in self.hidden_feeders(at) if other in self._links.aliases
        }
        views = [x for other, x in feeders.items() if other in self._views and self.is_made_here(other)]
        if views and at not in self._views:
            self._made[at] = _After.apply(self._made[at], *views)

    def _remake(self, at: int, alias: Alias) -> None:
        if alias.is_of_input:
            base = self._inputs[alias.base]
        elif alias.base in self._links.aliases and not alias.is_repeat:
            base = self._outputs[alias.base]
        else:
            base = self.get(alias.base)
        if alias.is_repeat:
            view: Tensor | None = base
        elif alias.is_of_input and at >= self._first_stored and _is_split_tensor(base):
            view = _view_of_split(base, alias)
        else:
            view = _view(base, self._outputs[at], alias)
        if view is not None:
            self._made[at], self._views[at] = view, alias

    def is_made_here(self, at: int) -> bool:
        """Whether it has a gradient, and is not the caller's own tensor."""
        is_callers = at in self._views and self._views[at].is_base
        return self._made[at].grad_fn is not None and not is_callers

    def hidden_feeders(self, at: int) -> Sequence[int]:
        """Its feeders, but for the base that autograd knows it to be a view of."""
        view, feeders = self._views.get(at), self._links.feeders.get(at, ())
        if view is None or view.is_of_input or view.base in self._links.aliases:
            return feeders
        # What feeds the base is checked when the gradient gets there.
        return [other for other in feeders if other in self._links.aliases]


def _view(base: Any, output: Any, alias: Alias) -> Tensor | None:
    """The result as a view of its base, if that has the form that the caller expects of the `output`."""
    if output.requires_grad == alias.is_detached:  # the trace was made for other flags, or has no backward
        return None
    if is_dtensor(base) and is_dtensor(output):
        is_alike = alias.is_base and base.placements == output.placements
        return base if is_alike and not alias.is_detached else None
    if type(base) not in _PLAIN or type(output) not in _PLAIN or base.device != output.device:
        return None
    # Without a gradient to tell, it stays another object, so that donating it spares the caller's.
    base = base.detach() if alias.is_detached else base
    if alias.is_base:
        return base
    if any(size > 1 and a != b for size, a, b in zip(base.shape, base.stride(), alias.base_strides)):
        return None
    return base.as_strided(alias.shape, alias.strides, base.storage_offset() + alias.offset)


def _is_split_tensor(x: Tensor) -> bool:
    """Whether it is one of funcpar's own DTensors, of which any view can be made."""
    return is_dtensor(x) and type(x) is not dtensor_type()


def _view_of_split(base: Tensor, alias: Alias) -> Tensor:
    """A stored view, such as a cached `weight.t()`, must follow its base. It has no layout to keep."""
    base = base.detach() if alias.is_detached else base
    if (alias.shape, alias.strides, alias.offset) == (base.shape, alias.base_strides, 0):
        return base.view_as(base)
    return base.as_strided(alias.shape, alias.strides, alias.offset)


class _After(torch.autograd.Function):
    """A result, with edges that carry no gradient to the views that it was computed from."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *views: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        return cotangent, *[None] * (len(ctx.needs_input_grad) - 1)


class _Seen:
    """Tells who sees a result's gradient. It keeps neither the result nor its node alive."""

    def __init__(self, x: Tensor) -> None:
        self._tensor = weakref.ref(x)
        self.hooks: OrderedDict[int, Any] = OrderedDict()
        self._node_note = x.grad_fn.metadata  # type: ignore[union-attr]
        """A dict that stands for the node, whose Python object is not always the same."""
        self._number = x.output_nr

    def _is_at(self, node: Any, number: int) -> bool:
        return node is not None and node.metadata is self._node_note and number == self._number

    def how(self, listed: Sequence[tuple[Any, int]]) -> str | None:
        """`listed` are the inputs of the running backward pass."""
        x = self._tensor()
        if x is not None and x.retains_grad and self._is_at(x.grad_fn, x.output_nr):
            return "retain_grad() or backward(inputs=...)"
        if self.hooks:
            return "a hook"
        return "autograd.grad" if any(self._is_at(*edge) for edge in listed) else None


@never_compiled
def _check(
    at: int,
    feeders: Sequence[int],
    seen: dict[int, _Seen],
    names: Sequence[str],
    cotangent: Tensor | None,
) -> None:
    """Runs before the user's hooks whenever a backward pass comes to the result's node."""
    if cotangent is None:
        # It has come for another result. In eager PyTorch this one's hooks would not run.
        ignore_missing_gradients(seen[at].hooks)
        return
    listed = listed_inputs() if feeders else []
    for other in feeders:
        how = seen[other].how(listed) if other in seen else None
        if how and other == at:
            raise CaptureError(
                f"The gradient of {names[at]} is asked for, by {how}, but the function has put a hook on it, "
                "which would have to run first. Use hooks on it only inside the function, or only outside."
            )
        if how:
            raise CaptureError(
                f"The gradient of {names[other]} is asked for, by {how}, but {names[at]} was computed "
                "from it inside the sharded call, and that share of the gradient never leaves the call. "
                "Register a hook on it inside the function, or compute the second from the first outside."
            )

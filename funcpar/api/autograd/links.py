"""Ties a call's results to each other and to its inputs, as they would be in eager PyTorch.

A program returns separate tensors, so a result that is a view is made again from its base. If one result was
computed from another, that other is its feeder. A feeder's gradient lacks the share that comes through the
result, which stays inside the program, so a backward pass that would show that gradient to anybody raises.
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
from funcpar.ir.signature import OutputRole, Signature
from funcpar.runtime.ranks import is_dtensor, is_split_tensor

_PLAIN_TYPES = (Tensor, nn.Parameter)


def linked(
    links: Links, signature: Signature, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """A call's results, given its autograd node's `outputs` for them, and the call's tensors as `inputs`."""
    if not (links.aliases or links.feeders or links.retained):
        return outputs
    if under_torch_func():  # the outputs are wrapped or batched, and the inputs are not
        return outputs
    builder = _ResultBuilder(links, signature, outputs, inputs)
    results = [builder.result(index) for index in range(len(outputs))]
    for index in links.retained:
        if results[index].requires_grad:
            results[index].retain_grad()

    observers = {index: _Observers(results[index]) for index in links.feeders if builder.has_new_node(index)}
    for index, its_observers in observers.items():
        check = functools.partial(
            _check_unobserved, index, builder.hidden_feeders(index), observers, signature
        )
        add_hidden_hook(results[index], check)
        open_hooks(results[index], its_observers.hooks)
    return results


class _ResultBuilder:
    """Makes each result of one call from the node's output, or as a view of its base. Results go by index."""

    def __init__(
        self, links: Links, signature: Signature, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        self._links = links
        self._signature = signature
        self._outputs = outputs
        self._inputs = inputs
        self._results: dict[int, Tensor] = {}
        self._remade: dict[int, Alias] = {}
        """The results that have been made from their bases."""

    def result(self, index: int) -> Tensor:
        if index not in self._results:
            self._results[index] = self._outputs[index]  # first, since a result may be its own base
            if index in self._links.aliases:
                self._remake(index, self._links.aliases[index])
            if self._links.aliases and self.has_new_node(index):
                self._put_after_views(index)
        return self._results[index]

    def has_new_node(self, index: int) -> bool:
        """Whether the result has a `grad_fn`, and is not simply one of the caller's own tensors."""
        is_callers = index in self._remade and self._remade[index].is_base
        return self._results[index].grad_fn is not None and not is_callers

    def hidden_feeders(self, index: int) -> Sequence[int]:
        """The result's feeders that autograd does not know of. It does know the base of a remade view."""
        alias, feeders = self._remade.get(index), self._links.feeders.get(index, ())
        if alias is None or alias.is_of_input or alias.base in self._links.aliases:
            return feeders
        # Whatever feeds the base is checked when the gradient gets there.
        return [feeder for feeder in feeders if feeder in self._links.aliases]

    def _remake(self, index: int, alias: Alias) -> None:
        if alias.is_of_input:
            base = self._inputs[alias.base]
        elif alias.base in self._links.aliases and not alias.is_repeat:
            base = self._outputs[alias.base]
        else:
            base = self.result(alias.base)

        is_stored = self._signature.results[index].role is OutputRole.STORED
        view: Tensor | None
        if alias.is_repeat:
            view = base
        elif alias.is_of_input and is_stored and is_split_tensor(base):
            view = _view_of_split_tensor(base, alias)
        else:
            view = _view(base, self._outputs[index], alias)
        if view is not None:
            self._results[index] = view
            self._remade[index] = alias

    def _put_after_views(self, index: int) -> None:
        """Gives autograd a path from the result to each feeder that is a remade view. Those are made after
        the call's node, so none leads to them otherwise."""
        views = []
        for feeder in self.hidden_feeders(index):
            if feeder in self._links.aliases:
                view = self.result(feeder)
                if feeder in self._remade and self.has_new_node(feeder):
                    views.append(view)
        if views and index not in self._remade:
            self._results[index] = _AfterViews.apply(self._results[index], *views)


def _view(base: Any, output: Any, alias: Alias) -> Tensor | None:
    """The result as a view of its base, or None if that would differ in form from the node's `output`."""
    if output.requires_grad == alias.is_detached:  # the trace was made for other flags, or has no backward
        return None
    if is_dtensor(base) and is_dtensor(output):
        is_same = alias.is_base and not alias.is_detached and base.placements == output.placements
        return base if is_same else None
    if type(base) not in _PLAIN_TYPES or type(output) not in _PLAIN_TYPES or base.device != output.device:
        return None
    if alias.is_detached:  # it stays another object, so that donating it spares the caller's
        base = base.detach()
    if alias.is_base:
        return base
    strides = zip(base.shape, base.stride(), alias.base_strides)
    if any(size > 1 and stride != traced_stride for size, stride, traced_stride in strides):
        return None
    return base.as_strided(alias.shape, alias.strides, base.storage_offset() + alias.offset)


def _view_of_split_tensor(base: Tensor, alias: Alias) -> Tensor:
    """A stored view, such as a cached `weight.t()`, must follow its base. It has no layout to keep."""
    if alias.is_detached:
        base = base.detach()
    if (alias.shape, alias.strides, alias.offset) == (base.shape, alias.base_strides, 0):
        return base.view_as(base)
    return base.as_strided(alias.shape, alias.strides, alias.offset)


class _AfterViews(torch.autograd.Function):
    """Passes a result on, with edges that carry no gradient to the views that it was computed from."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *views: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        view_count = len(ctx.needs_input_grad) - 1
        return cotangent, *[None] * view_count


class _Observers:
    """Tells who would see a result's gradient. It keeps neither the result nor its node alive."""

    def __init__(self, result: Tensor) -> None:
        self._result = weakref.ref(result)
        self.hooks: OrderedDict[int, Any] = OrderedDict()
        """The hooks that the user puts on the result."""
        self._node_metadata = result.grad_fn.metadata  # type: ignore[union-attr]
        """A dict that stands for the node, whose Python object is not always the same."""
        self._output_number = result.output_nr

    def describe(self, grad_inputs: Sequence[tuple[Any, int]]) -> str | None:
        """Names one observer, if there is any. `grad_inputs` are the running backward pass's `inputs`."""
        result = self._result()
        if result is not None and result.retains_grad and self._is_edge(result.grad_fn, result.output_nr):
            return "retain_grad() or backward(inputs=...)"
        if self.hooks:
            return "a hook"
        if any(self._is_edge(node, output_number) for node, output_number in grad_inputs):
            return "autograd.grad"
        return None

    def _is_edge(self, node: Any, output_number: int) -> bool:
        is_our_node = node is not None and node.metadata is self._node_metadata
        return is_our_node and output_number == self._output_number


@never_compiled
def _check_unobserved(
    index: int,
    feeders: Sequence[int],
    observers: dict[int, _Observers],
    signature: Signature,
    cotangent: Tensor | None,
) -> None:
    """A hook on one result, which runs before the user's. It raises if a feeder's gradient is observed."""
    if cotangent is None:
        # Backward has come for another result. In eager PyTorch this one's hooks would not run.
        ignore_missing_gradients(observers[index].hooks)
        return
    grad_inputs = listed_inputs() if feeders else []
    name = signature.results[index].name
    for feeder in feeders:
        observer = observers[feeder].describe(grad_inputs) if feeder in observers else None
        if observer is None:
            continue
        if feeder == index:
            raise CaptureError(
                f"The gradient of {name} is asked for, by {observer}, but the function has put a hook on it, "
                "which would have to run first. Use hooks on it only inside the function, or only outside."
            )
        raise CaptureError(
            f"The gradient of {signature.results[feeder].name} is asked for, by {observer}, but {name} was "
            "computed from it inside the sharded call, and that share of the gradient never leaves the call. "
            "Register a hook on it inside the function, or compute the second from the first outside."
        )

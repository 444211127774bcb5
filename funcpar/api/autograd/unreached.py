"""Keeps gradient hooks from running on tensors that a backward pass would not reach in eager PyTorch.

A call is one autograd node, with an edge to each input. If backward starts from only some results, other
inputs get no gradient, and autograd calls their hooks with None.
"""

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node, register_multi_grad_hook

from funcpar._torch.hooks import accumulation_hooks_of, hooks_of


class _UnlessNone:
    """Wraps a gradient hook, and calls it only if there is a gradient."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        self._hook = hook

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self._hook(gradient)


def ignore_missing_gradients(hooks: MutableMapping[int, Any] | None) -> None:
    """Has one tensor's hooks skip None, but for `register_multi_grad_hook`'s, which count their calls."""
    if not hooks:
        return
    for key, hook in list(hooks.items()):
        counts_calls = getattr(hook, "__module__", None) == register_multi_grad_hook.__module__
        if not (counts_calls or isinstance(hook, _UnlessNone)):
            hooks[key] = _UnlessNone(hook)


def ignore_missing_gradients_behind(first: Iterable[Node | None]) -> None:
    """Has the hooks of all leaves behind these nodes skip a pass that brings them no gradient."""
    nodes = [node for node in first if node is not None]
    seen = set(nodes)
    for node in nodes:
        if (leaf := getattr(node, "variable", None)) is not None:
            ignore_missing_gradients(hooks_of(leaf))
            if hooks := accumulation_hooks_of(leaf):
                _hide_if_nothing_arrives(node, hooks)
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        nodes += earlier


def _hide_if_nothing_arrives(accumulator: Node, hooks: dict[int, Any]) -> None:
    """Takes a leaf's post-accumulate hooks away for one run of its node, if no gradient arrives. They cannot
    tell that themselves, since they are given the leaf and not the new gradient."""
    hidden: dict[int, Any] = {}

    def hide(gradients: tuple[Tensor | None, ...]) -> None:
        if gradients[0] is None:
            hidden.update(hooks)
            hooks.clear()

    def restore(*_: Any) -> None:
        hooks.update(hidden)
        for handle in handles:
            handle.remove()

    handles = accumulator.register_prehook(hide), accumulator.register_hook(restore)

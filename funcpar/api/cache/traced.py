"""One trace of a sharded function: the calls that it holds for, and how each gets its results and writes."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from funcpar._torch.interception import has_gradient_hooks
from funcpar.api.arguments import Arguments
from funcpar.api.autograd.links import linked
from funcpar.api.outline import builder, fresh
from funcpar.api.trees import named_leaves
from funcpar.capture import Captured
from funcpar.capture.state import CallWrites, Mismatch, State, subtrees_of
from funcpar.core.meta import Meta
from funcpar.runtime.donation import was_donated

_requires_grad = operator.attrgetter("requires_grad")
_ARGUMENTS = Mismatch("")
"""Stands for a difference in the arguments, which is no change of Python state."""


class Traced:
    def __init__(self, fn: Callable[..., Any], captured: Captured, arguments: Arguments) -> None:
        """Also gives the traced call's `arguments` their state."""
        self._fn, self.captured, self._argument_tree = fn, captured, arguments.tree
        self._give(arguments, captured.state.guard.unchecked())
        self._assumed = self._assumptions(arguments)
        self.traced_with_grad = any(x.requires_grad for x in arguments.inputs)

    def check(self, arguments: Arguments) -> Mismatch | None:
        """For arguments with the same key as the traced ones."""
        return self.check_state(arguments) if arguments.tree == self._argument_tree else _ARGUMENTS

    def check_state(self, arguments: Arguments) -> Mismatch | None:
        """Says what keeps the trace from holding. If nothing does, it gives `arguments` their state."""
        state = self.captured.state.guard.check([self._fn, *arguments.objects], arguments.tensors)
        if isinstance(state, Mismatch):
            return state
        self._give(arguments, state)
        return None if self._assumptions(arguments) == self._assumed else self._changed_tensor(arguments)

    def _give(self, arguments: Arguments, state: State) -> None:
        sources = zip(self.captured.state.sources, self.captured.hidden)
        arguments.state = state
        arguments.closed_over = [x if source is None else state.value(source) for source, x in sources]

    def _assumptions(self, arguments: Arguments) -> list[Any]:
        """What the trace relied on in its tensors, beyond the cache's key."""
        captured = self.captured
        found = [*arguments.closed_over, *map(arguments.state.value, captured.state.inspected)]
        tensors = [*found, *arguments.tensors]
        return [
            [(x.shape, x.dtype, x.device) for x in found],
            captured.reads_grad_flags and list(map(_requires_grad, tensors)),
            captured.reads_strides and [x.stride() for x in tensors],
            (captured.calls_autograd or captured.touches_gradients)
            and [(x.is_leaf and x.grad is None, has_gradient_hooks(x)) for x in tensors],
        ]

    def _changed_tensor(self, arguments: Arguments) -> Mismatch:
        state = self.captured.state
        forms = zip([*state.sources, *state.inspected], self._assumptions(arguments)[0], self._assumed[0])
        number = next((number for number, now, then in forms if now != then), None)
        return _ARGUMENTS if number is None else Mismatch(f"the shape of {state.guard.name_of(number)}")

    @cached_property
    def program_key(self) -> Hashable:
        """Equal for two traces that one plan serves, given that their arguments have the same names."""
        captured = self.captured
        return (
            (captured.graph.fingerprint, hash(captured.graph.strides), len(captured.hidden), captured.random),
            (
                captured.mutated,
                captured.tracked,
                captured.pullback,
                captured.differentiable,
                captured.refusal,
            ),
            (
                captured.stored,
                captured.state.stored_in_backward,
                tuple(isinstance(leaf, Meta) for leaf in captured.result_leaves),
            ),
        )

    @cached_property
    def _build(self) -> Callable[[Iterator[Any]], Any]:
        return builder(self.captured.result_tree)

    @cached_property
    def _result_names(self) -> list[str]:
        captured = self.captured
        named = named_leaves(self._build(iter(captured.result_leaves)), "result")
        return [name for name, leaf in named if isinstance(leaf, Meta)] + [x.name for x in captured.stored]

    def writes_for(self, arguments: Arguments) -> CallWrites | None:
        writes = self.captured.state.writes
        if not (writes.forward or writes.backward or writes.late_reads):
            return None
        passed = subtrees_of((arguments.args, arguments.kwargs)) if writes.uses_arguments else ()
        return CallWrites(writes, arguments.state, passed)

    def set_grad_flags(self, inputs: Sequence[Tensor], to: bool) -> None:
        """Sets `requires_grad` on the inputs on which the function sets it to this value."""
        for at, flag in self.captured.grad_flags:
            if flag == to and not was_donated(inputs[at]):
                inputs[at].requires_grad_(flag)

    def finish(self, writes: CallWrites | None, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        """Makes the function's writes and returns its result, given the tensors that the program computed."""
        captured = self.captured
        tensors = linked(captured.links, tensors, inputs, self._result_names, len(captured.stored))
        self.set_grad_flags(inputs, to=True)
        self.set_grad_flags(inputs, to=False)
        if writes:
            writes.forward([tensors[at] for at in captured.state.computed])
        found, leaves = iter(tensors), captured.result_leaves
        if len(tensors) - len(captured.stored) < len(leaves):
            return self._build(next(found) if isinstance(leaf, Meta) else fresh(leaf) for leaf in leaves)
        return self._build(found)

"""Holds what a trace wrote to Python state, so that each call can repeat it with its own objects and tensors.

A write names its target and its values by templates, which say where a call gets each of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar.capture.state import kinds
from funcpar.capture.state.changes import Edit, apply_edit
from funcpar.capture.state.guard import State
from funcpar.capture.state.kinds import ABSENT, ObjectKind
from funcpar.capture.state.late_reads import LateRead, LateReadCheck
from funcpar.core.symbols import SymbolValues
from funcpar.errors import CaptureError


class FixedValue(NamedTuple):
    """The template of an object that is the same in every call."""

    value: Any


class FromState(NamedTuple):
    """The template of an object that the call's guard has found, by its snapshot's number."""

    number: int


class FromArguments(NamedTuple):
    """The template of a tensor or a container among the call's arguments, by its index in `subtrees_of`."""

    position: int


class FromProgram(NamedTuple):
    """The template of a stored tensor that the program computes. Backward's are numbered after forward's."""

    number: int


class FromSizes(NamedTuple):
    """The template of a number, or as a tuple of a `torch.Size`, that may depend on symbolic sizes."""

    sizes: Any


@dataclass(eq=False)
class NewObject:
    """The template of an object that the function made, and that each call makes again."""

    create: Callable[..., Any]
    """Makes an empty object. For an object that cannot change, it takes a list of the values instead."""
    kind: ObjectKind
    items: list[tuple["Template", "Template"]] = field(default_factory=list)
    attributes: dict[str, "Template"] = field(default_factory=dict)


class AttributesOf(NamedTuple):
    """The template of another template's `__dict__`."""

    owner: FromArguments | NewObject | FromProgram


Template = FixedValue | FromState | FromArguments | FromProgram | FromSizes | NewObject | AttributesOf


class Write(NamedTuple):
    """One change to one object."""

    target: Template
    kind: ObjectKind
    edit: Edit
    items: list[tuple[Template, Template]]
    """The keys and values to put into the target."""


class BackwardWrite(NamedTuple):
    """A write of one item by a hook, which runs only if a gradient reaches it."""

    write: Write
    name: str
    tensor_numbers: range
    """The numbers of the program's tensors that the item holds."""
    may_have_read: bool
    """Whether the new value may depend on the old."""


class Writes(NamedTuple):
    """All writes of one trace."""

    forward: tuple[Write, ...] = ()
    backward: tuple[BackwardWrite, ...] = ()
    late_reads: tuple[LateRead, ...] = ()
    """The places that the backward pass reads, which must not change between it and forward."""
    uses_arguments: bool = False
    """Whether any template is a `FromArguments`."""
    changes_arguments: bool = False

    def without_draws(self) -> "Writes":
        """Leaves out the writes that advance random generators."""
        kept = tuple(write for write in self.forward if write.kind is not kinds.GENERATOR)
        return self._replace(forward=kept)


class CallWrites:
    """Makes the writes of one call: `forward` after its program, and `backward` after each backward pass."""

    def __init__(self, writes: Writes, state: State, passed: Sequence[Any], sizes: SymbolValues) -> None:
        """Prepares one call's writes. `passed` are its arguments' subtrees, if the writes use any."""
        self._writes = writes
        self._state = state
        self._passed = passed
        self._sizes = sizes
        self._forward_tensor_count = 0
        self._pending: list[tuple[BackwardWrite, Any]] = []
        """Each of backward's writes, with the value that was in its place just after forward."""

    def forward(self, computed: Sequence[Tensor]) -> None:
        """Makes forward's writes, given the stored tensors that the program has computed."""
        evaluator = _TemplateEvaluator(computed, self._state, self._passed, self._sizes)
        for write in self._writes.forward:
            evaluator.apply(write)
        for backward_write in self._writes.backward:
            write = evaluator.partly_evaluated(backward_write.write)
            self._pending.append((backward_write._replace(write=write), evaluator.value_replaced_by(write)))
        self._late_reads = LateReadCheck(self._writes.late_reads, self._state)
        self._forward_tensor_count = len(computed)
        # The call's autograd node keeps this object. The state has earlier calls' tensors, and their nodes.
        del self._state, self._passed

    def before_backward(self) -> None:
        """Raises if the captured backward pass no longer holds."""
        self._late_reads.raise_if_changed()

    def backward(self, computed: Sequence[Tensor | None], is_last: bool) -> None:
        """Makes the writes of the hooks that a gradient has reached.

        Args:
            computed: The tensors that hooks store, with None for those that no gradient has reached.
            is_last: Whether no further backward pass can follow.
        """
        tensors = [None] * self._forward_tensor_count + list(computed)
        evaluator = _TemplateEvaluator(tensors, State((), (), {}), (), self._sizes)
        pending = self._pending
        if is_last:
            self._pending = []
        for backward_write, after_forward in pending:
            if all(tensors[number] is None for number in backward_write.tensor_numbers):
                continue
            current = evaluator.value_replaced_by(backward_write.write)
            is_cleared = current is ABSENT or current is None
            if backward_write.may_have_read and current is not after_forward and not is_cleared:
                raise CaptureError(
                    f"A backward hook sets {backward_write.name}, which has changed since this call's "
                    "forward pass, when the hook was captured. Clear it before backward, or append to a list."
                )
            evaluator.apply(backward_write.write)


class _TemplateEvaluator:
    """Gives templates their values in one call."""

    def __init__(
        self, computed: Sequence[Tensor | None], state: State, passed: Sequence[Any], sizes: SymbolValues
    ) -> None:
        self._computed = computed
        self._sizes = sizes
        self._state = state
        self._passed = passed
        self._created: dict[NewObject, Any] = {}
        self._partly_evaluated: dict[NewObject, NewObject] = {}

    def apply(self, write: Write) -> None:
        contents = {self._evaluate(key): self._evaluate(value) for key, value in write.items}
        apply_edit(self._evaluate(write.target), write.kind, write.edit, contents)

    def value_replaced_by(self, write: Write) -> Any:
        """Returns what a write of one item would replace now."""
        if write.edit is Edit.EXTEND:
            return ABSENT
        [(key, _)] = write.items
        return write.kind.get(self._evaluate(write.target), self._evaluate(key), ABSENT)

    def partly_evaluated(self, write: Write) -> Write:
        """Fills in all of a backward write's values that exist once forward is done."""
        items = [(self._fill_in(key), self._fill_in(value)) for key, value in write.items]
        return write._replace(target=self._fill_in(write.target), items=items)

    def _fill_in(self, template: Template) -> Template:
        if isinstance(template, FromProgram):
            return template
        if not isinstance(template, NewObject) or template in self._created:
            return FixedValue(self._evaluate(template))
        if template not in self._partly_evaluated:
            filled = NewObject(template.create, template.kind)
            self._partly_evaluated[template] = filled  # This comes first, since an object may hold itself.
            filled.items = [(self._fill_in(key), self._fill_in(value)) for key, value in template.items]
            filled.attributes = {name: self._fill_in(value) for name, value in template.attributes.items()}
        return self._partly_evaluated[template]

    def _evaluate(self, template: Template) -> Any:
        match template:
            case FixedValue(value):
                return value
            case FromState(number):
                return self._state.value(number)
            case FromArguments(position):
                return self._passed[position]
            case FromProgram(number):
                return self._computed[number]
            case FromSizes(sizes):
                return (
                    torch.Size(self._sizes.fill(sizes)) if type(sizes) is tuple else self._sizes.fill(sizes)
                )
            case AttributesOf(owner):
                return vars(self._evaluate(owner))
        if template not in self._created:
            self._create(template)
        return self._created[template]

    def _create(self, template: NewObject) -> None:
        evaluate, kind = self._evaluate, template.kind
        if kind.fill is None and kind is not kinds.NOTHING:
            created = template.create([evaluate(value) for _, value in template.items])
        else:
            created = template.create()
        self._created[template] = created  # This comes before filling it, since an object may hold itself.
        if kind.fill:
            kind.fill(created, {evaluate(key): evaluate(value) for key, value in template.items})
        for name, value in template.attributes.items():
            vars(created)[name] = evaluate(value)

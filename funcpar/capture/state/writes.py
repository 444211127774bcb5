"""What a trace wrote to Python state, in a form that each call repeats with its own objects and tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from funcpar.capture.state import kinds
from funcpar.capture.state.changes import Edit, make
from funcpar.capture.state.guard import State
from funcpar.capture.state.kinds import ABSENT, Kind
from funcpar.capture.state.late import LateCheck, LateRead
from funcpar.errors import CaptureError


class Fixed(NamedTuple):
    """The same object in every call."""

    value: Any


class Found(NamedTuple):
    """An object of the call's state, by the number of its node."""

    number: int


class Passed(NamedTuple):
    """A tensor or a container of the call's arguments, by its position among their subtrees."""

    position: int


class Computed(NamedTuple):
    """A tensor that the program computes. Backward's are numbered after forward's."""

    number: int


@dataclass(eq=False)
class New:
    """An object that the function made, and that each call makes again."""

    create: Callable[..., Any]
    """Makes an empty object, or takes the values if the object cannot change."""
    kind: Kind
    items: list[tuple["Template", "Template"]] = field(default_factory=list)
    attributes: dict[str, "Template"] = field(default_factory=dict)


class AttributesOf(NamedTuple):
    owner: Passed | New | Computed


Template = Fixed | Found | Passed | Computed | New | AttributesOf
"""Says how a call gets one value."""


class Write(NamedTuple):
    target: Template
    kind: Kind
    edit: Edit
    items: list[tuple[Template, Template]]


class BackwardWrite(NamedTuple):
    """A write of one item, by a hook that runs only if a gradient reaches it."""

    write: Write
    name: str
    computed: range
    """The numbers of the tensors in it."""
    may_have_read: bool
    """Whether the new value may depend on the old."""


class Writes(NamedTuple):
    forward: tuple[Write, ...] = ()
    backward: tuple[BackwardWrite, ...] = ()
    late_reads: tuple[LateRead, ...] = ()
    uses_arguments: bool = False
    changes_arguments: bool = False

    def without_draws(self) -> "Writes":
        return self._replace(forward=tuple(each for each in self.forward if each.kind is not kinds.GENERATOR))


class CallWrites:
    """Makes one call's writes."""

    def __init__(self, writes: Writes, state: State, passed: Sequence[Any]) -> None:
        """`passed` are the subtrees of the call's arguments, which only matter if it `uses_arguments`."""
        self._writes, self._state, self._passed = writes, state, passed
        self._computed_by_forward = 0
        self._pending: list[tuple[BackwardWrite, Any]] = []
        """Each of backward's writes, with what it would have replaced after forward."""

    def forward(self, computed: Sequence[Tensor]) -> None:
        builder = _Builder(computed, self._state, self._passed)
        for write in self._writes.forward:
            builder.make(write)
        for each in self._writes.backward:
            write = builder.bound(each.write)
            self._pending.append((each._replace(write=write), builder.replaced_by(write)))
        self._late_check = LateCheck(self._writes.late_reads, self._state)
        # The call's autograd node keeps this object. The state has earlier calls' tensors, and their nodes.
        del self._state, self._passed
        self._computed_by_forward = len(computed)

    def before_backward(self) -> None:
        """Raises if the captured backward pass no longer holds."""
        self._late_check()

    def backward(self, computed: Sequence[Tensor | None], is_last: bool) -> None:
        """A tensor is None if no gradient has reached it."""
        tensors = [*[None] * self._computed_by_forward, *computed]
        builder, pending = _Builder(tensors, State((), (), {}), ()), self._pending
        if is_last:
            self._pending = []
        for each, earlier in pending:
            if all(tensors[number] is None for number in each.computed):
                continue
            now = builder.replaced_by(each.write)
            if each.may_have_read and not (now is earlier or now is ABSENT or now is None):
                raise CaptureError(
                    f"A backward hook sets {each.name}, which has changed since this call's forward pass, "
                    "when the hook was captured. Clear it before backward, or append to a list."
                )
            builder.make(each.write)


class _Builder:
    """Gives templates their values in one call."""

    def __init__(self, computed: Sequence[Tensor | None], state: State, passed: Sequence[Any]) -> None:
        self._computed, self._state, self._passed = computed, state, passed
        self._made: dict[New, Any] = {}
        self._bound: dict[New, New] = {}

    def make(self, write: Write) -> None:
        contents = {self._build(key): self._build(value) for key, value in write.items}
        make(self._build(write.target), write.kind, write.edit, contents)

    def replaced_by(self, write: Write) -> Any:
        """For a write of one item."""
        target, kind, edit, ((key, _),) = write
        return ABSENT if edit is Edit.EXTEND else kind.get(self._build(target), self._build(key), ABSENT)

    def bound(self, write: Write) -> Write:
        """The write with all values filled in that exist by now."""
        items = [(self._bind(key), self._bind(value)) for key, value in write.items]
        return write._replace(target=self._bind(write.target), items=items)

    def _bind(self, template: Template) -> Template:
        if isinstance(template, Computed):
            return template
        if not isinstance(template, New) or template in self._made:
            return Fixed(self._build(template))
        if template not in self._bound:
            bound = self._bound[template] = New(template.create, template.kind)
            bound.items = [(self._bind(key), self._bind(value)) for key, value in template.items]
            bound.attributes = {name: self._bind(value) for name, value in template.attributes.items()}
        return self._bound[template]

    def _build(self, template: Template) -> Any:
        match template:
            case Fixed(value):
                return value
            case Found(number):
                return self._state.value(number)
            case Passed(position):
                return self._passed[position]
            case Computed(number):
                return self._computed[number]
            case AttributesOf(owner):
                return vars(self._build(owner))
        return self._made[template] if template in self._made else self._create(template)

    def _create(self, template: New) -> Any:
        build, kind = self._build, template.kind
        if kind.fill is None and kind is not kinds.NOTHING:
            made = self._made[template] = template.create([build(value) for _, value in template.items])
        else:
            made = self._made[template] = template.create()  # before what it holds, which may be itself
            if kind.fill:
                kind.fill(made, {build(key): build(value) for key, value in template.items})
        for name, value in template.attributes.items():
            vars(made)[name] = build(value)
        return made

"""Turns the changes that a trace has made to Python state into writes that any call can repeat."""

import dataclasses
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from funcpar.capture.state import kinds
from funcpar.capture.state.arguments import ArgumentCopies
from funcpar.capture.state.changes import Change, Edit, change_of, itemised
from funcpar.capture.state.frameworks import is_framework_module
from funcpar.capture.state.kinds import ABSENT, Kind, is_constant
from funcpar.capture.state.late import LateRead
from funcpar.capture.state.marks import marks_of
from funcpar.capture.state.nodes import Node, name_of
from funcpar.capture.state.reached import Reached
from funcpar.capture.state.writes import (
    AttributesOf,
    BackwardWrite,
    Computed,
    Fixed,
    Found,
    New,
    Passed,
    Template,
    Write,
    Writes,
)
from funcpar.errors import CaptureError


class Stored(NamedTuple):
    """A tensor that the function has computed and left in Python state."""

    tensor: Tensor
    name: str
    replaces: Any
    """What was in that place before."""


class Describer:
    def __init__(
        self, reached: Reached, copies: ArgumentCopies, original: Callable[[Tensor], Tensor | None]
    ) -> None:
        self._reached, self._copies, self._original = reached, copies, original
        self._positions = {id(x): at for at, x in enumerate(copies.subtrees) if not is_constant(x)}
        self._templates: dict[int, tuple[Any, Template]] = {}
        """By `id`, beside the object, lest that be reused."""
        self._stored: list[Stored] = []
        self._tensors_met = 0
        self._writes = Writes()
        self._after_forward: dict[Node, Node] = {}
        """New snapshots of the objects that forward has changed."""
        self._new_objects: list[tuple[Template, Node]] = []
        self._handles: list[LateRead] = []
        """For each hook whose handle the function has stored, where it shows that the hook is still there."""
        self.unrepeatable: str | None = None
        """The name of a new object that cannot be made again, so that the writes serve one call only."""

    def forward(self, changes: Sequence[Change], returned: Sequence[Tensor]) -> list[Stored]:
        writes = [self._write(Found(change.node.number), change) for change in changes]
        for position, change in self._copies.changes(self._reached.by_id):
            target = Passed(position)
            writes.append(self._write(target if change.node.prefix is None else AttributesOf(target), change))
            self._writes = self._writes._replace(uses_arguments=True, changes_arguments=True)
        writes += self._marks([*returned, *(each.tensor for each in self._stored)])
        self._writes = self._writes._replace(forward=tuple(writes))
        for node, _, _ in changes:
            now = node.kind.contents(node.value)
            self._after_forward[node] = dataclasses.replace(node, before=now, assigned=set())
        return list(self._stored)

    def _marks(self, tensors: Sequence[Tensor]) -> Iterator[Write]:
        """The attributes that the function has put on tensors that it computed."""
        for x in tensors:
            if self._original(x) is None and (marks := marks_of(x)):
                node = Node(vars(x), "a result", kinds.DICT, prefix="a result's ")
                target = AttributesOf(self._computed(x, node.name, ABSENT))
                yield self._write(target, Change(node, Edit.UPDATE, marks))

    def backward(self) -> list[Stored]:
        first, writes, changes = len(self._stored), [], list(self._changes_in_backward())
        changed = {(change.node.number, key) for _, change in changes for key in change.contents}
        filled = {change.node.number for _, change in changes if change.node.prefix is None}
        late_reads = tuple(
            LateRead(node.kind.get, node.number, key, name_of(node, key))
            for node, key in self._reached.recent_reads
            if (node.number, key) not in changed and node.number not in filled and not node.is_hooks
        )
        for target, change in changes:
            (key,), start = change.contents, len(self._stored)
            self._templates.clear()  # each write gets tensors of its own, which show whether its hook ran
            write, name = self._write(target, change), _name_of_item(change, key)
            if len(self._stored) == start:
                raise CaptureError(
                    f"A hook or a custom backward changes {name}, but a backward pass can store only "
                    "tensors that it computes. Do that after backward()."
                )
            may_have_read = change.node.is_whole or key in change.node.read
            writes.append(BackwardWrite(write, name, range(start, len(self._stored)), may_have_read))
        self._writes = self._writes._replace(backward=tuple(writes), late_reads=(*late_reads, *self._handles))
        return self._stored[first:]

    def writes(self, with_backward: bool) -> Writes:
        return self._writes if with_backward else self._writes._replace(backward=(), late_reads=())

    def _changes_in_backward(self) -> Iterator[tuple[Template, Change]]:
        """One for each item, since the rest of its container may change between forward and backward."""
        found: list[tuple[Template, Node]] = []
        for node in self._reached.nodes:
            snapshot = self._after_forward.get(node, node)
            snapshot.is_whole, snapshot.is_appended_to = node.is_whole, node.is_appended_to
            found.append((Found(node.number), snapshot))
        for target, node in found + self._new_objects:
            if change := change_of(node, self._reached.names):
                yield from ((target, each) for each in itemised(change))

    def _write(self, target: Template, change: Change) -> Write:
        node, items = change.node, []
        for key, value in change.contents.items():
            name = _name_of_item(change, key)
            replaces = ABSENT if change.edit is Edit.EXTEND else node.before.get(key, ABSENT)
            items.append((self._template(key, name), self._template(value, name, replaces)))
        return Write(target, node.kind, change.edit, items)

    def _template(self, value: Any, name: str, replaces: Any = ABSENT) -> Template:
        if is_constant(value):
            return Fixed(value)
        if isinstance(value, Tensor):
            self._tensors_met += 1
            if (original := self._original(value)) is None:
                return self._computed(value, name, replaces)
            value = original
        if id(value) in self._reached.by_id:
            return Found(self._reached.by_id[id(value)].number)
        if id(value) in self._positions:
            self._writes = self._writes._replace(uses_arguments=True)
            return Passed(self._positions[id(value)])
        if isinstance(value, Tensor | type | types.ModuleType):
            return Fixed(value)
        return self._templates[id(value)][1] if id(value) in self._templates else self._new(value, name)

    def _computed(self, x: Tensor, name: str, replaces: Any) -> Any:
        if id(x) not in self._templates:
            self._templates[id(x)] = x, Computed(len(self._stored))
            self._stored.append(Stored(x, name, replaces))
        return self._templates[id(x)][1]

    def _new(self, value: Any, name: str) -> Template:
        kind, attributes = kinds.kind_of(value), kinds.attributes_of(value)
        node = Node(value, name, kind, kind.contents(value), is_whole=True)
        create, met = _creator(value, kind), self._tensors_met
        template = New(create or object, kind)
        self._templates[id(value)] = value, template
        for key, item in node.before.items():
            template.items.append((self._template(key, name), self._template(item, name_of(node, key))))
        for key, item in (attributes or {}).items():
            template.attributes[key] = self._template(item, f"{name}.{key}")
        holds_tensors = self._tensors_met > met
        if create and (holds_tensors or _is_surely_new(value)):
            self._new_objects.append((template, node))
            if attributes is not None:
                its_dict = Node(
                    attributes, name, kinds.DICT, dict(attributes), is_whole=True, prefix=f"{name}."
                )
                self._new_objects.append((AttributesOf(template), its_dict))
            return template
        if type(value) is RemovableHandle and (hooks := value.hooks_dict_ref()) is not None:
            holder = self._reached.root(hooks, name).number
            self._handles.append(LateRead(kinds.DICT.get, holder, value.id, f"the hook of {name}"))
        elif holds_tensors:
            raise CaptureError(
                f"The function stores a {type(value).__name__} in {name}, and that holds a tensor which "
                "no call could replace with its own. Store the tensor itself, or make the object outside."
            )
        self.unrepeatable = name
        self._templates[id(value)] = value, Fixed(value)
        return Fixed(value)


def _name_of_item(change: Change, key: Any) -> str:
    return f"{change.node.name}[...]" if change.edit is Edit.EXTEND else name_of(change.node, key)


def _creator(value: Any, kind: Kind) -> Callable[..., Any] | None:
    cls: Any = type(value)
    if kind is kinds.TUPLE:
        return cls if hasattr(cls, "n_fields") else functools.partial(tuple.__new__, cls)
    if cls is weakref.ref:
        return lambda values: weakref.ref(values[0] if values[0] is not None else set())
    if cls is types.MethodType:
        return lambda values: types.MethodType(*values)
    if cls is deque:
        return functools.partial(deque, maxlen=value.maxlen)
    if cls is defaultdict:
        return functools.partial(defaultdict, value.default_factory)
    if kinds.has_hidden_state(cls) or (kind.fill is None and kind is not kinds.NOTHING):
        return None
    base: Any = next(each for each in (OrderedDict, dict, list, set, object) if issubclass(cls, each))
    return cls if cls is types.SimpleNamespace else functools.partial(base.__new__, cls)


def _is_surely_new(value: Any) -> bool:
    """An object that the trace has not reached is new, unless a framework handed it out."""
    cls = type(value)
    is_container = kinds.kind_of(value).outline is not None
    plain = (types.SimpleNamespace, weakref.ref, types.MethodType)
    return is_container or cls in plain or not is_framework_module(cls.__module__)

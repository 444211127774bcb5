"""What a trace wrote to Python state, in a form that each call repeats with its own objects and tensors."""

import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from funcpar.capture.state import kinds
from funcpar.capture.state.changes import Change, Edit, make
from funcpar.capture.state.guard import State
from funcpar.capture.state.kinds import ABSENT, Kind, is_constant
from funcpar.capture.state.reached import Node, name_of
from funcpar.errors import CaptureError


class _Fixed(NamedTuple):
    """The same object in every call."""

    value: Any


class _Found(NamedTuple):
    """An object of the call's state, by the number of its node."""

    number: int


class _Passed(NamedTuple):
    """A tensor or a container of the call's arguments, by its position among their subtrees."""

    position: int


class _Computed(NamedTuple):
    """A tensor that the program computes."""

    number: int


@dataclass(eq=False)
class _New:
    """An object that the function made, and that each call makes again."""

    create: Callable[..., Any]
    """Makes an empty object, or takes the values if the object cannot change."""
    kind: Kind
    items: list[tuple["_Template", "_Template"]] = field(default_factory=list)
    attributes: "_Template | None" = None


class _AttributesOf(NamedTuple):
    owner: _Passed


_Template = _Fixed | _Found | _Passed | _Computed | _New | _AttributesOf


class _Write(NamedTuple):
    target: _Template
    kind: Kind
    edit: Edit
    items: list[tuple[_Template, _Template]]


@dataclass(frozen=True)
class Writes:
    writes: tuple[_Write, ...] = ()
    uses_arguments: bool = False
    changes_arguments: bool = False

    def __bool__(self) -> bool:
        return bool(self.writes)

    def repeat(self, state: State, passed: Sequence[Any], computed: Sequence[Tensor]) -> None:
        """`passed` are the subtrees of the call's arguments, which only matter if it `uses_arguments`."""
        build = _Builder(state, passed, computed).build
        for write in self.writes:
            contents = {build(key): build(value) for key, value in write.items}
            make(build(write.target), write.kind, write.edit, contents)

    def without_draws(self) -> "Writes":
        return replace(self, writes=tuple(each for each in self.writes if each.kind is not kinds.GENERATOR))


class _Builder:
    def __init__(self, state: State, passed: Sequence[Any], computed: Sequence[Tensor]) -> None:
        self._state, self._passed, self._computed = state, passed, computed
        self._made: dict[_New, Any] = {}

    def build(self, template: _Template) -> Any:
        match template:
            case _Fixed(value):
                return value
            case _Found(number):
                return self._state.value(number)
            case _Passed(position):
                return self._passed[position]
            case _Computed(number):
                return self._computed[number]
            case _AttributesOf(owner):
                return vars(self.build(owner))
        return self._made[template] if template in self._made else self._make(template)

    def _make(self, template: _New) -> Any:
        if template.kind.fill is None and template.kind is not kinds.NOTHING:
            made = self._made[template] = template.create([self.build(value) for _, value in template.items])
        else:
            made = self._made[template] = template.create()  # first, as it may hold itself
            if template.kind.fill:
                template.kind.fill(
                    made, {self.build(key): self.build(value) for key, value in template.items}
                )
        if template.attributes is not None:
            vars(made).update(self.build(template.attributes))
        return made


class Stored(NamedTuple):
    """A traced tensor that the function has left in Python state."""

    tensor: Tensor
    name: str
    replaces: Any
    """What was in that place before."""


class Describer:
    """Turns a trace's changes into `Writes`."""

    def __init__(
        self, found: Mapping[int, Node], passed: Sequence[Any], original: Callable[[Tensor], Tensor | None]
    ) -> None:
        """`original` gives the input that a tensor is or stands for, and None for one that was computed."""
        self._found, self._original = found, original
        self._positions = {id(x): at for at, x in enumerate(passed) if not is_constant(x)}
        self._templates: dict[int, _Template] = {}
        self._uses_arguments = False
        self._tensors_met = 0
        self.stored: list[Stored] = []
        self.unrepeatable: str | None = None
        """The name of a new object that cannot be made again, so that the writes serve one call only."""

    def describe(self, changes: Sequence[Change], of_arguments: Sequence[tuple[int, Change]]) -> Writes:
        writes = [self._write(_Found(change.node.number), change) for change in changes]
        for position, change in of_arguments:
            target = _Passed(position)
            writes.append(
                self._write(target if change.node.prefix is None else _AttributesOf(target), change)
            )
        return Writes(tuple(writes), self._uses_arguments or bool(of_arguments), bool(of_arguments))

    def _write(self, target: _Template, change: Change) -> _Write:
        node, items = change.node, []
        for key, value in change.contents.items():
            is_appended = change.edit is Edit.EXTEND
            name = f"{node.name}[...]" if is_appended else name_of(node, key)
            replaces = ABSENT if is_appended else node.before.get(key, ABSENT)
            items.append((self._template(key, name), self._template(value, name, replaces)))
        return _Write(target, node.kind, change.edit, items)

    def _template(self, value: Any, name: str, replaces: Any = ABSENT) -> _Template:
        if is_constant(value):
            return _Fixed(value)
        if isinstance(value, Tensor):
            self._tensors_met += 1
            if (original := self._original(value)) is None:
                return self._computed(value, name, replaces)
            value = original
        if id(value) in self._found:
            return _Found(self._found[id(value)].number)
        if id(value) in self._positions:
            self._uses_arguments = True
            return _Passed(self._positions[id(value)])
        if isinstance(value, Tensor | type | types.ModuleType):
            return _Fixed(value)
        return self._templates.get(id(value)) or self._new(value, name)

    def _computed(self, x: Tensor, name: str, replaces: Any) -> _Template:
        if id(x) not in self._templates:
            self._templates[id(x)] = _Computed(len(self.stored))
            self.stored.append(Stored(x, name, replaces))
        return self._templates[id(x)]

    def _new(self, value: Any, name: str) -> _Template:
        node = Node(value, name, kinds.kind_of(value))
        create, met = _creator(value, node.kind), self._tensors_met
        template = self._templates[id(value)] = _New(create or object, node.kind)
        for key, item in node.kind.contents(value).items():
            template.items.append((self._template(key, name), self._template(item, name_of(node, key))))
        if attributes := kinds.attributes_of(value):
            template.attributes = _New(dict, kinds.DICT)
            for key, item in attributes.items():
                template.attributes.items.append((_Fixed(key), self._template(item, f"{name}.{key}")))
        holds_tensors = self._tensors_met > met
        if create and (holds_tensors or _is_surely_new(value)):
            return template
        if holds_tensors:
            raise CaptureError(
                f"The function stores a {type(value).__name__} in {name}, and that holds a tensor which "
                "no call could replace with its own. Store the tensor itself, or make the object outside."
            )
        self.unrepeatable = name
        self._templates[id(value)] = _Fixed(value)
        return _Fixed(value)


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
    return is_container or cls in plain or not kinds.is_framework_module(cls.__module__)

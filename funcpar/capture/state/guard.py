"""Checks that a call finds the Python state that a trace read, or state that holds the same.

Nearly always every object is still the very same one, and a few loops in C show that. An object that was
replaced is compared with the old one, part by part, and then takes its place. Tensors are fetched anew.
"""

import functools
import itertools
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funcpar.capture.state import kinds
from funcpar.capture.state.kinds import ABSENT, is_constant, same_constant
from funcpar.capture.state.marks import MarkCheck
from funcpar.capture.state.nodes import Node
from funcpar.capture.state.reached import CachedFunction

_IMMUTABLE = (tuple, frozenset, types.MethodType, types.BuiltinMethodType, property)
_SELDOM_WITH_ATTRIBUTES = (OrderedDict, types.FunctionType)


class State(NamedTuple):
    """What one call found in the places that the trace read."""

    objects: Sequence[Any]
    tensors: Sequence[Tensor]
    tensor_positions: Mapping[int, int]
    """For the nodes that are among `tensors`, and not among `objects`."""

    def value(self, number: int) -> Any:
        """What stands in the place of the node with this number."""
        position = self.tensor_positions.get(number)
        return self.objects[number] if position is None else self.tensors[position]


class Mismatch(NamedTuple):
    name: str
    """Of what has changed."""


class _Slot(NamedTuple):
    """A place that the trace read: `get(objects[holder], key, ABSENT)` gave `objects[found]`."""

    get: Callable[[Any, Any, Any], Any]
    holder: int
    key: Any
    found: int
    name: str


class _Outline(NamedTuple):
    """`measure(objects[holder])` gave `expected`: a class, a length or the keys."""

    measure: Callable[[Any], Any]
    holder: int
    expected: Any
    name: str

    @property
    def is_empty(self) -> bool:
        return self.measure is len and not self.expected


_ARE_DISJOINT: Any = type({}.keys()).isdisjoint


class _Reader:
    """Reads many slots, in one loop of C for each run of them that has the same `get`."""

    def __init__(self, slots: Sequence[_Slot], objects: Sequence[Any]) -> None:
        runs = [(get, list(run)) for get, run in itertools.groupby(slots, lambda slot: slot.get)]
        self._runs: list[tuple[Callable[..., Any], list[Any], list[Any]]] = []
        for get, run in runs:
            holders = [objects[each.holder] for each in run]
            if get is kinds.CLASS.get:  # the same, without a call into Python
                get, holders = types.MappingProxyType.get, list(map(vars, holders))
            self._runs.append((get, holders, [each.key for each in run]))

    def __call__(self) -> Iterator[Any]:
        absent = itertools.repeat(ABSENT)
        return itertools.chain.from_iterable(
            map(get, holders, keys, absent) for get, holders, keys in self._runs
        )


class _Survey:
    """Checks what the trace relied on beside the values in slots: outlines, and keys that it missed."""

    def __init__(
        self, outlines: Sequence[_Outline], missed: dict[int, dict[Any, str]], objects: Sequence[Any]
    ) -> None:
        self._outlines, self._missed, self._objects = outlines, missed, objects
        self._empty = [objects[each.holder] for each in outlines if each.is_empty]
        by_measure: dict[Callable[[Any], Any], list[_Outline]] = {}
        for each in outlines:
            if not each.is_empty:
                by_measure.setdefault(each.measure, []).append(each)
        self._measured = [
            (measure, [objects[each.holder] for each in run], [each.expected for each in run])
            for measure, run in by_measure.items()
        ]
        self._key_views = [dict.keys(objects[holder]) for holder in missed]
        self._missed_keys = [tuple(keys) for keys in missed.values()]

    def mismatch(self) -> Mismatch | None:
        if (
            not any(self._empty)
            and all(map(_ARE_DISJOINT, self._key_views, self._missed_keys))
            and all(list(map(measure, holders)) == expected for measure, holders, expected in self._measured)
        ):
            return None
        objects = self._objects
        names = [each.name for each in self._outlines if each.measure(objects[each.holder]) != each.expected]
        names += [
            name
            for holder, keys in self._missed.items()
            for key, name in keys.items()
            if key in objects[holder]
        ]
        return Mismatch(names[0])


class Guard:
    def __init__(self, nodes: Sequence[Node], names: frozenset[str], given: Sequence[Tensor]) -> None:
        """The trace's changes must have been undone.

        Args:
            nodes: Those of `Reached`.
            names: All that the function's code may use as attributes.
            given: The tensors among the arguments.
        """
        self._names = names
        self._tensor_positions: dict[int, int] = {}
        """For the node of each tensor that is fetched anew, the first of its slots."""
        self._objects = [node.value for node in nodes]
        self._is_pinned = [node.is_pinned or isinstance(node.value, Tensor) for node in nodes]
        self._slots: list[_Slot] = []
        self._tensor_slots: list[_Slot] = []
        self._outlines: list[_Outline] = []
        self._missed: dict[int, dict[Any, str]] = {}
        """For each dict, the keys that the trace looked for in vain, with their names."""
        for node in nodes:
            if not _is_fetched(node) and not is_constant(node.value):
                self._add(node)
        for number in self._tensor_positions:
            self._objects[number] = None  # a guard must not keep a tensor alive
        self._distinct = [
            node.number
            for node in nodes
            if not (_is_fetched(node) or is_constant(node.value) or type(node.value) is tuple)
        ]
        self._slots.sort(key=lambda slot: id(slot.get))
        self._changeable = [
            slot for slot in self._slots if type(self._objects[slot.holder]) not in _IMMUTABLE
        ]
        """The others have to be read only if their holder is replaced."""
        self._slots_of: dict[int, list[_Slot]] = {}
        for slot in self._slots:
            self._slots_of.setdefault(slot.holder, []).append(slot)
        self._first_slots = [slot.found for slot in self._tensor_slots]
        self._roots, self._given_attributes = self._objects[:2]
        self._reads_given_attributes = bool(nodes[1].read)
        self._pinned_tensors = [x for x in self._objects if isinstance(x, Tensor)]
        self._adopt(self._objects)
        self._marks = MarkCheck(names, [*given, *self._read_tensors(), *self._pinned_tensors])

    def _add(self, node: Node) -> None:
        number = node.number
        places = [(node.kind.get, key, found) for key, found in node.read.items()]
        if node.is_hooks and node.is_whole:
            places = [(_hook_at, at, found) for at, found in enumerate(node.read.values())]
        if node.attributes and (node.attributes.read or type(node.value) not in _SELDOM_WITH_ATTRIBUTES):
            places.append((getattr, "__dict__", node.attributes))
            self._outlines.append(_Outline(type, number, type(node.value), f"the class of {node.name}"))
        for get, key, found in places:
            slot = _Slot(get, number, key, found.number, found.name)
            if (now := get(node.value, key, ABSENT)) is not found.value:
                # Capture's own patches of PyTorch were in place when the snapshot was taken.
                self._slots.append(slot._replace(found=len(self._objects)))
                self._objects.append(now)
                self._is_pinned.append(True)
            elif now is ABSENT and node.kind is kinds.DICT:
                self._missed.setdefault(number, {})[key] = found.name
            elif _is_fetched(found):
                first = self._tensor_positions.setdefault(found.number, len(self._tensor_slots))
                self._tensor_slots.append(slot._replace(found=first))
            else:
                self._slots.append(slot)
        if node.is_whole and (measure := _measure_for(node)):
            self._outlines.append(_Outline(measure, number, measure(node.value), node.name))
        if node.kind is kinds.CLASS and not node.is_frameworks:  # a new method hides the one that it inherits
            self._outlines.append(_Outline(self._defined, number, self._defined(node.value), node.name))
        if isinstance(node.value, CachedFunction):
            is_uncleared = functools.partial(_remembers, node.value.cache_info().currsize)
            self._outlines.append(_Outline(is_uncleared, number, True, f"the cache of {node.name}"))

    def _defined(self, cls: type) -> frozenset[str]:
        return self._names.intersection(vars(cls))

    def _adopt(self, objects: list[Any]) -> None:
        self._objects = objects
        self._read_slots = _Reader(self._changeable, objects)
        self._read_tensors = _Reader(self._tensor_slots, objects)
        self._expected = [objects[slot.found] for slot in self._changeable]
        self._survey = _Survey(self._outlines, self._missed, objects)

    def check(self, roots: Sequence[Any], given: Sequence[Tensor]) -> State | Mismatch:
        """`roots` are the function and those of its arguments that are neither tensors nor constants."""
        self._roots[:] = roots
        self._given_attributes[:] = map(vars, given) if self._reads_given_attributes else ()
        if not all(map(operator.is_, self._read_slots(), self._expected)) and (mismatch := self._follow()):
            return mismatch
        if mismatch := self._survey.mismatch():
            return mismatch
        tensors = list(self._read_tensors())
        if mismatch := self._check_tensors(tensors):
            return mismatch
        if name := self._marks.difference([*given, *tensors, *self._pinned_tensors]):
            return Mismatch(name)
        return State(self._objects, tensors, self._tensor_positions)

    def name_of(self, number: int) -> str:
        """For a tensor's node."""
        position = self._tensor_positions.get(number)
        return "a tensor" if position is None else self._tensor_slots[position].name

    def unchecked(self) -> State:
        """The state for the very call that was traced."""
        return State(self._objects, list(self._read_tensors()), self._tensor_positions)

    def _check_tensors(self, tensors: list[Any]) -> Mismatch | None:
        """They must be tensors, and those that were one must be one, and no others."""
        if (
            all(issubclass(cls, Tensor) for cls in set(map(type, tensors)))
            and len(set(map(id, tensors))) == len(self._tensor_positions)
            and all(map(operator.is_, tensors, map(tensors.__getitem__, self._first_slots)))
        ):
            return None
        first: dict[int, int] = {}
        return next(
            Mismatch(slot.name)
            for at, (x, slot) in enumerate(zip(tensors, self._tensor_slots))
            if not isinstance(x, Tensor) or first.setdefault(id(x), at) != slot.found
        )

    def _follow(self) -> Mismatch | None:
        """Puts the objects that have replaced others in their places, if they hold the same."""
        changed = list(
            itertools.compress(self._changeable, map(operator.is_not, self._read_slots(), self._expected))
        )
        objects, replaced = list(self._objects), dict[int, str]()
        changed.sort(key=lambda slot: slot.holder, reverse=True)  # holders before what they hold
        while changed:
            slot = changed.pop()
            old, new = objects[slot.found], slot.get(objects[slot.holder], slot.key, ABSENT)
            if new is old or (is_constant(old) and same_constant(old, new)):
                continue
            if is_constant(old) or self._is_pinned[slot.found] or slot.found in replaced:
                return Mismatch(slot.name)
            if type(new) is not type(old) or not _same_globals(old, new):
                return Mismatch(slot.name)
            objects[slot.found], replaced[slot.found] = new, slot.name
            changed += self._slots_of.get(slot.found, ())
        if not replaced:
            return None
        # An object that two places shared must still be shared, and no two may have become one.
        for slot in self._slots:
            if (
                slot.found in replaced
                and slot.get(objects[slot.holder], slot.key, ABSENT) is not objects[slot.found]
            ):
                return Mismatch(slot.name)
        if len(set(map(id, map(objects.__getitem__, self._distinct)))) < len(self._distinct):
            return Mismatch(next(iter(replaced.values())))
        self._adopt(objects)
        return None


def _is_fetched(node: Node) -> bool:
    """Whether it is a tensor in whose place any other may stand."""
    if not isinstance(node.value, Tensor) or node.is_pinned:
        return False
    return not (node.attributes and node.attributes.read)


def _same_globals(old: Any, new: Any) -> bool:
    return kinds.kind_of(old) is not kinds.FUNCTION or old.__globals__ is new.__globals__


def _remembers(count: int, cached_function: Any) -> bool:
    return cached_function.cache_info().currsize >= count


def _hook_at(hooks: dict[int, Any], at: int, default: Any) -> Any:
    return next(itertools.islice(hooks.values(), at, None), default)


def _key_ids(mapping: Any) -> tuple[Any, ...]:
    return tuple(key if is_constant(key) or type(key) is tuple else id(key) for key in mapping)


def _measure_for(node: Node) -> Callable[[Any], Any] | None:
    if node.kind.outline is not tuple:
        return node.kind.outline
    if node.is_hooks or not node.value:
        return len
    return tuple if all(map(is_constant, node.value)) else _key_ids  # `==` of tensors is no answer

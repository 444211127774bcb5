"""Lists the facts about an object, beside the values in it, that a guard checks: its class, its length.

To guard one more, write a function that returns a `Property` for the snapshots that have it, and add the
function to `PROPERTY_RULES`.
"""

import functools
import operator
import types
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from funcpar.capture.state import kinds
from funcpar.capture.state.constants import is_constant
from funcpar.capture.state.hooks import distinct_hooks
from funcpar.capture.state.reads import CachedFunction
from funcpar.capture.state.slots import attributes_matter
from funcpar.capture.state.snapshot import Snapshot


class Property(NamedTuple):
    """Says that `measure(object)` must stay equal to `expected`. The object goes by its snapshot's number."""

    measure: Callable[[Any], Any]
    """This runs in every call, so a built-in function is best."""
    holder: int
    expected: Any
    name: str
    """What to call the fact in the warning "The function reads ..., which keeps changing"."""


def _unchanged(measure: Callable[[Any], Any], snapshot: Snapshot, name: str) -> Property:
    return Property(measure, snapshot.number, measure(snapshot.value), name)


def _same_class(snapshot: Snapshot, names: frozenset[str]) -> Property | None:
    """An instance keeps its class, which `parametrize` and others assign."""
    if not attributes_matter(snapshot):
        return None
    return _unchanged(type, snapshot, f"the class of {snapshot.name}")


def _same_structure(snapshot: Snapshot, names: frozenset[str]) -> Property | None:
    """A container that was read whole keeps its keys, its length or its shape."""
    measure = snapshot.kind.structure
    if not snapshot.is_fully_read or measure is None:
        return None
    if measure is tuple:  # It lists a mapping's keys.
        if not snapshot.value:
            measure = len
        elif snapshot.is_hook_table:
            measure = _count_hooks
        elif not all(map(is_constant, snapshot.value)):
            measure = _key_identities
    return _unchanged(measure, snapshot, snapshot.name)


def _count_hooks(table: dict[int, Any]) -> int:
    return len(distinct_hooks(table))


def _key_identities(mapping: Any) -> tuple[Any, ...]:
    """Lists a mapping's keys so that `==` compares objects by identity. On tensors it gives no answer."""
    return tuple(key if is_constant(key) or type(key) is tuple else id(key) for key in mapping)


def _no_new_override(snapshot: Snapshot, names: frozenset[str]) -> Property | None:
    """A user's class gains no member with a name that the code uses, which would hide an inherited one."""
    if snapshot.kind is not kinds.CLASS or snapshot.belongs_to_framework:
        return None
    # Two such methods are equal, unlike two lambdas or partials, so all classes are checked in one batch.
    return _unchanged(types.MethodType(_members_among, names), snapshot, snapshot.name)


def _members_among(names: frozenset[str], cls: type) -> frozenset[str]:
    return names.intersection(vars(cls))


def _cache_not_cleared(snapshot: Snapshot, names: frozenset[str]) -> Property | None:
    """A function under `functools.lru_cache` still has the results that the trace may have been given."""
    if not isinstance(snapshot.value, CachedFunction):
        return None
    measure = functools.partial(_has_cached_at_least, snapshot.value.cache_info().currsize)
    return _unchanged(measure, snapshot, f"the cache of {snapshot.name}")


def _has_cached_at_least(count: int, cached_function: Any) -> bool:
    return cached_function.cache_info().currsize >= count


_MAXLEN = operator.attrgetter("maxlen")


def _same_maxlen(snapshot: Snapshot, names: frozenset[str]) -> Property | None:
    """A deque is replaced only by one with the same bound on its length."""
    if not isinstance(snapshot.value, deque):
        return None
    return _unchanged(_MAXLEN, snapshot, f"the maxlen of {snapshot.name}")


PROPERTY_RULES: list[Callable[[Snapshot, frozenset[str]], Property | None]] = [
    _same_class,
    _same_structure,
    _no_new_override,
    _cache_not_cleared,
    _same_maxlen,
]
"""Each rule gets the snapshot of an object that the trace has reached, once the trace's changes are undone,
and all the names in the trace's code. It returns None if it has nothing to check on that object."""


def properties_of(snapshot: Snapshot, names: frozenset[str]) -> list[Property]:
    """Returns the facts that a guard must check about one object, given the names in the trace's code."""
    found = (rule(snapshot, names) for rule in PROPERTY_RULES)
    return [prop for prop in found if prop is not None]


class PropertyCheck:
    """Checks many properties, with one loop in C for all that have the same `measure`."""

    def __init__(self, properties: Sequence[Property], objects: Sequence[Any]) -> None:
        self._properties = properties
        self._objects = objects
        self._empty_containers = []
        """Most properties are those of empty hook tables, for which a test of truth is quickest."""
        by_measure: dict[Callable[[Any], Any], list[Property]] = defaultdict(list)
        for prop in properties:
            if prop.measure is len and prop.expected == 0:
                self._empty_containers.append(objects[prop.holder])
            else:
                by_measure[prop.measure].append(prop)
        self._batches = []
        for measure, batch in by_measure.items():
            holders = [objects[prop.holder] for prop in batch]
            self._batches.append((measure, holders, [prop.expected for prop in batch]))

    def difference(self) -> str | None:
        """Returns the name of a property that has changed, or None."""
        if not any(self._empty_containers) and all(
            list(map(measure, holders)) == expected for measure, holders, expected in self._batches
        ):
            return None
        for prop in self._properties:
            if prop.measure(self._objects[prop.holder]) != prop.expected:
                return prop.name
        return None

"""Defines a slot, which is one place that a trace has read, and reads many slots quickly."""

import itertools
import operator
import types
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from funcpar.capture.state import kinds
from funcpar.capture.state.hooks import distinct_hooks
from funcpar.capture.state.kinds import ABSENT, Getter
from funcpar.capture.state.snapshot import Snapshot

_SELDOM_WITH_ATTRIBUTES = (OrderedDict, types.FunctionType)


class GuardSlot(NamedTuple):
    """Says that `get(holder, key, ABSENT)` gave a certain value. Objects go by their snapshots' numbers."""

    get: Getter
    holder: int
    key: Any
    found: int
    name: str
    """An expression for the place, for messages."""


def slots_of(holder: Snapshot) -> list[GuardSlot]:
    """Returns a slot for each place in the object that the trace has read."""
    slots = []
    if holder.is_hook_table and holder.is_fully_read:
        by_id = {id(found.value): found for found in holder.reads.values()}
        for position, hook in enumerate(distinct_hooks(holder.before)):
            found = by_id[id(hook)]
            slots.append(GuardSlot(_get_hook, holder.number, position, found.number, found.name))
    else:
        for key, found in holder.reads.items():
            slots.append(GuardSlot(holder.kind.get, holder.number, key, found.number, found.name))
    if holder.attributes and attributes_matter(holder):
        slots.append(
            GuardSlot(getattr, holder.number, "__dict__", holder.attributes.number, holder.attributes.name)
        )
    if factory := holder.default_factory:
        slots.append(GuardSlot(getattr, holder.number, "default_factory", factory.number, factory.name))
    return slots


def attributes_matter(snapshot: Snapshot) -> bool:
    """Returns whether a guard checks the object's `__dict__` and class. A model has thousands of hook tables
    and functions, whose attributes nothing reads."""
    if snapshot.attributes is None:
        return False
    return bool(snapshot.attributes.reads) or type(snapshot.value) not in _SELDOM_WITH_ATTRIBUTES


def _get_hook(hooks: dict[int, Any], position: int, default: Any) -> Any:
    return next(itertools.islice(distinct_hooks(hooks), position, None), default)


class SlotReader:
    """Reads the current values of many slots. Neighbouring slots with the same `get` take one loop in C."""

    def __init__(self, slots: Sequence[GuardSlot], objects: Sequence[Any]) -> None:
        self._batches: list[tuple[Getter, list[Any], list[Any]]] = []
        for get, group in itertools.groupby(slots, operator.attrgetter("get")):
            batch = list(group)
            holders = [objects[slot.holder] for slot in batch]
            if get is kinds.CLASS.get:  # This does the same without a call into Python.
                get, holders = types.MappingProxyType.get, [vars(cls) for cls in holders]
            self._batches.append((get, holders, [slot.key for slot in batch]))

    def read(self) -> Iterator[Any]:
        defaults = itertools.repeat(ABSENT)
        return itertools.chain.from_iterable(
            map(get, holders, keys, defaults) for get, holders, keys in self._batches
        )

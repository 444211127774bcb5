"""Defines a slot, which is one place that a trace has read, and reads many slots quickly."""

import functools
import itertools
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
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


def _read_hooks(tables: Sequence[dict[int, Any]], positions: Sequence[int]) -> Iterator[Any]:
    """Yields what `_get_hook` gives for each pair, but lists a table's hooks once for neighbouring slots."""
    listed_table, hooks = None, []
    for table, position in zip(tables, positions):
        if table is not listed_table:
            listed_table, hooks = table, distinct_hooks(table)
        yield hooks[position] if position < len(hooks) else ABSENT


class SlotReader:
    """Reads the current values of many slots. Neighbouring slots with the same `get` take one loop in C."""

    def __init__(self, slots: Sequence[GuardSlot], objects: Sequence[Any]) -> None:
        self._batch_readers: list[Callable[[], Iterator[Any]]] = []
        for get, group in itertools.groupby(slots, operator.attrgetter("get")):
            batch = list(group)
            holders = [objects[slot.holder] for slot in batch]
            if get is kinds.CLASS.get:  # This does the same without a call into Python.
                get, holders = types.MappingProxyType.get, [vars(cls) for cls in holders]
            keys = [slot.key for slot in batch]
            if get is _get_hook:
                self._batch_readers.append(functools.partial(_read_hooks, holders, keys))
            else:
                defaults = itertools.repeat(ABSENT)
                self._batch_readers.append(functools.partial(map, get, holders, keys, defaults))

    def read(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(read_batch() for read_batch in self._batch_readers)

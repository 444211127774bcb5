"""Defines `Guard`, which checks that a call finds the Python state that a trace read, or equal state.

`Guard.check` runs in every call. Nearly always each object is still the very same one, and a few loops in C
show that, which is why this module prefers `map` to `for`. An object that has been replaced is compared with
the old one, part by part, and then takes its place. Tensors are not compared: each call fetches its own.
"""

import itertools
import operator
import types
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from funcpar.capture.state import kinds
from funcpar.capture.state.constants import is_constant, is_same
from funcpar.capture.state.kinds import ABSENT
from funcpar.capture.state.properties import Property, PropertyCheck, properties_of
from funcpar.capture.state.reads import ReadSet
from funcpar.capture.state.slots import GuardSlot, SlotReader, slots_of
from funcpar.capture.state.snapshot import Snapshot
from funcpar.capture.state.tensor_attributes import TensorAttributeCheck

_IMMUTABLE = (tuple, frozenset, types.MethodType, types.BuiltinMethodType, property)
_ARE_DISJOINT: Any = type({}.keys()).isdisjoint


class State(NamedTuple):
    """The objects and tensors that one call has found in the places that the trace read."""

    objects: Sequence[Any]
    """The objects, by their snapshots' numbers."""
    tensors: Sequence[Tensor]
    tensor_positions: Mapping[int, int]
    """The position in `tensors` of each tensor that is fetched anew, by its snapshot's number."""

    def value(self, number: int) -> Any:
        """Returns what this call has in the place of the snapshot with this number."""
        position = self.tensor_positions.get(number)
        return self.objects[number] if position is None else self.tensors[position]


class Mismatch(NamedTuple):
    """Says that a trace does not hold for a call."""

    name: str
    """The name of what has changed."""


class Guard:
    """Decides whether a trace holds for a later call."""

    def __init__(self, reads: ReadSet, argument_tensors: Sequence[Tensor]) -> None:
        """Builds the checks for all that a trace has read. The trace's changes must be undone first."""
        snapshots, names = reads.snapshots, frozenset(reads.names)
        self._objects = [snapshot.value for snapshot in snapshots]
        """What the last call found, by the snapshots' numbers."""
        self._by_identity = [each.by_identity or isinstance(each.value, Tensor) for each in snapshots]
        self._call_objects = reads.call_objects.value
        self._argument_attributes = reads.argument_attributes.value
        self._reads_argument_attributes = bool(reads.argument_attributes.reads)

        self._object_slots: list[GuardSlot] = []
        self._tensor_slots: list[GuardSlot] = []
        self._tensor_positions: dict[int, int] = {}
        """For each fetched tensor's number, the position of the first tensor slot that held it."""
        self._missing_keys: dict[int, dict[Any, str]] = defaultdict(dict)
        """For each dict's number, the keys that the trace looked for in vain, with their names."""
        self._properties: list[Property] = []
        guarded = [each for each in snapshots if not _is_fetched(each) and not is_constant(each.value)]
        for snapshot in guarded:
            for slot in slots_of(snapshot):
                self._add_slot(slot, snapshot, snapshots[slot.found])
            self._properties += properties_of(snapshot, names)
        for number in self._tensor_positions:
            self._objects[number] = None  # A guard must not keep such a tensor alive.

        self._distinct = [snapshot.number for snapshot in guarded if type(snapshot.value) is not tuple]
        """The numbers of the objects that must stay different from each other."""
        self._object_slots.sort(key=lambda slot: id(slot.get))  # This gives `SlotReader` long batches.
        self._slots_by_holder: dict[int, list[GuardSlot]] = defaultdict(list)
        self._mutable_slots: list[GuardSlot] = []
        """The slots to read in every call. The others matter only once their holder is replaced."""
        for slot in self._object_slots:
            self._slots_by_holder[slot.holder].append(slot)
            if type(self._objects[slot.holder]) not in _IMMUTABLE:
                self._mutable_slots.append(slot)
        self._first_tensor_slots = [self._tensor_positions[slot.found] for slot in self._tensor_slots]
        self._fixed_tensors = [value for value in self._objects if isinstance(value, Tensor)]
        self._expect(self._objects)
        tensors = [*argument_tensors, *self._tensor_reader.read(), *self._fixed_tensors]
        self._tensor_attributes = TensorAttributeCheck(names, tensors)

    def _add_slot(self, slot: GuardSlot, holder: Snapshot, found: Snapshot) -> None:
        current = slot.get(holder.value, slot.key, ABSENT)
        if current is not found.value:
            # The snapshot shows one of the tracer's patches, and calls must find what is there now.
            self._object_slots.append(slot._replace(found=len(self._objects)))
            self._objects.append(current)
            self._by_identity.append(True)
        elif current is ABSENT and holder.kind is kinds.DICT:
            self._missing_keys[holder.number][slot.key] = slot.name
        elif _is_fetched(found):
            self._tensor_positions.setdefault(found.number, len(self._tensor_slots))
            self._tensor_slots.append(slot)
        else:
            self._object_slots.append(slot)

    def _expect(self, objects: list[Any]) -> None:
        """Prepares the quick checks for calls that find these objects."""
        self._objects = objects
        self._object_reader = SlotReader(self._mutable_slots, objects)
        self._expected = [objects[slot.found] for slot in self._mutable_slots]
        self._tensor_reader = SlotReader(self._tensor_slots, objects)
        self._property_check = PropertyCheck(self._properties, objects)
        self._live_keys = [dict.keys(objects[holder]) for holder in self._missing_keys]
        self._keys_to_miss = [tuple(keys) for keys in self._missing_keys.values()]

    def check(self, call_objects: Sequence[Any], argument_tensors: Sequence[Tensor]) -> State | Mismatch:
        """Returns the state that this call finds if the trace holds for it, and otherwise what has changed.

        Args:
            call_objects: The function, and those of its arguments that are neither tensors nor constants.
        """
        self._call_objects[:] = call_objects
        self._argument_attributes[:] = map(vars, argument_tensors) if self._reads_argument_attributes else ()
        if mismatch := self._check_objects() or self._check_properties() or self._check_missing_keys():
            return mismatch
        tensors = list(self._tensor_reader.read())
        if mismatch := self._check_tensors(tensors) or self._check_attributes(argument_tensors, tensors):
            return mismatch
        return State(self._objects, tensors, self._tensor_positions)

    def unchecked(self) -> State:
        """Returns the state of the very call that was traced."""
        return State(self._objects, list(self._tensor_reader.read()), self._tensor_positions)

    def name_of(self, number: int) -> str:
        """Returns an expression for the tensor whose snapshot has this number."""
        position = self._tensor_positions.get(number)
        return "a tensor" if position is None else self._tensor_slots[position].name

    def _check_objects(self) -> Mismatch | None:
        """Checks that each slot holds the object that it did, or one that holds the same."""
        if all(map(operator.is_, self._object_reader.read(), self._expected)):
            return None
        return self._accept_replacements()

    def _check_properties(self) -> Mismatch | None:
        name = self._property_check.difference()
        return None if name is None else Mismatch(name)

    def _check_missing_keys(self) -> Mismatch | None:
        """Checks that no dict has gained a key that the trace looked for in vain."""
        if all(map(_ARE_DISJOINT, self._live_keys, self._keys_to_miss)):
            return None
        for holder, names_by_key in self._missing_keys.items():
            for key, name in names_by_key.items():
                if key in self._objects[holder]:
                    return Mismatch(name)
        return None

    def _check_tensors(self, tensors: list[Any]) -> Mismatch | None:
        """Checks that the tensor slots hold tensors, and that the same ones among them are tied."""
        if (
            all(issubclass(cls, Tensor) for cls in set(map(type, tensors)))
            and len(set(map(id, tensors))) == len(self._tensor_positions)
            and all(map(operator.is_, tensors, map(tensors.__getitem__, self._first_tensor_slots)))
        ):
            return None
        first_positions: dict[int, int] = {}
        for position, tensor in enumerate(tensors):
            first_position = first_positions.setdefault(id(tensor), position)
            if not isinstance(tensor, Tensor) or first_position != self._first_tensor_slots[position]:
                return Mismatch(self._tensor_slots[position].name)
        return None

    def _check_attributes(self, arguments: Sequence[Tensor], fetched: list[Tensor]) -> Mismatch | None:
        name = self._tensor_attributes.difference([*arguments, *fetched, *self._fixed_tensors])
        return None if name is None else Mismatch(name)

    def _accept_replacements(self) -> Mismatch | None:
        """Compares each new object with the one that it has replaced. If all hold the same, later calls are
        expected to find the new ones."""
        has_changed = map(operator.is_not, self._object_reader.read(), self._expected)
        pending = list(itertools.compress(self._mutable_slots, has_changed))
        pending.sort(key=lambda slot: slot.holder, reverse=True)  # Holders are popped before what they hold.
        objects = list(self._objects)
        replaced: dict[int, str] = {}
        while pending:
            slot = pending.pop()
            old, new = objects[slot.found], slot.get(objects[slot.holder], slot.key, ABSENT)
            if is_same(old, new):
                continue
            if self._by_identity[slot.found] or slot.found in replaced or not _may_replace(old, new):
                return Mismatch(slot.name)
            objects[slot.found] = new
            replaced[slot.found] = slot.name
            pending += self._slots_by_holder.get(slot.found, ())
        if not replaced:
            return None
        if mismatch := self._check_sharing(objects, replaced):
            return mismatch
        self._expect(objects)
        return None

    def _check_sharing(self, objects: list[Any], replaced: dict[int, str]) -> Mismatch | None:
        """Checks that an object which two places shared is still shared, and that no two have become one."""
        for slot in self._object_slots:
            if slot.found in replaced:
                current = slot.get(objects[slot.holder], slot.key, ABSENT)
                if current is not objects[slot.found]:
                    return Mismatch(slot.name)
        if len(set(map(id, map(objects.__getitem__, self._distinct)))) < len(self._distinct):
            return Mismatch(next(iter(replaced.values())))
        return None


def _is_fetched(snapshot: Snapshot) -> bool:
    """Returns whether the object is a tensor in whose place a call may find any other."""
    if not isinstance(snapshot.value, Tensor) or snapshot.by_identity:
        return False
    return not (snapshot.attributes and snapshot.attributes.reads)


def _may_replace(old: Any, new: Any) -> bool:
    """Returns whether `new` can stand for `old`, provided that it holds the same."""
    if is_constant(old) or type(new) is not type(old):
        return False
    return not isinstance(old, types.FunctionType) or old.__globals__ is new.__globals__

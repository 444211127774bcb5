"""Keeps a snapshot of each object that a traced function can get to, and notes which parts it reads.

An object gets its snapshot before any code can get hold of it, so that shows the state that the call found.
Three verbs recur here. To *reach* an object is to take its snapshot. To *read* one of its items is to note
that the trace depends on the item, and to reach that. To *use* an object is to read all of it that the
running code could read unnoticed.
"""

import builtins
import enum
import functools
import gc
import numbers
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from funcpar._torch.modules import HOOK_TABLES, MEMBER_TABLES
from funcpar.capture.state import kinds
from funcpar.capture.state.bytecode import Path, Selector, uses_of
from funcpar.capture.state.constants import is_constant, is_same
from funcpar.capture.state.frameworks import defines_layers, is_framework_module, is_tracers_function
from funcpar.capture.state.kinds import ABSENT
from funcpar.capture.state.snapshot import Snapshot
from funcpar.errors import CaptureError

CachedFunction = type(functools.cache(print))
"""The type of a function under `functools.lru_cache`, which has no public name."""

_PLAIN_DICTS = (dict, OrderedDict, defaultdict)
_USED_BY_PATH = (*_PLAIN_DICTS, list, types.CellType, types.SimpleNamespace)
"""The types of which nothing is read until some code uses them, since its bytecode says which part."""
_CONSTANTS_WITH_ATTRIBUTES = (enum.Enum, numbers.Number, str)
"""The constant types of which users write subclasses."""
_APPENDS = ((Selector(is_attribute=True, key="append"),), (Selector(is_attribute=True, key="extend"),))


class ReadSet:
    """The snapshots of all objects that one trace has reached, with what it has read of each.

    Args:
        intercept: Has a class report each use of its instances' attributes, and returns whether it can. The
            reports must come back through `use_attribute`.
    """

    def __init__(self, intercept: Callable[[type], bool]) -> None:
        self._intercept = intercept
        self.snapshots: list[Snapshot] = []
        """All snapshots, each after the one that it was first reached from."""
        self.by_id: dict[int, Snapshot] = {}
        self.call_objects = self._add(Snapshot([], "the arguments", kinds.TUPLE))
        """A list of the function and of those of its arguments that are neither tensors nor constants."""
        self.argument_attributes = self._add(Snapshot([], "the arguments", kinds.TUPLE))
        """A list of the `__dict__` of each tensor among the arguments."""

        self.names: set[str] = set()
        """Every name that the trace's code may use as an attribute."""
        self._searched_by_name: dict[Snapshot, None] = {}
        """The namespaces that cannot report their uses, so that each of `names` counts as read in them."""
        self.entered_code: dict[int, types.CodeType] = {}
        """The code objects that have run, by `id`."""
        self._functions_by_code: dict[int, list[Snapshot]] = defaultdict(list)
        self._fully_read: set[Snapshot] = set()

        self.iterators: list[Snapshot] = []
        """The iterators whose position cannot be seen."""
        self.opaque: dict[int, Snapshot] = {}
        """The objects that keep all their state in C, by `id`."""
        self.mapped_file: Snapshot | None = None
        """An `np.memmap` that the code names. It may be a whole data set, so its contents are not kept."""

        self.reader_is_user = False
        """Whether the code whose uses are being noted is the user's, and not a framework's."""
        self.recent_user_reads: dict[tuple[Snapshot, Any], None] = {}
        """Each holder and key that the user's own code has read since `start_backward`."""

    # What the listener and the watch call.

    def start(self, objects: Sequence[tuple[str, Any]], tensors: Sequence[tuple[str, Tensor]]) -> None:
        """Reaches what a call is given: the function with its other objects, and its tensors, all by name."""
        for position, (name, tensor) in enumerate(tensors):
            self.argument_attributes.value.append(vars(tensor))
            attributes = self.reach(vars(tensor), name)
            attributes.name_prefix = f"{name}."
            self.argument_attributes.reads[position] = attributes
            self._search_by_name(attributes)
        for position, (name, value) in enumerate(objects):
            self.call_objects.value.append(value)
            self.call_objects.reads[position] = self.reach(value, name)
            self.use(self.call_objects.reads[position])

    def start_backward(self) -> None:
        """Forgets what has been followed already, so that `recent_user_reads` gets all that comes next."""
        self.entered_code.clear()
        self._fully_read.clear()
        self.recent_user_reads.clear()
        self.reader_is_user = False

    def reach(self, value: Any, name: str) -> Snapshot:
        """Returns the value's snapshot, and takes it now if there is none."""
        if id(value) in self.by_id:
            return self.by_id[id(value)]
        if isinstance(value, nn.Module) and not name:
            name = type(value).__name__
        snapshot = self._add(Snapshot(value, name))
        if is_constant(value):
            if isinstance(value, _CONSTANTS_WITH_ATTRIBUTES) and (attributes := kinds.attributes_of(value)):
                namespace = self.reach_by_identity(attributes, name)
                namespace.name_prefix = f"{name}."
                self._search_by_name(namespace)
            return snapshot
        if type(value) is not tuple:  # Equal tuples may or may not be one object.
            self.by_id[id(value)] = snapshot
        snapshot.kind = kinds.kind_of(value)
        snapshot.before = snapshot.kind.contents(value)
        if (attributes := kinds.attributes_of(value)) is not None:
            snapshot.attributes = self.reach(attributes, name)
            snapshot.attributes.name_prefix = f"{name}."
        if isinstance(value, defaultdict):
            snapshot.default_factory = self.reach(value.default_factory, f"{name}.default_factory")
        self._explore(snapshot)
        return snapshot

    def reach_by_identity(self, value: Any, name: str) -> Snapshot:
        """Reaches an object that no other can replace, such as a class or a module's globals."""
        snapshot = self.reach(value, name)
        snapshot.by_identity = True
        return snapshot

    def use(self, snapshot: Snapshot, path: Path = ()) -> None:
        """Notes that the trace follows `path` from an object, and may do anything with what it finds."""
        value = snapshot.value
        if is_constant(value) or snapshot.kind in (kinds.GENERATOR, kinds.LOGGER):
            return
        if path and self._follow(snapshot, path):
            return
        if isinstance(value, types.ModuleType):
            assert snapshot.attributes
            if not snapshot.attributes.belongs_to_framework:
                self._search_by_name(snapshot.attributes)
        elif not isinstance(value, type | Tensor | types.FunctionType | CachedFunction):
            self._read_all(snapshot)
            if snapshot.attributes and not self._intercept(type(value)):
                self._read_all(snapshot.attributes)

    def use_attribute(self, instance: Snapshot, name: str, path: Path) -> None:
        """Notes a load of `instance.name`, and the accesses that follow it."""
        attributes = instance.attributes
        if attributes and name == "__dict__":
            self.use(attributes, path)
        elif attributes and name in attributes.assigned and name in attributes.value:
            self._note_user_read(attributes, name)  # The function reads what it has written itself.
        elif attributes and (found := self._read(attributes, name)).value is not ABSENT:
            found.is_hook_table = name in HOOK_TABLES and isinstance(instance.value, nn.Module)
            self._use_named(found, path)
        else:
            self._use_class_attribute(type(instance.value), name, path)

    def use_globals(self, namespace: dict[str, Any], uses: dict[str, set[Path]]) -> None:
        """Notes that code uses these global variables of a module, by these paths."""
        variables = self.reach_by_identity(namespace, namespace.get("__name__", ""))
        variables.name_prefix = ""
        if defines_layers(variables.name):
            variables.belongs_to_framework = True  # They are guarded, but the tracer patches some.
        for name, paths in uses.items():
            found = self._read(variables, name)
            if found.value is ABSENT:
                found = self._read(self.reach_by_identity(vars(builtins), "builtins"), name)
            for path in paths:
                self._use_named(found, path)
        if "globals" in uses:
            self._search_by_name(variables)

    def add_names(self, names: Iterable[str]) -> None:
        """Notes that code runs which may use these names as attributes."""
        new_names = set(names) - self.names
        self.names |= new_names
        for namespace in list(self._searched_by_name):
            if not new_names.isdisjoint(namespace.before):
                self._use_names(namespace, new_names)

    def enter(self, code: types.CodeType) -> None:
        """Notes that code runs. A function's closure and defaults count as read only from then on."""
        self.entered_code[id(code)] = code
        for function in list(self._functions_by_code.get(id(code), ())):
            self._use_closure(function)

    def retake(self, snapshot: Snapshot) -> None:
        """Takes an object's snapshot again, after a change that is not the function's."""
        snapshot.before = snapshot.kind.contents(snapshot.value)
        keys = list(snapshot.before if snapshot.is_fully_read else snapshot.reads)
        snapshot.reads.clear()
        for key in keys:
            self.use(self._read(snapshot, key))

    def treat_unchanged_assignments_as_reads(self) -> None:
        """Treats setting an attribute to the constant that it already had as a read, and not as a write. A
        call that writes must wait for one more round of messages between the ranks."""
        for snapshot in list(self.snapshots):
            for name in list(snapshot.assigned):
                old = snapshot.value_before(name)
                if is_constant(old) and is_same(old, snapshot.value.get(name, ABSENT)):
                    snapshot.assigned.remove(name)
                    self._read(snapshot, name)

    # Reaching.

    def _add(self, snapshot: Snapshot) -> Snapshot:
        snapshot.number = len(self.snapshots)
        self.snapshots.append(snapshot)
        return snapshot

    def _explore(self, snapshot: Snapshot) -> None:
        """Reads the parts of a newly reached object that the trace could use without the listener hearing."""
        value = snapshot.value
        if isinstance(value, type):
            snapshot.by_identity = True
            snapshot.name_prefix = f"{value.__name__}."
            snapshot.belongs_to_framework = is_framework_module(str(value.__module__))
            self._search_by_name(snapshot)
            for base in value.__bases__:
                self.reach_by_identity(base, base.__name__)
        elif isinstance(value, types.ModuleType):
            assert snapshot.attributes
            snapshot.by_identity = True
            module_name = snapshot.attributes.before["__name__"]
            snapshot.attributes.belongs_to_framework = is_framework_module(module_name)
        elif isinstance(value, types.FunctionType) and is_tracers_function(value):
            snapshot.by_identity = True
        elif isinstance(value, Tensor | types.FunctionType):
            assert snapshot.attributes
            self._search_by_name(snapshot.attributes)
            if isinstance(value, types.FunctionType):
                self._await_entry(snapshot)
        elif snapshot.kind is kinds.GENERATOR:
            snapshot.by_identity = True
        elif snapshot.kind is kinds.LOGGER:
            snapshot.by_identity = True
            self._read_all(snapshot)
        elif isinstance(value, CachedFunction):
            snapshot.by_identity = True
            for result in cached_results(value):
                self.use(self.reach_by_identity(result, f"{snapshot.name}()"))
        elif type(value) in _USED_BY_PATH:
            return
        elif self._intercept(type(value)):
            self._explore_reporting_instance(snapshot)
        else:
            self._explore_silent_instance(snapshot)

    def _explore_reporting_instance(self, instance: Snapshot) -> None:
        """Explores an object whose class reports the attributes that are used, so that those can wait."""
        cls = type(instance.value)
        self.reach_by_identity(cls, cls.__name__)
        self._read_all(instance)
        if isinstance(instance.value, nn.Module) and instance.attributes:
            for table in MEMBER_TABLES:  # `nn.Module` reads these through `__dict__`.
                members = self._read(instance.attributes, table)
                members.name_prefix = f"{instance.name}."
                self.use(members)

    def _explore_silent_instance(self, instance: Snapshot) -> None:
        """Explores an object whose class cannot report anything, so that all of it counts as read."""
        value = instance.value
        cls: Any = type(value)
        is_builtin_method = isinstance(value, types.BuiltinMethodType | types.MethodWrapperType)
        has_hidden_state = kinds.has_hidden_state(cls) and instance.kind is not kinds.ARRAY
        shows_nothing = instance.kind is kinds.NOTHING and not instance.attributes
        instance.by_identity = is_builtin_method or has_hidden_state or shows_nothing
        if instance.by_identity and isinstance(value, Iterator):
            self.iterators.append(instance)
        if has_hidden_state and instance.kind is kinds.NOTHING:
            self.opaque[id(value)] = instance
        if instance.attributes:
            self.reach_by_identity(cls, cls.__name__)
        self.use(instance)

    # Reading.

    def _read(self, holder: Snapshot, key: Any) -> Snapshot:
        """Notes that the trace depends on one item, and returns the snapshot of that item's value."""
        if key not in holder.reads:
            if not is_constant(key):
                self._use_as_key(key, holder.name)
            found = self.reach(holder.value_before(key), holder.name_of_item(key))
            holder.reads[key] = found
        self._note_user_read(holder, key)
        return holder.reads[key]

    def _note_user_read(self, holder: Snapshot, key: Any) -> None:
        if self.reader_is_user:
            self.recent_user_reads[holder, key] = None

    def _read_all(self, holder: Snapshot) -> None:
        if holder not in self._fully_read:
            self._fully_read.add(holder)
            holder.is_fully_read = True
            for key in holder.before:
                self.use(self._read(holder, key))

    # Using.

    def _follow(self, snapshot: Snapshot, path: Path) -> bool:
        """Uses only what the path leads to, if this type of object allows that. Returns whether it does."""
        value, first, rest = snapshot.value, path[0], path[1:]
        if not first.is_attribute and type(value) in _PLAIN_DICTS:
            self._use_named(self._read(snapshot, first.key), rest)
        elif first.is_attribute and isinstance(value, type):
            self._use_class_attribute(value, first.key, rest)
        elif first.is_attribute and isinstance(value, types.ModuleType | types.SimpleNamespace):
            assert snapshot.attributes
            self._use_named(self._read(snapshot.attributes, first.key), rest)
        elif type(value) is list and path in _APPENDS:
            snapshot.is_appended_to = True
        else:
            return False
        return True

    def _use_named(self, snapshot: Snapshot, path: Path) -> None:
        """Uses an object that the running code names itself, and that is not merely in a container."""
        self.use(snapshot, path)
        for receiver in (snapshot, snapshot.reads.get("__self__")):  # It may be an iterator's bound method.
            if receiver in self.iterators:
                raise iterator_error(receiver)
        if isinstance(snapshot.value, np.memmap):
            self.mapped_file = snapshot
        if not path and isinstance(snapshot.value, type | types.ModuleType):
            namespace = snapshot if isinstance(snapshot.value, type) else snapshot.attributes
            if namespace and namespace.name_prefix and not namespace.belongs_to_framework:
                self._read_public_constants(namespace)

    def _read_public_constants(self, namespace: Snapshot) -> None:
        """Covers `getattr(settings, f"scale_{n}")`, which uses a name that is nowhere in the code."""
        for name, value in namespace.before.items():
            if not name.startswith("_") and is_constant(value):
                self._read(namespace, name)

    def _use_class_attribute(self, cls: type, name: str, path: Path) -> None:
        for base in cls.__mro__[:-1]:  # The last is `object`, which cannot change.
            found = self._read(self.reach_by_identity(base, base.__name__), name)
            if found.value is not ABSENT:
                self._use_named(found, path)
                return

    def _use_as_key(self, key: Any, holder_name: str) -> None:
        parts = key if type(key) is tuple else [key]
        for part in parts:
            snapshot = self.reach_by_identity(part, f"a key of {holder_name}")
            snapshot.key_in = holder_name
            self.use(snapshot)

    def _search_by_name(self, namespace: Snapshot) -> None:
        """Uses each item of the namespace whose name is in any code that has run, or that runs later."""
        if namespace not in self._searched_by_name:
            self._searched_by_name[namespace] = None
            self._use_names(namespace, self.names)

    def _use_names(self, namespace: Snapshot, names: set[str]) -> None:
        present = [name for name in namespace.before if name in names]
        for name in present:
            self.use(self._read(namespace, name))

    def _await_entry(self, function: Snapshot) -> None:
        code = self._read(function, "__code__").value
        self._functions_by_code[id(code)].append(function)
        if id(code) in self.entered_code:
            self._use_closure(function)

    def _use_closure(self, function: Snapshot) -> None:
        """Uses a function's defaults, and the parts of its closure that its bytecode names."""
        code = function.before["__code__"]
        for defaults in ("__defaults__", "__kwdefaults__"):
            self.use(self._read(function, defaults))
        if not code.co_freevars:
            return
        if "__closure__" not in function.reads:
            closure = Snapshot(function.before["__closure__"], function.name, kinds.TUPLE)
            function.reads["__closure__"] = self._add(closure)
        closure = function.reads["__closure__"]
        for index, name in enumerate(code.co_freevars):
            if paths := uses_of(code).cells.get(name):
                cell = self.reach(closure.value[index], name)
                closure.reads[index] = cell
                for path in paths:
                    self._use_named(self._read(cell, "cell_contents"), path)


def iterator_error(iterator: Snapshot) -> CaptureError:
    """Returns the error for a function that takes values from this iterator or queue."""
    return CaptureError(
        f"The function takes values from {iterator.name}, an iterator or a queue, which capture could "
        "neither undo nor repeat. Take the value outside, and pass it as an argument."
    )


def cached_results(function: Any) -> list[Any]:
    """Returns the objects that a function under `functools.lru_cache` holds. It has no way to list them, so
    the garbage collector is asked."""
    results: list[Any] = []
    for referent in gc.get_referents(function):
        if referent is vars(function):
            continue
        if type(referent) is dict:
            results += referent.values()
        else:
            results.append(referent)
    return [result for result in results if not is_constant(result)]

"""The objects that a trace has come to, each as it was before the trace could change it.

An object is reached before any code can get hold of it, so its snapshot is of the state that the call found.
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
from funcpar.capture.state.bytecode import Path, Step, uses_of
from funcpar.capture.state.frameworks import is_captures_patch, is_framework_module, is_layers_module
from funcpar.capture.state.kinds import ABSENT, is_constant
from funcpar.capture.state.nodes import Node, name_of
from funcpar.errors import CaptureError

CachedFunction = type(functools.cache(print))
_PLAIN_DICTS = (dict, OrderedDict, defaultdict)
_CARRY_ATTRIBUTES = (enum.Enum, numbers.Number, str)
"""Constants of which users write subclasses."""
_APPENDS = ((Step(True, "append"),), (Step(True, "extend"),))


class Reached:
    def __init__(self, intercept: Callable[[type], bool]) -> None:
        """`intercept(cls)` has the uses of its instances' attributes reported, and says whether it can."""
        self._intercept = intercept
        self.nodes: list[Node] = []
        """Each after the one that it was first reached from."""
        self.by_id: dict[int, Node] = {}
        self.iterators: list[Node] = []
        """Those whose position cannot be seen."""
        self.opaque: dict[int, Node] = {}
        """The objects that keep all their state in C, by `id`."""
        self.unwatchable: Node | None = None
        """A mapped file that the code names. It may be a whole data set, so it has no snapshot."""
        self.names: set[str] = set()
        """Every name that code of the trace may use on a class, a function or a Python module."""
        self._namespaces: dict[Node, None] = {}
        self.entered: dict[int, types.CodeType] = {}
        """The code that has run, by `id`."""
        self._functions: dict[int, list[Node]] = defaultdict(list)
        """By the `id` of their code."""
        self._read_whole: set[Node] = set()
        self.recent_reads: dict[tuple[Node, Any], None] = {}
        """Each holder and key that the user's own code has read since `start_again`."""
        self.is_users_turn = False
        """Whether the code whose uses are being noted is the user's, and not a framework's."""

    def start_again(self) -> None:
        """Forgets what has been followed already, so that `recent_reads` gets all that comes next."""
        self.entered.clear()
        self._read_whole.clear()
        self.recent_reads.clear()
        self.is_users_turn = False

    def start(self, roots: Sequence[tuple[str, Any]], tensors: Sequence[tuple[str, Tensor]]) -> None:
        """The first node is a list of the objects that each call brings, and the second one of the
        `__dict__`s of its tensors. Both come with their names."""
        brought = self._add(Node([value for _, value in roots], "the arguments", kinds.TUPLE))
        marks = self._add(Node([vars(x) for _, x in tensors], "the arguments", kinds.TUPLE))
        for at, (name, x) in enumerate(tensors):
            marks.read[at] = attributes = self.reach(vars(x), name)
            attributes.prefix = f"{name}."
            self._use_as_namespace(attributes)
        for at, (name, value) in enumerate(roots):
            brought.read[at] = self.reach(value, name)
            self.use(brought.read[at])

    def _add(self, node: Node) -> Node:
        node.number = len(self.nodes)
        self.nodes.append(node)
        return node

    def root(self, value: Any, name: str) -> Node:
        """Reaches an object that later calls will find in the same place, as it is not found by a key."""
        node = self.reach(value, name)
        node.is_pinned = True
        return node

    def reach(self, value: Any, name: str) -> Node:
        if id(value) in self.by_id:
            return self.by_id[id(value)]
        if isinstance(value, nn.Module) and not name:
            name = type(value).__name__
        node = self._add(Node(value, name))
        if is_constant(value):
            if isinstance(value, _CARRY_ATTRIBUTES) and (attributes := kinds.attributes_of(value)):
                own = self.root(attributes, name)
                own.prefix = f"{name}."
                self._use_as_namespace(own)
            return node
        if type(value) is not tuple:  # equal tuples may or may not be one object
            self.by_id[id(value)] = node
        node.kind = kinds.kind_of(value)
        node.before = node.kind.contents(value)
        if (attributes := kinds.attributes_of(value)) is not None:
            node.attributes = self.reach(attributes, name)
            node.attributes.prefix = f"{name}."
        self._explore(node)
        return node

    def _explore(self, node: Node) -> None:
        """Reads what the trace could use of a new object without our seeing it."""
        value = node.value
        if isinstance(value, type):
            node.is_pinned, node.prefix = True, f"{value.__name__}."
            node.is_frameworks = is_framework_module(str(value.__module__))
            self._use_as_namespace(node)
            for base in value.__bases__:
                self.root(base, base.__name__)
        elif isinstance(value, types.ModuleType):
            assert node.attributes
            node.is_pinned = True
            node.attributes.is_frameworks = is_framework_module(node.attributes.before["__name__"])
        elif isinstance(value, types.FunctionType) and is_captures_patch(value):
            node.is_pinned = True
        elif isinstance(value, Tensor | types.FunctionType):
            assert node.attributes
            self._use_as_namespace(node.attributes)
            if isinstance(value, types.FunctionType):
                self._await_entry(node)
        elif node.kind is kinds.GENERATOR:
            node.is_pinned = True
        elif node.kind is kinds.LOGGER:
            node.is_pinned = True
            self._read_all(node)
        elif isinstance(value, CachedFunction):
            node.is_pinned = True
            for result in cached_results(value):
                self.use(self.root(result, f"{node.name}()"))
        elif type(value) not in (*_PLAIN_DICTS, list, types.CellType, types.SimpleNamespace):
            self._explore_instance(node)

    def _explore_instance(self, node: Node) -> None:
        cls: Any = type(node.value)
        if not self._intercept(cls):
            is_builtin = isinstance(node.value, types.BuiltinMethodType | types.MethodWrapperType)
            is_opaque = kinds.has_hidden_state(cls) and node.kind is not kinds.ARRAY
            node.is_pinned = is_builtin or is_opaque or (node.kind is kinds.NOTHING and not node.attributes)
            if node.is_pinned and isinstance(node.value, Iterator):
                self.iterators.append(node)
            if is_opaque and node.kind is kinds.NOTHING:
                self.opaque[id(node.value)] = node
            if node.attributes:
                self.root(cls, cls.__name__)
            self.use(node)
            return
        self.root(cls, cls.__name__)
        self._read_all(node)
        if isinstance(node.value, nn.Module) and node.attributes:
            for table in MEMBER_TABLES:
                members = self._read(node.attributes, table)
                members.prefix = f"{node.name}."
                self.use(members)

    def use(self, node: Node, path: Path = ()) -> None:
        """Notes that the trace follows `path` from an object, and may do anything with what it finds."""
        value, step = node.value, path[0] if path else None
        if is_constant(value) or node.kind in (kinds.GENERATOR, kinds.LOGGER):
            return
        if step and not step.is_attribute and type(value) in _PLAIN_DICTS:
            self._use_named(self._read(node, step.key), path[1:])
        elif step and step.is_attribute and isinstance(value, type):
            self._use_class_attribute(value, step.key, path[1:])
        elif step and step.is_attribute and isinstance(value, types.ModuleType | types.SimpleNamespace):
            assert node.attributes
            self._use_named(self._read(node.attributes, step.key), path[1:])
        elif type(value) is list and path in _APPENDS:
            node.is_appended_to = True
        elif isinstance(value, types.ModuleType):
            assert node.attributes
            if not node.attributes.is_frameworks:
                self._use_as_namespace(node.attributes)
        elif not isinstance(value, type | Tensor | types.FunctionType | CachedFunction):
            self._read_all(node)
            if node.attributes and not self._intercept(type(value)):
                self._read_all(node.attributes)

    def _use_named(self, node: Node, path: Path) -> None:
        """As `use`, for an object that the running code names, and that is not merely in a container."""
        self.use(node, path)
        for each in node, node.read.get("__self__"):
            if each in self.iterators:
                raise advances(each)
        if isinstance(node.value, np.memmap):
            self.unwatchable = node
        namespace = node.attributes if isinstance(node.value, types.ModuleType) else node
        if namespace and not path and namespace.prefix and isinstance(node.value, type | types.ModuleType):
            self._use_constants(namespace)

    def _use_constants(self, namespace: Node) -> None:
        """`getattr(settings, f"scale_{n}")` uses a name that is nowhere in the code."""
        if namespace.is_frameworks:
            return
        for name, value in namespace.before.items():
            if not name.startswith("_") and is_constant(value):
                self._read(namespace, name)

    def use_attribute(self, node: Node, name: str, path: Path) -> None:
        """Notes `instance.name`, and the steps that follow it."""
        if node.attributes and name == "__dict__":
            self.use(node.attributes, path)
        elif node.attributes and name in node.attributes.assigned and name in node.attributes.value:
            self._note_read(node.attributes, name)  # the function reads what it has written itself
        elif node.attributes and (found := self._read(node.attributes, name)).value is not ABSENT:
            found.is_hooks = name in HOOK_TABLES and isinstance(node.value, nn.Module)
            self._use_named(found, path)
        else:
            self._use_class_attribute(type(node.value), name, path)

    def _use_class_attribute(self, cls: type, name: str, path: Path) -> None:
        for base in cls.__mro__[:-1]:
            if (found := self._read(self.root(base, base.__name__), name)).value is not ABSENT:
                self._use_named(found, path)
                return

    def guard_idle_assignments(self) -> None:
        """An attribute that is set to the constant which it had is guarded in place of being written. Ranks
        must make one more exchange in a call that writes."""
        for node in list(self.nodes):
            for name in list(node.assigned):
                old = node.before.get(name, ABSENT)
                if is_constant(old) and kinds.same_constant(old, node.value.get(name, ABSENT)):
                    node.assigned.remove(name)
                    self._read(node, name)

    def renew(self, node: Node) -> None:
        """Takes an object's snapshot again, after a change that is not the trace's."""
        node.before = node.kind.contents(node.value)
        keys = list(node.before if node.is_whole else node.read)
        node.read.clear()
        for key in keys:
            self.use(self._read(node, key))

    def _read(self, node: Node, key: Any) -> Node:
        if key not in node.read:
            if not is_constant(key):
                self._pin_key(key, node.name)
            found = self.reach(node.before.get(key, ABSENT), name_of(node, key))
            node.read[key] = found
        self._note_read(node, key)
        return node.read[key]

    def _note_read(self, node: Node, key: Any) -> None:
        if self.is_users_turn:
            self.recent_reads[node, key] = None

    def _pin_key(self, key: Any, name: str) -> None:
        for part in key if type(key) is tuple else [key]:
            node = self.root(part, f"a key of {name}")
            node.key_of = name
            self.use(node)

    def _read_all(self, node: Node) -> None:
        if node not in self._read_whole:
            self._read_whole.add(node)
            node.is_whole = True
            for key in node.before:
                self.use(self._read(node, key))

    def _use_as_namespace(self, node: Node) -> None:
        """For objects that cannot report the uses of their attributes: any name in the code counts."""
        if node not in self._namespaces:
            self._namespaces[node] = None
            self._use_names(node, self.names)

    def add_names(self, names: Iterable[str]) -> None:
        new = set(names) - self.names
        self.names |= new
        for node in [node for node in self._namespaces if not new.isdisjoint(node.before)]:
            self._use_names(node, new)

    def _use_names(self, node: Node, names: set[str]) -> None:
        for name in [name for name in node.before if name in names]:
            self.use(self._read(node, name))

    def enter(self, code: types.CodeType) -> None:
        """Notes that code runs. A function's closure and defaults count only from then on."""
        self.entered[id(code)] = code
        for function in list(self._functions.get(id(code), ())):
            self._use_closure(function)

    def _await_entry(self, function: Node) -> None:
        code = self._read(function, "__code__").value
        self._functions[id(code)].append(function)
        if id(code) in self.entered:
            self._use_closure(function)

    def _use_closure(self, function: Node) -> None:
        code = function.before["__code__"]
        for defaults in ("__defaults__", "__kwdefaults__"):
            self.use(self._read(function, defaults))
        if not code.co_freevars:
            return
        if (cells := function.read.get("__closure__")) is None:
            cells = self._add(Node(function.before["__closure__"], function.name, kinds.TUPLE))
            function.read["__closure__"] = cells
        for at, name in enumerate(code.co_freevars):
            if paths := uses_of(code).cells.get(name):
                cells.read[at] = cell = self.reach(cells.value[at], name)
                for path in paths:
                    self._use_named(self._read(cell, "cell_contents"), path)

    def use_globals(self, namespace: dict[str, Any], uses: dict[str, set[Path]]) -> None:
        node = self.root(namespace, namespace.get("__name__", ""))
        node.prefix = ""
        if is_layers_module(node.name):
            node.is_frameworks = True
        for name, paths in uses.items():
            if (found := self._read(node, name)).value is ABSENT:
                found = self._read(self.root(vars(builtins), "builtins"), name)
            for path in paths:
                self._use_named(found, path)
        if "globals" in uses:
            self._use_as_namespace(node)


def advances(iterator: Node) -> CaptureError:
    return CaptureError(
        f"The function takes values from {iterator.name}, an iterator or a queue, which capture could "
        "neither undo nor repeat. Take the value outside, and pass it as an argument."
    )


def cached_results(function: Any) -> list[Any]:
    """What a function under `functools.lru_cache` holds. It has no way to list that."""
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    results = [result for each in held for result in (each.values() if type(each) is dict else [each])]
    return [result for result in results if not is_constant(result)]

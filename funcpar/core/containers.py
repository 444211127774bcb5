"""Takes apart, and puts together, the plain containers that nobody has registered as pytrees.

They are dataclasses, namespaces, mappings, and subclasses of dict, list and tuple. One is rebuilt from its
items and attributes, as `copy.copy` would do it, so neither `__init__` nor `__post_init__` runs again.
"""

import dataclasses
import functools
import types
from collections import OrderedDict, UserList, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from funcpar.core.capturing import is_capturing
from funcpar.core.withheld import Withheld

_BUILT_IN = (OrderedDict, defaultdict, dict, list, tuple, types.SimpleNamespace)
"""The built-in containers, each before its base class."""
_SCALARS = (type(None), int, float, complex, str, bytes)


@dataclasses.dataclass(frozen=True)
class Structure:
    """Everything about a container except its children, which are its items and then its attributes."""

    cls: type
    keys: tuple[Any, ...]
    """A mapping's keys, or a sequence's positions."""
    attributes: tuple[str, ...]
    store: str | None = None
    """The attribute that holds the items, as a `UserDict`'s `data` does."""
    mirrored: tuple[str, ...] = ()
    """The keys of items that are also attributes. It is `("__dict__",)` if the mapping is its own
    `__dict__`."""
    default_factory: Any = None
    records: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """Private lists of opaque objects, by attribute, such as a tokenizer's record of each sample. They differ
    in every batch, so structures are compared without them, and a traced function may not read them."""


class _ClassInfo(NamedTuple):
    """What it takes to rebuild an instance of a container's class."""

    base: Any
    """The built-in class whose `__new__` makes the instance."""
    slots: dict[str, Any]
    """The descriptor of each attribute in `__slots__`, by name."""


@functools.lru_cache(maxsize=1024)
def _inspect_class(cls: type) -> _ClassInfo | None:
    """Returns how to rebuild instances of the class, or None if they are not plain containers."""
    if cls is types.MappingProxyType:
        return _ClassInfo(cls, {})
    is_container = dataclasses.is_dataclass(cls) or issubclass(cls, (Mapping, UserList, *_BUILT_IN))
    if not is_container or is_tensor_like(cls):
        return None
    # A module is known by its identity, and a finaliser would run for each copy.
    if issubclass(cls, nn.Module) or hasattr(cls, "__del__"):
        return None
    base = next((each for each in _BUILT_IN if issubclass(cls, each)), object)
    try:
        base.__new__(cls)  # type: ignore[arg-type]
    except TypeError:  # it has state in C, as `torch.Size` does
        return None
    slots = {
        name: slot
        for each in reversed(cls.__mro__)
        for name, slot in vars(each).items()
        if isinstance(slot, types.MemberDescriptorType) and name not in ("__dict__", "__weakref__")
    }
    return _ClassInfo(base, slots)


def is_tensor_like(cls: type) -> bool:
    """Says whether instances are tensors, or specs or descriptions that take tensors' places in a tree."""
    return issubclass(cls, Tensor) or hasattr(cls, "_stands_for_tensor")


def is_plain_container(value: Any) -> bool:
    """Says whether `take_apart` can take the value apart."""
    return _inspect_class(type(value)) is not None  # type: ignore[arg-type]


def take_apart(container: Any) -> tuple[list[Any], Structure]:
    """Returns the children of a plain container, and the structure that `put_together` rebuilds it from."""
    cls: type = type(container)
    base, slots = _inspect_class(cls)  # type: ignore[misc]
    instance_dict = _instance_dict(container)
    attributes = {} if instance_dict is container else dict(instance_dict)
    for name, slot in slots.items():
        try:
            attributes[name] = slot.__get__(container)
        except AttributeError:  # the slot is empty
            continue

    store = _find_item_store(container, attributes) if base is object else None
    holder = attributes.pop(store) if store else container
    holder_class = type(holder) if store else base
    items: dict[Any, Any]
    if holder_class in (list, tuple):
        items = dict(enumerate(holder_class.__iter__(holder)))
    else:
        items = dict(holder_class.items(holder)) if issubclass(holder_class, Mapping) else {}

    mirrored = [name for name, value in attributes.items() if name in items and items[name] is value]
    records = {name: value for name, value in attributes.items() if items and _is_records(name, value)}
    for name in (*mirrored, *records):
        attributes.pop(name, None)
    if instance_dict is container:
        mirrored = ["__dict__"]
    factory = attributes.pop("default_factory") if base is defaultdict else None
    structure = Structure(cls, tuple(items), tuple(attributes), store, tuple(mirrored), factory, records)
    return [*items.values(), *attributes.values()], structure


def put_together(children: Iterable[Any], structure: Structure) -> Any:
    """Builds a container of this structure from its children, without running its `__init__`."""
    cls, children = structure.cls, list(children)
    base, slots = _inspect_class(cls)  # type: ignore[misc]
    items = dict(zip(structure.keys, children))
    attributes = dict(zip(structure.attributes, children[len(items) :]))
    if cls is types.MappingProxyType:
        return types.MappingProxyType(items)

    new = base.__new__(cls, items.values()) if base is tuple else base.__new__(cls)
    if structure.store:
        attributes[structure.store] = items if issubclass(cls, Mapping) else list(items.values())
    elif base is list:
        list.extend(new, items.values())
    elif issubclass(base, dict):
        for key, item in items.items():
            base.__setitem__(new, key, item)

    if base is defaultdict:
        attributes["default_factory"] = structure.default_factory
    if structure.mirrored == ("__dict__",):
        object.__setattr__(new, "__dict__", new)
    else:
        attributes |= {name: items[name] for name in structure.mirrored}
    for name, records in structure.records.items():
        attributes[name] = _withheld(cls, name) if is_capturing() else records
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(new, value)
        else:
            _instance_dict(new)[name] = value
    return new


def _instance_dict(container: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(container, "__dict__")  # the class's own `__getattr__` may do anything
    except AttributeError:
        return {}


def _find_item_store(container: Any, attributes: dict[str, Any]) -> str | None:
    """Returns the name of the attribute in which a wrapper, such as a `UserDict`, keeps its items."""
    if isinstance(container, UserList):
        return "data"
    if not isinstance(container, Mapping):
        return None
    for name, value in attributes.items():
        if type(value) is dict and list(value) == list(container):
            return name
    return None


def _is_records(name: str, value: Any) -> bool:
    """Says whether an attribute is a private list of opaque objects, or the placeholder for one."""
    if isinstance(value, Withheld):
        return True
    if not (name.startswith("_") and type(value) is list and value):
        return False
    return all(map(_is_opaque, value))


def _is_opaque(value: Any) -> bool:
    """Says whether a value is of no kind that funcpar can compare between calls or look into."""
    is_known = isinstance(value, (*_SCALARS, Iterable)) or callable(value) or is_tensor_like(type(value))
    return not (is_known or is_plain_container(value))


def _withheld(cls: type, name: str) -> Withheld:
    return Withheld(
        f"A {cls.__name__}'s {name} do not pass through a sharded function, since they differ in every "
        "batch. Read them from the original, outside the function, and pass what it needs as tensors."
    )

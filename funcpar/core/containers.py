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

_BUILT_IN = (OrderedDict, defaultdict, dict, list, tuple, types.SimpleNamespace, object)
_PLAIN = (type(None), int, float, complex, str, bytes)


@dataclasses.dataclass(frozen=True)
class Structure:
    """All of a container but its children, which are its items and then its attributes."""

    cls: type
    keys: tuple[Any, ...]
    """A mapping's keys, or a sequence's positions."""
    attributes: tuple[str, ...]
    store: str | None = None
    """The attribute that holds the items, as a `UserDict`'s `data` does."""
    mirrored: tuple[str, ...] = ()
    """The items that are attributes too. `__dict__` stands for all, if the mapping is its own."""
    default_factory: Any = None
    records: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """Private lists of opaque objects, such as a tokenizer's record of each sample. They differ in every
    batch, so they are no part of the structure, and a traced function may not read them."""


class _Class(NamedTuple):
    base: Any
    """The built-in class that makes its instances."""
    slots: dict[str, Any]


@functools.lru_cache(maxsize=1024)
def _inspected(cls: type) -> _Class | None:
    if cls is types.MappingProxyType:
        return _Class(cls, {})
    is_plain = dataclasses.is_dataclass(cls) or issubclass(cls, (Mapping, UserList, *_BUILT_IN[:-1]))
    is_plain &= not is_tensor_like(cls)
    # A module goes by its identity, and a finaliser would run for each copy.
    if not is_plain or issubclass(cls, nn.Module) or hasattr(cls, "__del__"):
        return None
    base = next(each for each in _BUILT_IN if issubclass(cls, each))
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
    return _Class(base, slots)


def is_tensor_like(cls: type) -> bool:
    """Specs and shapes count as tensors, so that a tree keeps its structure when they take their places."""
    return issubclass(cls, Tensor) or hasattr(cls, "_stands_for_tensor")


def is_plain_container(value: Any) -> bool:
    return _inspected(type(value)) is not None  # type: ignore[arg-type]


def take_apart(container: Any) -> tuple[list[Any], Structure]:
    """The children of a plain container, and what `put_together` needs besides."""
    cls: type = type(container)
    base, slots = _inspected(cls)  # type: ignore[misc]
    own = _instance_dict(container)
    attributes = {} if own is container else dict(own)
    for name, slot in slots.items():
        try:
            attributes[name] = slot.__get__(container)
        except AttributeError:  # the slot is empty
            continue

    store = _store_of(container, attributes) if base is object else None
    holder = attributes.pop(store) if store else container
    kind = type(holder) if store else base
    items: dict[Any, Any]
    if kind in (list, tuple):
        items = dict(enumerate(kind.__iter__(holder)))
    else:
        items = dict(kind.items(holder)) if issubclass(kind, Mapping) else {}

    mirrored = [name for name, value in attributes.items() if name in items and items[name] is value]
    records = {name: value for name, value in attributes.items() if items and _is_records(name, value)}
    for name in (*mirrored, *records):
        attributes.pop(name, None)
    if own is container:
        mirrored = ["__dict__"]
    factory = attributes.pop("default_factory") if base is defaultdict else None
    structure = Structure(cls, tuple(items), tuple(attributes), store, tuple(mirrored), factory, records)
    return [*items.values(), *attributes.values()], structure


def put_together(children: Iterable[Any], structure: Structure) -> Any:
    cls, children = structure.cls, list(children)
    base, slots = _inspected(cls)  # type: ignore[misc]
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


def _store_of(container: Any, attributes: dict[str, Any]) -> str | None:
    if isinstance(container, UserList):
        return "data"
    if not isinstance(container, Mapping):
        return None
    stores = (name for name, value in attributes.items() if type(value) is dict)
    return next((name for name in stores if list(attributes[name]) == list(container)), None)


def _is_records(name: str, value: Any) -> bool:
    if isinstance(value, Withheld):
        return True
    if not (name.startswith("_") and type(value) is list and value):
        return False
    return all(map(_is_opaque, value))


def _is_opaque(value: Any) -> bool:
    is_known = isinstance(value, (*_PLAIN, Iterable)) or callable(value) or is_tensor_like(type(value))
    return not (is_known or is_plain_container(value))


def _withheld(cls: type, name: str) -> Withheld:
    return Withheld(
        f"A {cls.__name__}'s {name} do not pass through a sharded function, since they differ in every "
        "batch. Read them from the original, outside the function, and pass what it needs as tensors."
    )

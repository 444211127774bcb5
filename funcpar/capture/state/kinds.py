"""Says, for each kind of Python object, how to list its contents, to read one item, and to refill it.

Each object counts as a mapping from keys to values: a list's keys are its indices, and a cell has the one
key `cell_contents`. An object's `__dict__` is followed as a dict of its own, so a type needs a row in
`_KINDS` only if it keeps values somewhere else.
"""

import array
import contextvars
import ctypes
import enum
import functools
import logging
import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcpar._torch.modules import scripted_attributes
from funcpar._torch.patches import unpatched
from funcpar.capture.state.generators import is_generator, set_state, state_of


class _Absent(enum.Enum):
    """The type of `ABSENT`. As an enum, it counts as a constant."""

    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT
"""Stands for the value of a key, an attribute or a variable that does not exist."""

Contents = dict[Any, Any]
Getter = Callable[[Any, Any, Any], Any]
"""`get(holder, key, default)` returns what the holder has under the key."""


class ObjectKind(NamedTuple):
    """The functions that look into one kind of object, and change it."""

    contents: Callable[[Any], Contents]
    """Returns all that the object holds, by key."""
    get: Getter
    """Reads one item. A guard calls it for each item in each call, so one that is written in C is best."""
    fill: Callable[[Any, Contents], None] | None = None
    """Replaces all that the object holds. It is None if the object cannot change."""
    structure: Callable[[Any], Any] | None = None
    """Returns what must be equal in a container beside its items: `tuple` gives the keys, `len` the size."""


def _dict_contents(source: Any) -> Contents:
    base: Any = OrderedDict if isinstance(source, OrderedDict) else dict
    return dict(base.items(source))


def _fill_dict(target: Any, contents: Contents) -> None:
    base: Any = OrderedDict if isinstance(target, OrderedDict) else dict  # A subclass may refuse, or do more.
    base.clear(target)
    for key, value in contents.items():
        base.__setitem__(target, key, value)


def _get_by_index(sequence: Any, index: int, default: Any) -> Any:
    return sequence[index] if index < len(sequence) else default


def _fill_sequence(target: Any, contents: Contents) -> None:
    target.clear()
    target.extend(contents.values())


def _get_member(collection: Any, member: Any, default: Any) -> Any:
    return member if member in collection else default


def _fill_by_update(target: Any, contents: Contents) -> None:
    target.clear()
    target.update(contents)


def _class_contents(cls: type) -> Contents:
    """A trace may first reach a class while it has patched it, but later calls find it without the patch."""
    return {name: unpatched(member) for name, member in vars(cls).items()}


def _get_class_attribute(cls: type, name: str, default: Any) -> Any:
    return vars(cls).get(name, default)


def _get_field(holder: Any, name: str, default: Any) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # An empty cell raises the latter.
        return default


def _fill_fields(target: Any, contents: Contents) -> None:
    for name, value in contents.items():
        if value is not ABSENT:
            object.__setattr__(target, name, value)
        elif _get_field(target, name, ABSENT) is not ABSENT:
            object.__delattr__(target, name)


def _with_fields(*names: str, mutable: bool = False) -> ObjectKind:
    """Returns the kind of an object that holds its values in these attributes, outside any `__dict__`."""

    def contents(source: Any) -> Contents:
        return {name: _get_field(source, name, ABSENT) for name in names}

    if mutable:
        return ObjectKind(contents, _get_field, _fill_fields)
    return ObjectKind(contents, getattr)


def _with_one_value(read: Callable[[Any], Any], write: Callable[[Any, Any], Any] | None = None) -> ObjectKind:
    """Returns the kind of an object whose whole state is `read(it)`, which `write(it, value)` sets."""

    def fill(target: Any, contents: Contents) -> None:
        assert write is not None
        write(target, contents["value"])

    return ObjectKind(
        contents=lambda source: {"value": read(source)},
        get=lambda source, key, default: read(source),
        fill=None if write is None else fill,
    )


def _write_numpy_bytes(target: np.ndarray, data: bytes) -> None:
    target[...] = np.frombuffer(data, target.dtype).reshape(target.shape)


def _fill_object_array(target: np.ndarray, contents: Contents) -> None:
    for index, value in contents.items():
        target.flat[index] = value


def _write_array_bytes(target: Any, data: bytes) -> None:
    target[:] = array.array(target.typecode, data)


def _write_c_bytes(target: Any, data: bytes) -> None:
    ctypes.memmove(ctypes.addressof(target), data, len(data))


def _get_scripted_attribute(module: Any, dotted_name: str, default: Any) -> Any:
    return operator.attrgetter(dotted_name)(module)


def _fill_scripted_module(module: Any, contents: Contents) -> None:
    for dotted_name, value in contents.items():
        path, _, name = dotted_name.rpartition(".")
        owner = operator.attrgetter(path)(module) if path else module
        setattr(owner, name, value)


def _write_context_variable(variable: contextvars.ContextVar[Any], value: Any) -> None:
    if value is not ABSENT:  # A variable cannot be unset.
        variable.set(value)


def _log_level(logger: logging.Logger) -> int | None:
    """Returns the one thing in a logger that a trace depends on. The rest is the library's bookkeeping."""
    return None if logger.disabled else logger.getEffectiveLevel()


DICT = ObjectKind(_dict_contents, dict.get, _fill_dict, structure=tuple)
MAPPING = ObjectKind(dict, lambda source, key, default: source.get(key, default), _fill_by_update, tuple)
"""The kind of a mapping that is no dict, which is used through its own methods."""
LIST = ObjectKind(lambda source: dict(enumerate(source)), _get_by_index, _fill_sequence, structure=len)
TUPLE = LIST._replace(fill=None)
SET = ObjectKind(lambda source: {key: key for key in source}, _get_member, _fill_by_update, structure=len)
CLASS = ObjectKind(_class_contents, _get_class_attribute)
CELL = _with_fields("cell_contents", mutable=True)
FUNCTION = _with_fields("__code__", "__defaults__", "__kwdefaults__", "__closure__")
ARRAY = _with_one_value(np.ndarray.tobytes, _write_numpy_bytes)._replace(
    structure=operator.attrgetter("shape", "dtype")
)
OBJECT_ARRAY = ObjectKind(
    contents=lambda source: dict(enumerate(source.flat)),
    get=lambda source, index, default: source.flat[index],
    fill=_fill_object_array,
    structure=np.shape,
)
C_VALUE = _with_one_value(bytes, _write_c_bytes)
LOGGER = _with_one_value(_log_level)
GENERATOR = _with_one_value(state_of, set_state)
"""The kind of a random generator of Python's or NumPy's."""
NOTHING = _with_fields()
"""The kind of an object that holds nothing visible outside its `__dict__`."""

_C_SCALAR = ctypes.c_int.__mro__[1]  # The base of `c_int`, `c_float` and so on has no public name.
_KINDS: dict[type, ObjectKind] = {
    dict: DICT,
    types.MappingProxyType: ObjectKind(dict, types.MappingProxyType.get, structure=tuple),
    list: LIST,
    deque: LIST,
    bytearray: LIST,
    tuple: TUPLE,
    set: SET,
    frozenset: SET._replace(fill=None),
    type: CLASS,
    types.CellType: CELL,
    types.FunctionType: FUNCTION,
    types.MethodType: _with_fields("__func__", "__self__"),
    types.BuiltinMethodType: _with_fields("__self__"),
    types.MethodWrapperType: _with_fields("__self__"),
    functools.partial: _with_fields("func", "args", "keywords"),
    property: _with_fields("fget", "fset"),
    staticmethod: _with_fields("__func__"),
    classmethod: _with_fields("__func__"),
    slice: _with_fields("start", "stop", "step"),
    weakref.ref: _with_one_value(lambda reference: reference()),
    contextvars.ContextVar: _with_one_value(lambda variable: variable.get(ABSENT), _write_context_variable),
    np.ndarray: ARRAY,
    array.array: _with_one_value(bytes, _write_array_bytes),
    _C_SCALAR: C_VALUE,
    ctypes.Array: C_VALUE,
    ctypes.Structure: C_VALUE,
    logging.Logger: LOGGER,
    torch.jit.ScriptModule: ObjectKind(scripted_attributes, _get_scripted_attribute, _fill_scripted_module),
}
"""The kind of each type, which its subclasses inherit."""


def kind_of(value: Any) -> ObjectKind:
    """Returns the kind that describes what the value holds outside its `__dict__`."""
    if isinstance(value, Tensor | np.memmap):  # A mapped file may be a whole data set.
        return NOTHING
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return OBJECT_ARRAY
    if is_generator(value):
        return GENERATOR
    for base in type(value).__mro__:
        if base in _KINDS:
            return _KINDS[base]
    slot_names = _slot_names(type(value))
    return _with_fields(*slot_names, mutable=True) if slot_names else NOTHING


def _slot_names(cls: type) -> list[str]:
    names = []
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            members = vars(base).items()
            names += [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    return names


_TRANSPARENT = {*_KINDS, object, OrderedDict, defaultdict, types.SimpleNamespace} - {np.ndarray, array.array}
"""The types written in C whose state is all in their items, their `__dict__` and their guarded properties."""


@functools.lru_cache(maxsize=4096)
def has_hidden_state(cls: type) -> bool:
    """Returns whether a part of the class is written in C, and so may keep values where nothing sees them."""
    for base in cls.__mro__:
        is_written_in_c = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if is_written_in_c and base not in _TRANSPARENT:
            return True
    return False


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Returns the value's `__dict__` if it has a plain one that is worth following, and otherwise None."""
    if isinstance(value, logging.Logger):
        return None
    try:
        attributes = vars(value)
    except TypeError:
        return None
    return attributes if isinstance(attributes, dict) else None

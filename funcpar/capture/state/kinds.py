"""The kinds of Python objects that a trace may read, and how to look into each and to change it."""

import array
import contextvars
import ctypes
import dataclasses
import enum
import functools
import io
import logging
import numbers
import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from funcpar._torch.modules import scripted_attributes
from funcpar.capture.state.generators import is_generator, set_state, state_of


class _Absent(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT
"""The value of a key, an attribute or a variable that does not exist."""

Contents = dict[Any, Any]


class Kind(NamedTuple):
    """How one kind of object holds other values, each under a key."""

    contents: Callable[[Any], Contents]
    get: Callable[[Any, Any, Any], Any]
    """`get(holder, key, default)`"""
    fill: Callable[[Any, Contents], None] | None = None
    """Replaces all that it holds. None if it cannot change."""
    outline: Callable[[Any], Any] | None = None
    """What tells, beside its values, that two hold the same: the keys, say."""


def _fill_dict(target: Any, contents: Contents) -> None:
    base: Any = OrderedDict if isinstance(target, OrderedDict) else dict  # a subclass may refuse or do more
    base.clear(target)
    for key, value in contents.items():
        base.__setitem__(target, key, value)


def _dict_contents(source: Any) -> Contents:
    base: Any = OrderedDict if isinstance(source, OrderedDict) else dict
    return dict(base.items(source))


def _at(sequence: Any, index: int, default: Any) -> Any:
    return sequence[index] if index < len(sequence) else default


def _own_attribute(cls: type, name: str, default: Any) -> Any:
    return vars(cls).get(name, default)


def _fill_sequence(target: Any, contents: Contents) -> None:
    target.clear()
    target.extend(contents.values())


def _fill_collection(target: Any, contents: Contents) -> None:
    target.clear()
    target.update(contents)


def _field(holder: Any, name: str, default: Any) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # the latter for an empty cell
        return default


def _fields(*names: str, mutable: bool = False) -> Kind:
    def fill(target: Any, contents: Contents) -> None:
        for name, value in contents.items():
            if value is not ABSENT:
                object.__setattr__(target, name, value)
            elif _field(target, name, ABSENT) is not ABSENT:
                object.__delattr__(target, name)

    def contents(source: Any) -> Contents:
        return {name: _field(source, name, ABSENT) for name in names}

    return Kind(contents, _field, fill) if mutable else Kind(contents, getattr)


def _one_value(get: Callable[[Any], Any], put: Callable[[Any, Any], Any] | None = None) -> Kind:
    fill = put and (lambda target, contents: put(target, contents["value"]))
    return Kind(lambda x: {"value": get(x)}, lambda x, key, default: get(x), fill)


def _fill_array(target: np.ndarray, data: bytes) -> None:
    target[...] = np.frombuffer(data, target.dtype).reshape(target.shape)


def _fill_objects(target: np.ndarray, contents: Contents) -> None:
    for at, value in contents.items():
        target.flat[at] = value


def _fill_numbers(target: Any, data: bytes) -> None:
    target[:] = array.array(target.typecode, data)


def _fill_c_value(target: Any, data: bytes) -> None:
    ctypes.memmove(ctypes.addressof(target), data, len(data))


def _scripted_attribute(module: Any, name: str, default: Any) -> Any:
    return operator.attrgetter(name)(module)


def _fill_scripted(module: Any, contents: Contents) -> None:
    for name, value in contents.items():
        path, _, last = name.rpartition(".")
        setattr(operator.attrgetter(path)(module) if path else module, last, value)


def _set_variable(variable: contextvars.ContextVar[Any], value: Any) -> None:
    if value is not ABSENT:  # a variable cannot be unset
        variable.set(value)


DICT = Kind(_dict_contents, dict.get, _fill_dict, tuple)
LIST = Kind(lambda x: dict(enumerate(x)), _at, _fill_sequence, len)
TUPLE = LIST._replace(fill=None)
SET = Kind(
    lambda x: {key: key for key in x},
    lambda x, key, default: key if key in x else default,
    _fill_collection,
    len,
)
CLASS = Kind(lambda x: dict(vars(x)), _own_attribute)
CELL = _fields("cell_contents", mutable=True)
FUNCTION = _fields("__code__", "__defaults__", "__kwdefaults__", "__closure__")
WEAK_REFERENCE = _one_value(lambda reference: reference())
ARRAY = _one_value(np.ndarray.tobytes, _fill_array)._replace(outline=lambda x: (x.shape, x.dtype))
OBJECT_ARRAY = Kind(lambda x: dict(enumerate(x.flat)), lambda x, at, _: x.flat[at], _fill_objects, np.shape)
C_VALUE = _one_value(bytes, _fill_c_value)
LOGGER = _one_value(lambda logger: None if logger.disabled else logger.getEffectiveLevel())
"""All else in a logger is the library's own bookkeeping."""
GENERATOR = _one_value(state_of, set_state)
MAPPING = Kind(dict, lambda x, key, default: x.get(key, default), _fill_collection, tuple)
"""For a mapping that is no dict, through its own methods."""
NOTHING = _fields()

_KINDS: dict[type, Kind] = {
    dict: DICT,
    types.MappingProxyType: Kind(dict, types.MappingProxyType.get, None, tuple),
    list: LIST,
    deque: LIST,
    bytearray: LIST,
    tuple: TUPLE,
    set: SET,
    frozenset: SET._replace(fill=None),
    type: CLASS,
    types.CellType: CELL,
    types.FunctionType: FUNCTION,
    types.MethodType: _fields("__func__", "__self__"),
    types.BuiltinMethodType: _fields("__self__"),
    types.MethodWrapperType: _fields("__self__"),
    functools.partial: _fields("func", "args", "keywords"),
    property: _fields("fget", "fset"),
    staticmethod: _fields("__func__"),
    classmethod: _fields("__func__"),
    slice: _fields("start", "stop", "step"),
    weakref.ref: WEAK_REFERENCE,
    contextvars.ContextVar: _one_value(lambda variable: variable.get(ABSENT), _set_variable),
    np.ndarray: ARRAY,
    array.array: _one_value(bytes, _fill_numbers),
    **dict.fromkeys([ctypes.c_int.__mro__[1], ctypes.Array, ctypes.Structure], C_VALUE),
    logging.Logger: LOGGER,
    torch.jit.ScriptModule: Kind(scripted_attributes, _scripted_attribute, _fill_scripted),
}


def kind_of(value: Any) -> Kind:
    """What it holds apart from its `__dict__`."""
    cls = type(value)
    if isinstance(value, Tensor | np.memmap):  # the latter may be a whole data set
        return NOTHING
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return OBJECT_ARRAY
    if is_generator(value):
        return GENERATOR
    known = next((_KINDS[base] for base in cls.__mro__ if base in _KINDS), None)
    if known is not None:
        return known
    slots = [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return _fields(*slots, mutable=True) if slots else NOTHING


_TRANSPARENT = {*_KINDS, object, OrderedDict, defaultdict, types.SimpleNamespace} - {np.ndarray, array.array}


@functools.lru_cache(maxsize=4096)
def has_hidden_state(cls: type) -> bool:
    """Whether a part of it is written in C, and so may keep values where nothing can see them."""
    return any(
        base not in _TRANSPARENT and isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in cls.__mro__
    )


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Its `__dict__`, if it has a plain one."""
    if isinstance(value, logging.Logger):
        return None
    try:
        attributes = vars(value)
    except TypeError:
        return None
    return attributes if isinstance(attributes, dict) else None


_CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), numbers.Number, str, bytes, range, enum.Enum),
    *(types.CodeType, dataclasses.Field, io.IOBase, logging.Handler),
    *(np.generic, np.dtype, torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
)
_SEALED_MODULES = (
    *("logging", "pathlib", "datetime", "re", "typing", "importlib", "_frozen_importlib", "_abc"),
    *("torch._ops", "torch._C", "torch._library", "torch.library", "torch._dynamo", "torch.distributed"),
    *(
        "funcpar.core.mesh",
        "funcpar.core.spec",
        "funcpar.report.plan",
        "funcpar.core.hardware",
        "funcpar.ops",
        "funcpar.capture",
        "triton",
    ),
)


def is_constant(value: Any) -> bool:
    """Whether it is compared as a value and never looked into: it cannot change, or it keeps a library's own
    bookkeeping, as an open file does."""
    cls: Any = type(value)
    return _is_constant_type(cls)


@functools.lru_cache(maxsize=4096)
def _is_constant_type(cls: type) -> bool:
    if issubclass(cls, Tensor | nn.Module | type | logging.Logger):
        return False
    sealed = tuple(f"{module}." for module in _SEALED_MODULES)
    return issubclass(cls, _CONSTANTS) or f"{cls.__module__}.".startswith(sealed)


def same_constant(first: Any, second: Any) -> bool:
    """1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN is not even equal to itself."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, float | complex | np.inexact):
        return repr(first) == repr(second)
    return bool(first == second)

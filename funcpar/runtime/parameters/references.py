"""Points every Python reference to an object at its successor.

A Parameter cannot become a DTensor in place, as `torch.utils.swap_tensors` would have it: the two classes'
instances differ in size. So the lists, attributes and variables that held the one are given the other.
"""

import collections
import contextlib
import ctypes
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

Pair = tuple[Callable[[], Any], Any]
"""A reference to an old object, weak if possible, and its successor."""
Successors = dict[int, Any]
"""Each new object, under the `id` of the old."""


def repoint(pairs: Sequence[Pair]) -> None:
    """References that Python cannot change, such as a bound method's, stay."""
    old, successors = _still_held(pairs)
    if old:
        _repoint_variables(successors)
        old.clear()  # what only a variable held is gone now, which often spares the search of the heap
        old, successors = _still_held(pairs)
    while old:
        old, successors = _repoint_holders(old, successors)
        if old:
            _repoint_variables(successors)


def _still_held(pairs: Sequence[Pair]) -> tuple[list[Any], Successors]:
    alive = [(x, new) for reference, new in pairs if (x := reference()) is not None]
    return [x for x, _ in alive], {id(x): new for x, new in alive}


def _repoint_variables(successors: Successors) -> None:
    """Assigns to the local variables of the callers, as a debugger does."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if not code.co_flags & inspect.CO_OPTIMIZED:
            continue  # its variables are in a dict like any other
        variables = frame.f_locals
        found = {name: successors[id(x)] for name, x in variables.items() if id(x) in successors}
        variables.update(found)
        if sys.version_info < (3, 13):  # `f_locals` is a copy that the frame keeps
            if found:
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            # The copy would keep alive what the caller deletes later. More users mean that `locals()` has it.
            if sys.getrefcount(variables) == 3:
                for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                    variables.pop(name, None)


def _repoint_holders(old: list[Any], successors: Successors) -> tuple[list[Any], Successors]:
    """Returns the holders that cannot change, and the copies that must take their places in turn."""
    frozen, copies = [], {}
    arguments = tuple(old)  # since Python 3.13, the tuple of this very call is among the holders
    for holder in gc.get_referrers(*arguments):
        if holder is old or holder is arguments:
            continue
        if not isinstance(holder, tuple | frozenset):
            _repoint_in(holder, successors)
            continue
        base: Any = tuple if isinstance(holder, tuple) else frozenset
        with contextlib.suppress(TypeError):  # a tuple type of C's, such as `torch.return_types`'
            copies[id(holder)] = base.__new__(type(holder), [successors.get(id(x), x) for x in holder])
            frozen.append(holder)
    # A copy may hold another of these holders, which the next round finds there.
    return frozen, copies


def _repoint_in(holder: Any, successors: Successors) -> None:
    def new(x: Any) -> Any:
        return successors.get(id(x), x)

    if isinstance(holder, dict):
        _repoint_in_dict(holder, successors)
    elif isinstance(holder, list | collections.deque):
        for at in [at for at, x in enumerate(holder) if id(x) in successors]:
            holder[at] = new(holder[at])
    elif isinstance(holder, set):
        found = [x for x in holder if id(x) in successors]
        holder.difference_update(found)
        holder.update(map(new, found))
    elif isinstance(holder, types.CellType):
        holder.cell_contents = new(holder.cell_contents)
    elif isinstance(holder, types.FunctionType):
        holder.__defaults__ = new(holder.__defaults__)
    elif isinstance(holder, functools.partial):
        holder.__setstate__((holder.func, new(holder.args), holder.keywords, vars(holder)))  # type: ignore[attr-defined]
    if not isinstance(holder, type):
        _repoint_attributes(holder, successors)


def _repoint_in_dict(holder: dict[Any, Any], successors: Successors) -> None:
    found = {key: successors[id(x)] for key, x in dict.items(holder) if id(x) in successors}
    owners = gc.get_referrers(holder) if "__module__" in holder else ()
    a_class = next((owner for owner in owners if isinstance(owner, type)), None)
    for key, x in found.items():
        if a_class is None:
            dict.__setitem__(holder, key, x)
        else:  # Python caches a class's attributes, and must hear of the change
            type.__setattr__(a_class, key, x)
    if any(id(key) in successors for key in holder):
        items = [(successors.get(id(key), key), x) for key, x in holder.items()]
        holder.clear()
        for key, x in items:
            holder[key] = x


def _repoint_attributes(holder: Any, successors: Successors) -> None:
    """An object holds its slots itself, and its attributes too until someone asks for `__dict__`."""
    with contextlib.suppress(AttributeError):
        _repoint_in_dict(object.__getattribute__(holder, "__dict__"), successors)
    members = (x for cls in type(holder).__mro__ if "__slots__" in vars(cls) for x in vars(cls).values())
    for slot in members:
        if isinstance(slot, types.MemberDescriptorType):
            with contextlib.suppress(AttributeError):  # an empty one
                slot.__set__(holder, successors.get(id(x := slot.__get__(holder)), x))

"""Points every Python reference to an old object at the new one that replaces it.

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
from typing import Any, NamedTuple

NewById = dict[int, Any]
"""Each new object, under the `id` of the old one."""


class ReplacedObject(NamedTuple):
    """An old object, and the new one that takes its place."""

    get_old: Callable[[], Any]
    """A reference to the old object, which is weak if that is possible."""
    new: Any


def repoint(replacements: Sequence[ReplacedObject]) -> None:
    """Replaces the objects everywhere, but for references that Python cannot change, such as a method's."""
    old_objects, new_by_id = _still_alive(replacements)
    if old_objects:
        _repoint_variables(new_by_id)
        # An object that only variables held is freed now, which often spares the search of the heap.
        old_objects.clear()
        old_objects, new_by_id = _still_alive(replacements)
    while old_objects:
        old_objects, new_by_id = _repoint_holders(old_objects, new_by_id)
        if old_objects:
            _repoint_variables(new_by_id)


def _still_alive(replacements: Sequence[ReplacedObject]) -> tuple[list[Any], NewById]:
    old_objects, new_by_id = [], {}
    for get_old, new in replacements:
        old = get_old()
        if old is not None:
            old_objects.append(old)
            new_by_id[id(old)] = new
    return old_objects, new_by_id


def _repoint_variables(new_by_id: NewById) -> None:
    """Assigns to the local variables of all callers, as a debugger does."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
        code = frame.f_code
        if not code.co_flags & inspect.CO_OPTIMIZED:
            continue  # it is a module's or a class's, whose variables are in an ordinary dict
        variables = frame.f_locals
        changes = {name: new_by_id[id(value)] for name, value in variables.items() if id(value) in new_by_id}
        variables.update(changes)
        if sys.version_info < (3, 13):  # there `f_locals` is a copy, which the frame keeps
            if changes:
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            # The copy would keep alive what the caller deletes later, so it is emptied. Its three references
            # are the frame's, ours and the argument; with more, the caller holds it through `locals()`.
            if sys.getrefcount(variables) == 3:
                for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                    variables.pop(name, None)


def _repoint_holders(old_objects: list[Any], new_by_id: NewById) -> tuple[list[Any], NewById]:
    """Changes every container and object that holds one of the old objects.

    Tuples and frozensets cannot change, so it copies them. It returns those holders and their copies, to be
    replaced in the next round. That round also mends a copy that holds another such holder.
    """
    immutable_holders, copies = [], {}
    arguments = tuple(old_objects)  # since Python 3.13, the tuple of this very call is among the holders
    for holder in gc.get_referrers(*arguments):
        if holder is old_objects or holder is arguments:
            continue
        if not isinstance(holder, tuple | frozenset):
            _repoint_in(holder, new_by_id)
            continue
        base: Any = tuple if isinstance(holder, tuple) else frozenset
        with contextlib.suppress(TypeError):  # for a tuple type written in C, such as `torch.return_types`'
            copies[id(holder)] = base.__new__(type(holder), [new_by_id.get(id(x), x) for x in holder])
            immutable_holders.append(holder)
    return immutable_holders, copies


def _repoint_in(holder: Any, new_by_id: NewById) -> None:
    def replaced(value: Any) -> Any:
        return new_by_id.get(id(value), value)

    if isinstance(holder, dict):
        _repoint_in_dict(holder, new_by_id)
    elif isinstance(holder, list | collections.deque):
        positions = [position for position, item in enumerate(holder) if id(item) in new_by_id]
        for position in positions:
            holder[position] = replaced(holder[position])
    elif isinstance(holder, set):
        old_items = [item for item in holder if id(item) in new_by_id]
        holder.difference_update(old_items)
        holder.update(map(replaced, old_items))
    elif isinstance(holder, types.CellType):
        holder.cell_contents = replaced(holder.cell_contents)
    elif isinstance(holder, types.FunctionType):
        holder.__defaults__ = replaced(holder.__defaults__)
    elif isinstance(holder, functools.partial):
        state = holder.func, replaced(holder.args), holder.keywords, vars(holder)
        holder.__setstate__(state)  # type: ignore[attr-defined]
    if not isinstance(holder, type):
        _repoint_attributes(holder, new_by_id)


def _repoint_in_dict(holder: dict[Any, Any], new_by_id: NewById) -> None:
    changes = {key: new_by_id[id(value)] for key, value in dict.items(holder) if id(value) in new_by_id}
    owners = gc.get_referrers(holder) if "__module__" in holder else ()
    owning_class = next((owner for owner in owners if isinstance(owner, type)), None)
    for key, value in changes.items():
        if owning_class is None:
            dict.__setitem__(holder, key, value)
        else:  # Python caches a class's attributes, and must hear of the change
            type.__setattr__(owning_class, key, value)
    if any(id(key) in new_by_id for key in holder):  # all items are put in again, to keep their order
        items = [(new_by_id.get(id(key), key), value) for key, value in holder.items()]
        holder.clear()
        for key, value in items:
            holder[key] = value


def _repoint_attributes(holder: Any, new_by_id: NewById) -> None:
    """Changes an object's slots and attributes. It holds those directly until its `__dict__` is asked for."""
    with contextlib.suppress(AttributeError):
        _repoint_in_dict(object.__getattribute__(holder, "__dict__"), new_by_id)
    for cls in type(holder).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for slot in vars(cls).values():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # the slot may be empty
                    value = slot.__get__(holder)
                    slot.__set__(holder, new_by_id.get(id(value), value))

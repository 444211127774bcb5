"""Follows the Python state that a traced function reads and writes, such as attributes, globals and lists.

A trace bakes in every Python value that it read, so it may serve a later call only if a *guard* finds those
values unchanged. That call does not run the function, so it must repeat the *writes* that the trace made.

While the function is traced (`watch.py` drives this):

    listener.py        hears each function that starts, and each attribute that is used
    bytecode.py        says which variables a function uses, and which parts of them
    reads.py           takes a `Snapshot` of each object that the function can get to, and notes what it reads
    changes.py         compares objects with their snapshots, and undoes the differences
    write_recorder.py  turns the differences into `Writes`

In each later call:

    guard.py           checks that the function would read the same
    hooks.py           tells it which of a module's hooks are repeats that change nothing
    writes.py          repeats the writes with this call's objects and tensors

To guard something new, add one of these:

    a type whose contents are not in its `__dict__`     a row of `_KINDS` in kinds.py
    a type that cannot change, and so goes by `==`      a row of `_CONSTANT_TYPES` in constants.py
    a fact about an object, such as its length          a rule in `PROPERTY_RULES` in properties.py
    something that no check can cover, such as a clock  a case in effects.py, so that each call is traced anew
    a global setting that C code reads                  a function in `_SETTINGS` in api/call_key.py
"""

from funcpar.capture.state.arguments import ArgumentCopies, is_object, subtrees_of
from funcpar.capture.state.guard import Guard, Mismatch, State
from funcpar.capture.state.listener import without_listening
from funcpar.capture.state.tensor_attributes import copy_user_attributes
from funcpar.capture.state.watch import Watch, watching
from funcpar.capture.state.write_recorder import StoredTensor
from funcpar.capture.state.writes import CallWrites, Writes

__all__ = [
    "ArgumentCopies",
    "CallWrites",
    "Guard",
    "Mismatch",
    "State",
    "StoredTensor",
    "Watch",
    "Writes",
    "copy_user_attributes",
    "is_object",
    "subtrees_of",
    "watching",
    "without_listening",
]

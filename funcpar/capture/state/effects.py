"""Recognises the calls with which a function reaches beyond the objects that a guard can watch.

It may read a clock or a file, print, log or start a thread. Its trace then serves one call only. An effect is
worded to follow "The function", as in "reads the clock".
"""

import concurrent.futures
import datetime
import io
import logging
import os
import random
import threading
import time
from types import FrameType
from typing import Any

import torch

from funcpar.capture.state.frameworks import is_framework_file

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
NOTABLE_BUILTINS = {
    *_CLOCKS,
    *(f"{clock}_ns" for clock in _CLOCKS),
    *("now", "today", "urandom", "random", "getrandbits", "print", "write", "open"),
}
"""The names of the functions written in C that may have an effect. `effect_of_builtin` sees only these."""

EFFECTS_OF_CODE = {
    id(logging.Logger.callHandlers.__code__): "logs",
    id(threading.Thread.start.__code__): "starts a thread",
    id(concurrent.futures.ThreadPoolExecutor.submit.__code__): "hands work to a thread",
    id(torch.initial_seed.__code__): "reads PyTorch's seed",
}
"""What each of these Python functions does, by the `id` of its code."""
_HOUSEKEEPERS = ("importlib", "linecache", "tokenize", "warnings", "funcpar", "torch._", "torch.fx")
"""Modules whose names start like this open files and log for reasons of their own."""


def effect_of_builtin(frame: FrameType, builtin: Any) -> str | None:
    """Returns the effect that the frame has by calling a function written in C, or None if it has none."""
    owner = builtin.__self__
    if builtin is os.urandom or isinstance(owner, random.Random):
        return None if _is_sympys_draw(frame) else "draws from a random generator"
    if builtin is open:
        return with_users_line("opens a file", frame)
    if is_framework_file(frame.f_code.co_filename):
        return None
    if owner is time or owner is datetime.datetime or owner is datetime.date:
        return with_users_line("reads the clock", frame)
    if builtin is print or isinstance(owner, io.IOBase):
        return with_users_line("prints or writes", frame)
    return None


def _is_sympys_draw(frame: FrameType) -> bool:
    """Returns whether SymPy draws, to shuffle the order in which it tries to prove facts about a size."""
    while frame.f_back and frame.f_globals.get("__name__") == random.__name__:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("sympy.core.assumptions")


def _runs_only_once(frame: FrameType) -> bool:
    """Returns whether the frame is that of a function under `functools.cache`, like transformers'
    `warning_once`. Later calls of the plain function would skip it too."""
    function: Any = frame.f_globals.get(frame.f_code.co_name)
    if not hasattr(function, "cache_parameters") or function.cache_parameters()["maxsize"] is not None:
        return False
    return getattr(function.__wrapped__, "__code__", None) is frame.f_code


def with_users_line(effect: str, frame: FrameType | None) -> str | None:
    """Adds the user's line that led to the frame to an effect. Returns None if the effect is a framework's
    own business, or would not happen again.
    """
    while frame and is_framework_file(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith(_HOUSEKEEPERS):
            return None
        frame = frame.f_back
    if frame is None or _runs_only_once(frame):
        return None
    return f"{effect}, in line {frame.f_lineno} of {frame.f_code.co_filename}"

"""Recognises the calls with which a function reaches beyond the objects that a guard can watch.

It may read a clock or a file, print, log or start a thread. Its trace then serves one call only.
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

_CLOCKS = {
    name + unit for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")
}
NOTABLE_BUILTINS = _CLOCKS | {"now", "today", "urandom", "random", "getrandbits", "print", "write", "open"}
"""The names of the only ones that `effect_of_builtin` has to be asked about."""

EFFECTS_OF_CODE = {
    id(logging.Logger.callHandlers.__code__): "logs",
    id(threading.Thread.start.__code__): "starts a thread",
    id(concurrent.futures.ThreadPoolExecutor.submit.__code__): "hands work to a thread",
    id(torch.initial_seed.__code__): "reads PyTorch's seed",
}
_HOUSEKEEPERS = ("importlib", "linecache", "tokenize", "warnings", "funcpar", "torch._")
"""The starts of the names of modules that open files and log for reasons of their own."""


def effect_of_builtin(frame: FrameType, builtin: Any) -> str | None:
    """What `frame` does by this call, to follow "The function", if no guard or write can stand for it."""
    owner = builtin.__self__
    if builtin is os.urandom or isinstance(owner, random.Random):
        return "draws from a random generator"
    if builtin is open:
        return on_users_behalf("opens a file", frame)
    if is_framework_file(frame.f_code.co_filename):
        return None
    if owner is time or owner is datetime.datetime or owner is datetime.date:
        return on_users_behalf("reads the clock", frame)
    if builtin is print or isinstance(owner, io.IOBase):
        return on_users_behalf("prints or writes", frame)
    return None


def on_users_behalf(effect: str, frame: FrameType | None) -> str | None:
    """The effect with the user's line that led to it, or None if it is a framework's own business."""
    while frame and is_framework_file(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith(_HOUSEKEEPERS):
            return None
        frame = frame.f_back
    return frame and f"{effect}, in line {frame.f_lineno} of {frame.f_code.co_filename}"

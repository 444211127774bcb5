"""Keeps Dynamo out of funcpar without importing it. `torch.compiler.disable` would, which takes seconds."""

import contextlib
import contextvars
import functools
import importlib
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._dynamo import eval_frame

from funcpar._torch.patches import Patch, patch_permanently, patched
from funcpar.errors import CaptureError

A = ParamSpec("A")
T = TypeVar("T")

_SKIP = eval_frame._FrameAction.SKIP
_LIBRARY_FOLDERS = (
    sysconfig.get_path("purelib"),
    sysconfig.get_path("platlib"),
    *torch.__path__,
    __file__.removesuffix("_torch/dynamo.py"),
)


def never_compiled(fn: Callable[A, T]) -> Callable[A, T]:
    """Has `torch.compile` break its graph at a call of `fn`, and compile nothing that `fn` calls.

    It marks `fn` itself, so a call costs nothing more.
    """
    eval_frame.set_code_exec_strategy(fn.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    fn._torchdynamo_disable = True  # type: ignore[attr-defined]
    return fn


def keep_out_of_graphs(cls: type) -> None:
    """Has `torch.compile` run ops on a tensor subclass eagerly. This function does import Dynamo."""
    importlib.import_module("torch._dynamo.config")
    patch_permanently(Patch.NONTRACEABLE_TYPE, cls)


@contextlib.contextmanager
def in_place_of_compiler() -> Iterator[None]:
    """Has this thread run compiled functions as written, and tells libraries that they are being traced."""
    callback = eval_frame.set_eval_frame(None)
    try:
        with patched(Patch.DYNAMO_STANCE), patched(Patch.IS_COMPILING, _is_compiling):
            yield
    finally:
        eval_frame.set_eval_frame(callback)


@dataclass
class _EagerAttempt:
    """A capture in which the user's own code is told that nothing is compiling."""

    user_code_asked: bool = False


_EAGER_ATTEMPT = contextvars.ContextVar[_EagerAttempt | None]("eager attempt", default=None)


def preferring_eager_paths(capture: Callable[A, T]) -> Callable[A, T]:
    """Has `torch.compiler.is_compiling()` be false for the user's own code, as it is on one device.

    Such code often asks in order to skip a branch on data. So if the capture fails, it is made again with the
    answer that installed libraries always get, which is true.
    """

    @functools.wraps(capture)
    def run(*args: A.args, **kwargs: A.kwargs) -> T:
        attempt = _EagerAttempt()
        token = _EAGER_ATTEMPT.set(attempt)
        try:
            return capture(*args, **kwargs)
        except CaptureError:
            if not attempt.user_code_asked:
                raise
        finally:
            _EAGER_ATTEMPT.reset(token)
        return capture(*args, **kwargs)

    return run


def _is_compiling(asking_frame: Any) -> bool:
    while asking_frame.f_code.co_name == "is_compiling":  # PyTorch's older spellings call the newest.
        asking_frame = asking_frame.f_back
    if _is_choosing_a_check(asking_frame):
        return False
    attempt = _EAGER_ATTEMPT.get()
    if attempt is None or is_installed(asking_frame.f_code.co_filename):
        return True
    attempt.user_code_asked = True
    return False


def _is_choosing_a_check(frame: Any) -> bool:
    """Returns whether transformers' function for checks is asking, through its module's helpers. It would
    drop the check's message and type of error, which a trace can keep."""
    module = frame.f_globals
    while frame and frame.f_globals is module:
        if frame.f_code.co_name == "torch_compilable_check":
            return True
        frame = frame.f_back
    return False


def is_installed(filename: str) -> bool:
    """Returns whether a source file belongs to a library, and not to the user's own program."""
    return filename.startswith(_LIBRARY_FOLDERS) or "site-packages" in filename or "dist-packages" in filename

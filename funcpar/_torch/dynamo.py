"""Keeps Dynamo out of funcpar, without importing it. `torch.compiler.disable` would, which takes seconds."""

import contextlib
import contextvars
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._dynamo import eval_frame

from funcpar.errors import CaptureError

A = ParamSpec("A")
T = TypeVar("T")

_SKIP = eval_frame._FrameAction.SKIP
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("purelib", "platlib")),
    *torch.__path__,
    __file__.removesuffix("_torch/dynamo.py"),
)
_ASKED = contextvars.ContextVar[list[bool] | None]("asked", default=None)
"""Is set while the user's code is told that nothing is compiling, and notes whether it asked."""


def never_compiled(fn: Callable[A, T]) -> Callable[A, T]:
    """Has `torch.compile` break its graph at a call of `fn`, and compile nothing that `fn` calls.

    It marks `fn` itself, so a call costs nothing more.
    """
    eval_frame.set_code_exec_strategy(fn.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    fn._torchdynamo_disable = True  # type: ignore[attr-defined]
    return fn


def keep_out_of_graphs(kind: type) -> None:
    """Has `torch.compile` run ops on a tensor subclass eagerly. This one does import Dynamo."""
    from torch._dynamo import config

    config.nontraceable_tensor_subclasses.add(kind)


@contextlib.contextmanager
def compiled_code_as_written() -> Iterator[None]:
    """Has whatever `torch.compile` made run its Python code, so that a trace sees the ops."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    callback = eval_frame.set_eval_frame(None)  # a stance cannot be set while Dynamo is on
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        eval_frame.set_eval_frame(callback)


def preferring_eager_paths(capture: Callable[A, T]) -> Callable[A, T]:
    """Has `torch.compiler.is_compiling()` be false for the user's own code, as it is on one device.

    Such code often asks in order to skip a branch on data. So if the capture fails, it is made again with the
    answer that installed libraries always get, which is true.
    """

    @functools.wraps(capture)
    def run(*args: A.args, **kwargs: A.kwargs) -> T:
        asked: list[bool] = []
        function = torch.compiler.is_compiling
        # Its code is replaced, since modules that have imported the function by name keep it.
        code, token = function.__code__, _ASKED.set(asked)
        function.__code__ = _is_compiling.__code__
        try:
            return capture(*args, **kwargs)
        except CaptureError:
            if not asked:
                raise
        finally:
            _ASKED.reset(token)
            if code is not _is_compiling.__code__:
                function.__code__ = code
        return capture(*args, **kwargs)

    return run


def _is_compiling() -> bool:
    """Runs with the globals of `torch.compiler`."""
    from funcpar._torch.dynamo import is_compiling_for_caller

    return is_compiling_for_caller()


def is_compiling_for_caller() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "is_compiling":  # PyTorch's older spellings
        frame = frame.f_back
    file, asked = frame.f_code.co_filename, _ASKED.get()
    if asked is None or file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file:
        return torch.compiler._is_compiling_flag
    asked.append(True)
    return False

"""Finds the module and the line of the user's code that each op comes from."""

import bisect
import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from funcpar._torch.profiling import ACCUMULATES, newest_node, running_node, runs_write_to_view
from funcpar.capture.scopes import Scopes
from funcpar.ir.graph import Origin

A = ParamSpec("A")
T = TypeVar("T")

_LIBRARIES = (
    *(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))),
    contextlib.__file__,
)


@functools.cache
def _can_be_origin(filename: str) -> bool:
    """All code but PyTorch's and funcpar's can, Python's own included. Stored plans are matched by it."""
    return not filename.startswith(_LIBRARIES)


class Origins:
    def __init__(self) -> None:
        self.scopes = Scopes()
        self.fixed: Origin | None = None
        """Overrides what the stack says."""
        self._newest: list[int] = []
        """For each op so far, the newest autograd node when it ran."""
        self._origins: list[Origin] = []
        self._origin = functools.cache(Origin)

    def of_next_op(self) -> Origin:
        """A backward op has the origin of the op that it differentiates."""
        origin = self.fixed or self._here()
        self._newest.append(newest_node())
        self._origins.append(origin)
        return origin

    def deferred(self, run: Callable[A, T]) -> Callable[A, T]:
        """`run`, with its ops counted as made here, wherever it is called."""
        origin = self.fixed or self._here()

        def later(*args: A.args, **kwargs: A.kwargs) -> T:
            before, self.fixed = self.fixed, origin
            try:
                return run(*args, **kwargs)
            finally:
                self.fixed = before

        return later

    def _here(self) -> Origin:
        if (node := running_node()) is not None and node != ACCUMULATES and self._origins:
            # Autograd makes a node just before its op runs, but that of a write to a view just after.
            at = bisect.bisect_left(self._newest, node) - runs_write_to_view()
            return self._origins[max(0, min(at, len(self._origins) - 1))]
        frame = inspect.currentframe()
        while frame and not _can_be_origin(frame.f_code.co_filename):
            frame = frame.f_back
        place = (frame.f_code.co_filename, frame.f_lineno or 0) if frame else ()
        module = self.scopes.now[-1] if self.scopes.now else None
        return self._origin(module or "", "" if module is None else self.scopes.types[module], *place)

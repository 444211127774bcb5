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

_NEVER_ORIGINS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)
"""The code of PyTorch and funcpar, and the wrapper of their context managers. All other code can be an
origin, Python's own included. Stored plans are matched by origins, so this list must stay as it is."""


@functools.cache
def _can_be_origin(filename: str) -> bool:
    return not filename.startswith(_NEVER_ORIGINS)


class Origins:
    """Gives the ops of one trace their origins, in the order in which they are recorded."""

    def __init__(self) -> None:
        self.scopes = Scopes()
        self.override: Origin | None = None
        """While this is set, every op gets it as its origin."""
        self._origins: list[Origin] = []
        self._newest_nodes: list[int] = []
        """For each op so far, the number of the newest autograd node when it ran."""
        self._shared_origin = functools.cache(Origin)  # Equal origins are one object, which saves memory.

    def of_next_op(self) -> Origin:
        """Returns the origin of the op that is being recorded. Call it once for each op."""
        origin = self._current()
        self._newest_nodes.append(newest_node())
        self._origins.append(origin)
        return origin

    def deferred(self, run: Callable[A, T]) -> Callable[A, T]:
        """Wraps `run` so that its ops get the current origin, wherever it is called later."""
        origin = self._current()

        def later(*args: A.args, **kwargs: A.kwargs) -> T:
            outer_override = self.override
            self.override = origin
            try:
                return run(*args, **kwargs)
            finally:
                self.override = outer_override

        return later

    def _current(self) -> Origin:
        if self.override is not None:
            return self.override
        node = running_node()
        if node is not None and node != ACCUMULATES and self._origins:
            return self._of_forward_op(node)
        return self._from_stack()

    def _of_forward_op(self, node: int) -> Origin:
        """Returns the origin of the op that an autograd node differentiates, which backward's ops share."""
        index = bisect.bisect_left(self._newest_nodes, node)
        if runs_write_to_view():  # Autograd makes this node just after its op runs, and others just before.
            index -= 1
        return self._origins[max(0, min(index, len(self._origins) - 1))]

    def _from_stack(self) -> Origin:
        module, class_name = "", ""
        if self.scopes.running:
            module = self.scopes.running[-1]
            class_name = self.scopes.class_names[module]
        frame = inspect.currentframe()
        while frame and not _can_be_origin(frame.f_code.co_filename):
            frame = frame.f_back
        file, line = (frame.f_code.co_filename, frame.f_lineno or 0) if frame else ("", 0)
        return self._shared_origin(module, class_name, file, line, self.scopes.checkpoints)

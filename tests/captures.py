"""Counts captures and searches. A function cannot count its own traces, since its writes are repeated."""

import contextlib
import types
from unittest import mock

from funcpar.api.planning import search
from funcpar.api.tracing import trace


@contextlib.contextmanager
def counting():
    """Yields an object whose `captures` and `searches` have a `call_count`."""
    with (
        mock.patch.object(trace, "capture", _Counted(trace.capture)) as captures,
        mock.patch.object(search, "search", _Counted(search.search)) as searches,
    ):
        yield types.SimpleNamespace(captures=captures, searches=searches)


class _Counted:
    """Unlike a mock, it keeps no arguments alive."""

    def __init__(self, function):
        self._function, self.call_count = function, 0

    def __call__(self, *args, **kwargs):
        self.call_count += 1
        return self._function(*args, **kwargs)

"""Warns, once for a function, when something keeps making it be captured again."""

import sys
import warnings
from collections import Counter
from collections.abc import Hashable
from typing import Any

from funcpar.api.arguments import Arguments
from funcpar.capture.state.frameworks import is_framework_file

_KINDS = {int: "number", float: "number", str: "string"}
_ARGUMENT_CHANGES = 3
_STATE_CHANGES = 4
"""How many new captures one cause may force before the warning. A loop may toggle between a few states."""


class Churn:
    def __init__(self, title: str) -> None:
        self._title, self._has_warned = title, False
        self._values: dict[str, Any] = {}
        self._counts: Counter[Hashable] = Counter()

    def note_arguments(self, arguments: Arguments) -> None:
        values = {name: x for name, x in zip(arguments.names, arguments.leaves) if type(x) in _KINDS}
        for name in [name for name, x in values.items() if self._values.get(name, x) != x]:
            self._count(
                name,
                _ARGUMENT_CHANGES,
                f"Argument '{name}' of {self._title} is a Python {_KINDS[type(values[name])]} that keeps "
                "changing, and each new value is captured again. Pass a number as a 0-dim tensor, and leave "
                "out what the function does not use.",
            )
        self._values = values

    def note_state(self, key: Hashable, name: str) -> None:
        """`name` has a new value in a call with this cache key. A toggle costs captures for each key."""
        self._count(
            (key, name),
            _STATE_CHANGES,
            f"{self._title} reads {name}, which keeps changing, and each new value is captured again. Keep a "
            "number that changes in a 0-dim tensor, or use it outside the sharded function.",
        )

    def note_unrepeatable(self, what_it_does: str) -> None:
        self._count(
            what_it_does,
            _STATE_CHANGES,
            f"{self._title} {what_it_does}, so every call is captured again, which is slow. Do that outside "
            "the sharded function, and pass in what it needs as a tensor.",
        )

    def _count(self, cause: Hashable, limit: int, message: str) -> None:
        if self._has_warned:
            return
        self._counts[cause] += 1
        if self._counts[cause] >= limit:
            self._has_warned = True
            warn_at_callers_line(message)


def warn_at_callers_line(message: str) -> None:
    level, frame = 1, sys._getframe()
    while frame.f_back and is_framework_file(frame.f_code.co_filename):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)

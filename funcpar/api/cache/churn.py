"""Warns, once for each function, when something keeps making it be captured again."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from funcpar.api.arguments import Arguments
from funcpar.api.call_key import CallKey
from funcpar.api.warning import warn_at_callers_line

_TYPE_NAMES = {int: "number", float: "number", str: "string"}

# How many new captures one cause may force before the warning. A loop may toggle between a few states.
_ARGUMENT_CHANGES = 3
_STATE_CHANGES = 4


class RecaptureWarning:
    """Counts a function's captures by their causes, and warns when one cause has forced too many."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._has_warned = False
        self._has_warned_of_sizes = False
        self._last_values: dict[str, Any] = {}
        self._counts: Counter[Hashable] = Counter()

    def note_arguments(self, arguments: Arguments) -> None:
        """Counts each number or string among a capture's arguments that differs from the last capture's."""
        named = zip(arguments.leaf_names, arguments.leaves)
        values = {name: leaf for name, leaf in named if type(leaf) in _TYPE_NAMES}
        for name, value in values.items():
            if name in self._last_values and self._last_values[name] != value:
                self._count(
                    name,
                    _ARGUMENT_CHANGES,
                    f"Argument '{name}' of {self._title} is a Python {_TYPE_NAMES[type(value)]} that keeps "
                    "changing, and each new value is captured again. Pass a number as a 0-dim tensor, and "
                    "leave out what the function does not use.",
                )
        self._last_values = values

    def note_state(self, key: CallKey, name: str) -> None:
        """Counts a capture that a new value of `name` has forced. Each kind of call is counted apart, since
        a flag that is only toggled costs two captures for every shape."""
        self._count(
            (key.settings, key.constants, tuple(key.tensors), name),
            _STATE_CHANGES,
            f"{self._title} reads {name}, which keeps changing, and each new value is captured again. Keep a "
            "number that changes in a 0-dim tensor, or use it outside the sharded function.",
        )

    def note_unrepeatable(self, what_it_does: str) -> None:
        """Counts a capture that cannot be used again, because the function "draws from random", say."""
        self._count(
            what_it_does,
            _STATE_CHANGES,
            f"{self._title} {what_it_does}, so every call is captured again, which is slow. Do that outside "
            "the sharded function, and pass in what it needs as a tensor.",
        )

    def note_fixed_size(self, cause: str) -> None:
        """Warns, the first time, that a size which changes between calls cannot be left symbolic."""
        if not self._has_warned_of_sizes:
            self._has_warned_of_sizes = True
            warn_at_callers_line(
                f"{self._title} is captured and planned again for each new size of its arguments, which is "
                f"slow. Pad them to a few sizes, or remove the cause. {cause}"
            )

    def _count(self, cause: Hashable, limit: int, message: str) -> None:
        if self._has_warned:
            return
        self._counts[cause] += 1
        if self._counts[cause] >= limit:
            self._has_warned = True
            warn_at_callers_line(message)

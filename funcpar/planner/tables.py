"""Caches the tables that repeated blocks, and the several graphs of one search, have in common."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from funcpar.core.layout import Layout
from funcpar.planner.ports import Layouts

T = TypeVar("T")


class TableCache:
    """Makes equal tables one object. That saves work, and the solver finds repeated blocks by it.

    It keeps all that it returns alive, so the `id` of one table can be part of the key of another.
    """

    def __init__(self) -> None:
        self._tables: dict[Hashable, Any] = {}
        self._layouts: dict[Layouts, Layouts] = {}

    def intern(self, layouts: Iterable[Layout]) -> Layouts:
        """Returns the one tuple that stands for these layouts."""
        layouts = tuple(layouts)
        return self._layouts.setdefault(layouts, layouts)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns the table under this key, which `make` gives the first time."""
        if key not in self._tables:
            self._tables[key] = make()
        return self._tables[key]

"""`Recent`: a small store that drops the value which has gone unused for longest."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MOST_COSTLY_ENTRIES = 64
"""How many traces, plans and programs a function keeps."""
MOST_CHEAP_ENTRIES = 4
"""How many headers, executables and other values it keeps that are quick to make again."""


class Recent(Generic[T]):
    """Up to `size` values, each under a key. Several may share one.

    Keys are compared and not hashed: a call's key holds lists, and a loop mostly asks for the latest again.
    Each entry keeps the last of its equal keys, which is quick to compare if that very object comes again.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: list[tuple[Any, T]] = []

    def under(self, key: Any) -> Iterator[T]:
        """Yields the values under this key, the most recently used first."""
        for its_key, value in self._entries:
            if its_key == key:
                yield value

    def use(self, key: Any, value: T) -> T:
        """Stores the value under the key, or notes that it has been used again, and returns it."""
        if self._entries and self._entries[0][1] is value:
            self._entries[0] = key, value
            return value
        others = [entry for entry in self._entries if entry[1] is not value]
        self._entries = [(key, value), *others][: self._size]
        return value

    def clear(self) -> None:
        self._entries = []

    def drop(self, value: T) -> None:
        self._entries = [entry for entry in self._entries if entry[1] is not value]

    def get(self, key: Any, make: Callable[[], T]) -> T:
        """The latest value under the key. If there is none, it stores the one that `make` returns."""
        for index, (its_key, value) in enumerate(self._entries):
            if its_key == key:
                del self._entries[index]
                self._entries.insert(0, (key, value))
                return value
        value = make()
        self._entries = [(key, value), *self._entries][: self._size]
        return value

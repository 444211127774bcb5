"""Numbers repeated items, so that each can be kept once and referred to by position."""

from collections.abc import Hashable, Iterable
from typing import Any


class Numbering(dict[Any, int]):
    """A dict that gives each new key the next number. Its keys, in order, are the list that they index."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


def first_positions(keys: Iterable[Hashable]) -> list[int]:
    """Returns, for each key, the position of the first key that equals it."""
    first: dict[Hashable, int] = {}
    return [first.setdefault(key, position) for position, key in enumerate(keys)]

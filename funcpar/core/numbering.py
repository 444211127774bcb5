"""Numbers repeated items, so that a file can list each once and refer to it by position."""

from typing import Any


class Numbering(dict[Any, int]):
    """A dict that gives each new key the next number. Its keys, in order, are the list that they index."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))

"""Knows the parameters whose `.grad` lacks a part, because `no_sync` has put off its sum over the ranks."""

import weakref
from typing import Protocol


class TermHolder(Protocol):
    def reduce(self) -> None:
        """Adds all that it holds to the parameters' `.grad`. Every rank must call it."""


HOLDERS = weakref.WeakValueDictionary[int, TermHolder]()
"""For the `id` of each such parameter, what holds that part."""


def complete_gradient(parameter: object) -> None:
    holder = HOLDERS.get(id(parameter))
    if holder is not None:
        holder.reduce()

"""Finds tensors inside objects that are no pytrees, where `gather` and `from_local` cannot replace them."""

import gc
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from funcpar.errors import ArgumentTypeError

_WITHOUT_DATA = (type(None), int, float, complex, str, bytes, type, types.ModuleType, types.FunctionType)
"""Types that are not searched. Classes, modules and functions lead to the whole program."""
_MOST_OBJECTS = 100_000


def refuse_hidden_tensors(
    leaves: Iterable[tuple[str, Any]], matters: Callable[[Tensor], bool], caller: str
) -> None:
    """Raises if one of these named leaves is no tensor, but holds one that `matters` to the `caller`."""
    for path, leaf in leaves:
        if not isinstance(leaf, (Tensor, *_WITHOUT_DATA)) and _holds(leaf, matters):
            raise ArgumentTypeError(
                f"'{path}' is a {type(leaf).__name__} that holds tensors, but {caller} cannot take it apart. "
                "Pass them in a dict, a list or a dataclass, or pass a module's state_dict()."
            )


def _holds(root: Any, matters: Callable[[Tensor], bool]) -> bool:
    """Searches breadth first, along all that the garbage collector follows: attributes, slots and items."""
    queue, seen = [root], {id(root)}
    for each in queue:
        if isinstance(each, Tensor):
            if matters(each):
                return True
        elif len(queue) < _MOST_OBJECTS:
            for child in gc.get_referents(each):
                if id(child) not in seen and not isinstance(child, _WITHOUT_DATA):
                    seen.add(id(child))
                    queue.append(child)
    return False

"""Finds tensors inside objects that are no pytrees, where `gather` and `from_local` cannot replace them."""

import gc
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from funcpar.errors import ArgumentTypeError

_WITHOUT_DATA = (type(None), int, float, complex, str, bytes, type, types.ModuleType, types.FunctionType)
"""Classes, modules and functions lead to the whole program, and not to the object's own data."""
_MOST_OBJECTS = 100_000


def refuse_hidden(leaves: Iterable[tuple[str, Any]], counts: Callable[[Tensor], bool], caller: str) -> None:
    """Raises if one of these named leaves is no tensor, but holds one that `counts`."""
    for path, leaf in leaves:
        if not isinstance(leaf, (Tensor, *_WITHOUT_DATA)) and _holds(leaf, counts):
            raise ArgumentTypeError(
                f"'{path}' is a {type(leaf).__name__} that holds tensors, but {caller} cannot take it apart. "
                "Pass them in a dict, a list or a dataclass, or pass a module's state_dict()."
            )


def _holds(root: Any, counts: Callable[[Tensor], bool]) -> bool:
    """Goes breadth first, by the references that the garbage collector knows: attributes, slots and items."""
    found, seen = [root], {id(root)}
    for each in found:
        if isinstance(each, Tensor):
            if counts(each):
                return True
        elif len(found) < _MOST_OBJECTS:
            for child in gc.get_referents(each):
                if id(child) not in seen and not isinstance(child, _WITHOUT_DATA):
                    seen.add(id(child))
                    found.append(child)
    return False

"""Lets a language model build its cache for generating, as it does on one device, and withholds it.

Turning the cache off would change numbers: transformers only looks for packed sequences without one.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from funcpar._torch.pytree import tree_flatten, tree_unflatten
from funcpar.capture.trace import is_static_result
from funcpar.core.withheld import Withheld


def withholding_caches(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, with a placeholder for each cache among its results. Ops that only fill one drop out."""
    takes_option = "use_cache" in inspect.signature(forward).parameters

    def is_cache(leaf: Any) -> bool:
        if isinstance(leaf, Tensor) or is_static_result(leaf):
            return False
        return takes_option or any("Cache" in each.__name__ for each in type(leaf).__mro__)

    @functools.wraps(forward, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        leaves, structure = tree_flatten(result)
        if not any(map(is_cache, leaves)):
            return result
        return tree_unflatten([_withheld(x) if is_cache(x) else x for x in leaves], structure)

    return run


def _withheld(cache: Any) -> Withheld:
    return Withheld(
        f"A sharded module cannot return its {type(cache).__name__}. To decode with a cache, call the "
        "model's generate(), or pass a cache that you made and keep using that one. Otherwise pass "
        "use_cache=False."
    )

"""Lists a module's hooks without the repeats that change nothing, so that a guard can overlook those.

Each call of transformers' `gradient_checkpointing_enable` adds a hook that makes the embedding's result
require gradients, and `gradient_checkpointing_disable` leaves it there.
"""

import operator
import types
from collections.abc import Mapping
from typing import Any

_WHAT_CODE_DOES = operator.attrgetter("co_argcount", "co_code", "co_names", "co_consts")


def _require_gradient(module: Any, args: Any, output: Any) -> None:
    output.requires_grad_(True)


def _only_requires_gradient(hook: Any) -> bool:
    """Returns whether the hook has the code of `_require_gradient`, under whatever names."""
    if not isinstance(hook, types.FunctionType):
        return False
    return _WHAT_CODE_DOES(hook.__code__) == _WHAT_CODE_DOES(_require_gradient.__code__)


def distinct_hooks(table: Mapping[int, Any]) -> list[Any]:
    """Returns the table's hooks in order. Of several in a row that only require a gradient, it has one."""
    hooks: list[Any] = []
    for hook in table.values():
        if not (hooks and _only_requires_gradient(hooks[-1]) and _only_requires_gradient(hook)):
            hooks.append(hook)
    return hooks

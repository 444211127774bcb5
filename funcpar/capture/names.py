"""Names the leaves of a pytree by the Python expressions that reach them, such as `params["wte"]`."""

import json
from typing import Any

from funcpar._torch.pytree import tree_flatten_with_path


def named_leaves(tree: Any, root: str) -> list[tuple[str, Any]]:
    """Each leaf with its name. `root` is the name of the whole tree."""
    leaves, _ = tree_flatten_with_path(tree)
    return [(root + "".join(map(accessor, path)), leaf) for path, leaf in leaves]


def accessor(key: Any) -> str:
    """The text that selects one child of a container, such as `["wte"]`, `[0]` or `.loss`."""
    name = getattr(key, "key", None)
    return subscript(name) if isinstance(name, str) else str(key)


def subscript(name: str) -> str:
    """The text that looks a string up in a dict."""
    return f"[{json.dumps(name, ensure_ascii=False)}]"

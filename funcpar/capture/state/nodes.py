"""What is known of one object that a trace has come to."""

from dataclasses import dataclass, field
from typing import Any

from funcpar.capture.state import kinds
from funcpar.capture.state.kinds import Contents, Kind, is_constant


@dataclass(eq=False)
class Node:
    """One object, with its snapshot and the parts of it that the trace has read."""

    value: Any
    name: str
    """An expression that leads to it, for messages."""
    kind: Kind = kinds.NOTHING
    before: Contents = field(default_factory=dict)
    number: int = -1
    read: dict[Any, "Node"] = field(default_factory=dict)
    """What it held under each key that the trace may have read."""
    attributes: "Node | None" = None
    """Its `__dict__`."""
    is_whole: bool = False
    """Whether the trace may have read all of it."""
    is_pinned: bool = False
    """Whether only this very object serves, and not another that holds the same."""
    prefix: str | None = None
    """For a dict of attributes or variables, what their names start with."""
    assigned: set[str] = field(default_factory=set)
    """The attributes that the trace has set, even to the value that they had."""
    is_appended_to: bool = False
    key_of: str | None = None
    """The name of a dict or a set in which it is a key."""
    is_frameworks: bool = False
    """Whether it is the namespace of one of Python's or PyTorch's modules, whose changes are their own."""
    is_hooks: bool = False
    """Whether it is a module's table of hooks, whose keys are serial numbers that do not matter."""


def name_of(node: Node, key: Any) -> str:
    if node.prefix is not None:
        return f"{node.prefix}{key}"
    if node.kind.outline is not None and node.kind is not kinds.ARRAY:
        return f"{node.name}[{key!r}]" if is_constant(key) else f"{node.name}[...]"
    return f"{node.name}.{key}" if not str(key).startswith(("_", "cell_contents", "value")) else node.name

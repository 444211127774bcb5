"""Defines `Snapshot`, which holds all that a trace knows about one Python object."""

from dataclasses import dataclass, field
from typing import Any

from funcpar.capture.state import kinds
from funcpar.capture.state.constants import is_constant
from funcpar.capture.state.kinds import ABSENT, Contents, ObjectKind


@dataclass(eq=False)
class Snapshot:
    """One object, its contents before the trace could change them, and what the trace has read of those."""

    value: Any
    """The object itself."""
    name: str
    """An expression that leads to the object, for messages."""
    kind: ObjectKind = kinds.NOTHING
    before: Contents = field(default_factory=dict)
    """The object's contents when the trace first got to it."""
    number: int = -1
    """The snapshot's position in its `ReadSet`. Guards and writes refer to the object by it."""
    attributes: "Snapshot | None" = None
    """The snapshot of the object's `__dict__`."""
    default_factory: "Snapshot | None" = None
    """For a `defaultdict`, the snapshot of the function that fills in missing keys."""
    name_prefix: str | None = None
    """For a namespace, which holds attributes or variables, what their names start with in messages."""

    # How the trace has used the object.
    reads: dict[Any, "Snapshot"] = field(default_factory=dict)
    """The snapshot of the value under each key that the trace may have read."""
    is_fully_read: bool = False
    """Whether the trace may have read all of it, so that a new key would matter too."""
    assigned: set[str] = field(default_factory=set)
    """The attributes that the trace has set, even to the value that they had."""
    is_appended_to: bool = False
    key_in: str | None = None
    """The name of a dict or a set in which the object is a key."""

    # How a guard must treat it.
    by_identity: bool = False
    """Whether a later call must find this very object, and not just one that holds the same."""
    belongs_to_framework: bool = False
    """Whether it is a namespace of Python's or PyTorch's own, whose changes are not the function's writes."""
    is_hook_table: bool = False
    """Whether it is a module's table of hooks, whose keys are serial numbers that do not matter."""

    @property
    def is_namespace(self) -> bool:
        return self.name_prefix is not None

    def value_before(self, key: Any) -> Any:
        """Returns what the object first held under the key, or `ABSENT`."""
        return self.before.get(key, ABSENT)

    def name_of_item(self, key: Any) -> str:
        """Returns an expression for what the object holds under the key."""
        if self.is_namespace:
            return f"{self.name_prefix}{key}"
        if self.kind.structure is not None and self.kind is not kinds.ARRAY:
            return f"{self.name}[{key!r}]" if is_constant(key) else f"{self.name}[...]"
        if str(key).startswith(("_", "cell_contents", "value")):  # The user's code does not spell these out.
            return self.name
        return f"{self.name}.{key}"

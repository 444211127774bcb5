"""Defines what a profile is summed from: the cost of each forward op, and the memory that it touches."""

import enum
from dataclasses import dataclass, field

from funcpar._torch.ops import Op
from funcpar.core.meta import Meta


class MemoryRole(enum.Enum):
    """The column of a profile in which a tensor's bytes are counted."""

    ACTIVATION = enum.auto()
    PARAMETER = enum.auto()
    BUFFER = enum.auto()


@dataclass(eq=False)
class Storage:
    """The memory that a tensor shares with its views, and with what is written into it in place."""

    meta: Meta
    role: MemoryRole = MemoryRole.ACTIVATION
    made_by: int | None = None
    """The number of the forward op that allocates it, or None if no forward op does."""
    readers: list[int] = field(default_factory=list)
    """The numbers of the forward ops that read it."""
    is_returned: bool = False
    is_statistic: bool = False
    """Whether it is a by-product that is kept for backward, such as a norm's mean."""


@dataclass(eq=False)
class ProfiledOp:
    """The work and the memory of one forward op, together with those of its backward."""

    number: int
    """The op's position among the forward ops."""
    op: Op
    modules: tuple[str, ...]
    """The names of the modules that were running, outermost first."""
    flops: float = 0
    reads: list[Storage] = field(default_factory=list)
    writes: list[Storage] = field(default_factory=list)
    backward_flops: float = 0
    gradients: list[Storage] = field(default_factory=list)
    """The operands to which its backward gives a gradient."""
    saved: list[Storage] = field(default_factory=list)
    """The inputs and forward results that its backward reads."""
    scratch: list[Storage] = field(default_factory=list)
    """What its backward makes, and no longer needs when it returns."""
    without_rule: set[Op] = field(default_factory=set)
    """The ops, of either direction, whose FLOPs are a guess."""

"""What a profile is summed from: each forward op with its backward, and the memory that they touch."""

from dataclasses import dataclass, field

from funcpar._torch.ops import Op
from funcpar.core.meta import Meta

ACTIVATION, PARAMETER, BUFFER = "activation", "parameter", "buffer"


@dataclass(eq=False)
class Block:
    """The memory that a tensor shares with its views and with what is written into it in place."""

    meta: Meta
    kind: str = ACTIVATION
    made: int | None = None
    """The number of the step that allocates it; None if it was there before."""
    readers: list[int] = field(default_factory=list)
    """The steps that read it in forward."""
    returned: bool = False
    statistic: bool = False


@dataclass(eq=False)
class Step:
    number: int
    op: Op
    modules: tuple[str, ...]
    """The submodules that were running, outermost first."""
    reads: list[Block]
    writes: list[Block]
    flops: float = 0
    backward_flops: float = 0
    gradients: list[Block] = field(default_factory=list)
    """The operands that its backward gives a gradient."""
    kept: list[Block] = field(default_factory=list)
    """What its backward reads of forward's memory."""
    scratch: list[Block] = field(default_factory=list)
    """What its backward makes, and needs no longer when it returns."""
    without_rule: set[Op] = field(default_factory=set)

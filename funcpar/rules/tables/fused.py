"""funcpar's own ops. A random op is told the global rows and columns of its piece.

Batch norm's leading dimensions split like a batch, and its channels with no collective.
"""

from funcpar._torch.adamw import fused_adamw
from funcpar.ops import constraint
from funcpar.ops.classes import checked_classes
from funcpar.ops.table import FUSED_OPS
from funcpar.random import derive_key
from funcpar.rules.notation import Rule, Table

TABLE: Table = {
    **{each.op: Rule(**each.rule) for fused in FUSED_OPS for each in fused.passes},
    fused_adamw: Rule("... -> ...", flops=16),
    checked_classes: Rule("... -> ..."),
    derive_key: Rule("... _, ... -> ... _", flops=100),
    constraint.constrain_op: Rule("... -> ...", view=True),
}

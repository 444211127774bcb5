"""funcpar's own ops. A random op is told the global rows and columns of its piece."""

from funcpar._torch.adamw import fused_adamw
from funcpar.ops import constraint
from funcpar.ops.table import FUSED_OPS
from funcpar.random import derive_key
from funcpar.rules.notation import Rule, Table
from funcpar.rules.tables import batch_norm


def _rows_from_records() -> Table:
    """Makes a row of the rule that each pass of a fused op states. Batch norm's are a family of their own."""
    table = {}
    for fused in FUSED_OPS:
        for each in fused.passes:
            if each.op not in batch_norm.TABLE:
                table[each.op] = Rule(**each.rule)
    return table


TABLE: Table = {
    **_rows_from_records(),
    fused_adamw: Rule("... -> ...", flops=16),
    derive_key: Rule("... _, ... -> ... _", flops=100),
    constraint.constrain_op: Rule("... -> ...", view=True),
}

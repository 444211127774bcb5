"""Ops that capture replaces below autograd, because no row could divide them well as they are."""

from funcpar.capture.rewrites import (
    attention,
    bags,
    batch_norm,
    foreach,
    losses,
    random,
    reductions,
    scalars,
    simplify,
)

FAMILIES = (attention, bags, batch_norm, foreach, losses, random, reductions, scalars, simplify)
REWRITES = {op: rewrite for family in FAMILIES for op, rewrite in family.TABLE.items()}

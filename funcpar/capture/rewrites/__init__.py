"""Lists the rewrites, which replace ops on a finished tape that no rule could split well as they are.

Each module is one family, with a `TABLE` from op to rewrite. `capture/rewriter.py` says how a rewrite is
called.
"""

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
    slices,
)

FAMILIES = (attention, bags, batch_norm, foreach, losses, random, reductions, scalars, simplify, slices)
REWRITES = {op: rewrite for family in FAMILIES for op, rewrite in family.TABLE.items()}

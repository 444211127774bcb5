"""Collects the built-in sharding rules, one table for each family of ops, and finds the rule for a call."""

from funcpar._torch.ops import Op
from funcpar.rules.binding import Bound, bind, replicated_bound
from funcpar.rules.notation import Call, Rule, Table
from funcpar.rules.tables import (
    attention,
    convolutions,
    factories,
    fused,
    indexing,
    losses,
    matmuls,
    norms,
    pointwise,
    reductions,
    scatters,
    spatial,
    views,
)

FAMILIES = (
    attention,
    convolutions,
    factories,
    fused,
    indexing,
    losses,
    matmuls,
    norms,
    pointwise,
    reductions,
    scatters,
    spatial,
    views,
)
RULES: Table = {op: rule for family in FAMILIES for op, rule in family.TABLE.items()}
REGISTERED: Table = {}
"""The rules that users have added with `register_rule`."""


def find_rule(op: Op) -> Rule | None:
    """Returns the op's rule: a user's, a table's, or the one for all pointwise ops."""
    return REGISTERED.get(op) or RULES.get(op) or pointwise.by_tag(op)


def bind_call(call: Call) -> Bound:
    """Applies the op's rule to a call. Without a rule that fits, the call can only run replicated."""
    rule = find_rule(call.op)
    try:
        return bind(rule, call) if rule else replicated_bound(call)
    except Exception:
        if call.op in REGISTERED:  # its author can correct it, and needs to be told
            raise
        # A built-in rule that did not foresee this call must not stop the plan. `check_rule` shows the error.
        return replicated_bound(call)

"""Warns of a plan that spends much of its time in ops that no rule can split."""

from collections import defaultdict

from funcpar.api.planning.planned import Planned
from funcpar.api.warning import warn_at_callers_line
from funcpar.ir.schedule import RunOp
from funcpar.rules.interpreter import work

_NOTABLE_SHARE = 0.05


def warn_of_slow_fallbacks(planned: Planned) -> None:
    plan, function = planned.plan, planned.query.function
    if not plan.fallbacks or function.mesh.size == 1:
        return
    settings, seconds = planned.timeline.tasks.settings, defaultdict[str, float](float)
    for instruction in plan.schedule.instructions:
        if isinstance(instruction, RunOp):
            node = planned.graph.nodes[instruction.node]
            if (name := str(node.call.op)) in plan.fallbacks and node.bound_rule.rule is None:
                seconds[name] += work(
                    node.bound_rule, instruction.strategy, settings.grid, settings.hardware
                ).time
    share = sum(seconds.values()) / plan.time
    if share > _NOTABLE_SHARE:
        slowest_first = ", ".join(sorted(seconds, key=seconds.__getitem__, reverse=True))
        warn_at_callers_line(
            f"{function.title} is predicted to spend {share:.0%} of its time in ops that every rank runs "
            f"whole, since no rule covers them: {slowest_first}. Give each one a rule with "
            "funcpar.register_rule, or write it in other ops."
        )

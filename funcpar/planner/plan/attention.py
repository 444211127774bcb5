"""Says what a reader cannot tell from a plan's layouts: where attention is split along the sequence, and
where it takes a mask with an entry for each query and key."""

from collections import Counter
from collections.abc import Sequence

from funcpar.ir.graph import FORWARD, Graph
from funcpar.ir.schedule import RunOp, Schedule
from funcpar.rules.notation import Call

_MASKS = ("attn_mask", "attn_bias", "mask")


def describe_attention(graph: Graph, schedule: Schedule, axis_names: Sequence[str]) -> str:
    """Returns a phrase that counts forward's attention calls of each such kind. It is empty if none is."""
    kinds = Counter[str]()
    for run in (each for each in schedule.instructions if isinstance(each, RunOp)):
        node = graph.nodes[run.node]
        if node.phase != FORWARD or "attention" not in node.call.op.name():
            continue
        splits = [split for factor, split in run.strategy.splits if factor == "q"]
        axes = [axis_names[split.axis] for split in splits if split.axis < len(axis_names)]  # not in time
        if axes:
            in_stripes = f" in {splits[0].outer} stripes" if splits[0].outer > 1 else ""
            kinds[f"split along the sequence over {', '.join(axes)}{in_stripes}"] += 1
        if _has_full_mask(node.call):
            kinds["with a full mask"] += 1
    return "; ".join(f"{count} {kind}" for kind, count in kinds.items())


def _has_full_mask(call: Call) -> bool:
    masks = [call.arguments[name] for name in _MASKS if call.arguments.get(name)]
    return any(mask.ndim >= 2 and min(mask.shape[-2:]) > 1 for mask in masks)

"""Asks PyTorch's FLOP counter about an op that has no rule."""

import functools
from typing import Any

import torch

from funcpar._torch.inductor import untraced
from funcpar._torch.ops import split_arguments
from funcpar.rules.notation import Call, replace_metas


@functools.lru_cache(maxsize=1024)
@untraced()
def counted_flops(call: Call) -> float:
    """Returns the operations of the whole call, or 0 if the counter has no formula that takes it."""
    from torch.utils.flop_counter import flop_registry  # It imports Triton, which takes a second.

    formula = flop_registry.get(call.op.overloadpacket)
    if formula is None:
        return 0
    tensors = (torch.empty(x.shape, dtype=x.dtype, device="meta") for x in call.operands + call.results)
    args, kwargs = split_arguments(call.op, [replace_metas(value, tensors) for value in call.values])
    results: Any = replace_metas(call.returns, tensors)
    try:
        return float(formula(*args, **kwargs, out_val=results[0] if len(results) == 1 else tuple(results)))
    except (AssertionError, TypeError, ValueError):  # The formulas know only the usual shapes.
        return 0

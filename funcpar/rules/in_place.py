"""Lists the ops that can write a result over an operand, and the calls with which they do it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from funcpar._torch.adamw import adamw_in_place, fused_adamw
from funcpar._torch.ops import Op, foreach_form
from funcpar.ops import loss
from funcpar.rules.notation import Call

aten = torch.ops.aten


class InPlace(NamedTuple):
    """Says how one op is called so that it writes its results over its operands."""

    targets: tuple[tuple[int, ...], ...] | None
    """For each result, the indices of the operands that it may replace. None allows any."""
    into: Op | None = None
    """The overload that writes the op's one result to its last parameter, such as `out`."""
    each: Callable[..., Any] | None = None
    """The function that does the same to lists of tensors. It writes each result over its first target."""


def _pointwise(into: Op, foreach_name: str | None = None) -> InPlace:
    return InPlace(None, into, foreach_form(foreach_name) if foreach_name else None)


# Each of these reads an element and writes it in one pass. An op that takes several passes could read
# what it has already overwritten, and is left out.
IN_PLACE: Mapping[Op, InPlace] = {
    aten.add.Tensor: _pointwise(aten.add.out, "add"),
    aten.sub.Tensor: _pointwise(aten.sub.out, "sub"),
    aten.mul.Tensor: _pointwise(aten.mul.out),
    aten.div.Tensor: _pointwise(aten.div.out),
    aten.addcmul.default: _pointwise(aten.addcmul.out, "addcmul"),
    aten.addcdiv.default: _pointwise(aten.addcdiv.out, "addcdiv"),
    aten.lerp.Scalar: _pointwise(aten.lerp.Scalar_out, "lerp"),
    aten.neg.default: _pointwise(aten.neg.out),
    aten.exp.default: _pointwise(aten.exp.out),
    aten.sqrt.default: _pointwise(aten.sqrt.out),
    aten.tanh.default: _pointwise(aten.tanh.out),
    aten.sigmoid.default: _pointwise(aten.sigmoid.out),
    aten.silu.default: _pointwise(aten.silu.out),
    aten.threshold_backward.default: _pointwise(aten.threshold_backward.grad_input),
    aten.index_copy.default: InPlace(((0,),), aten.index_copy.out),
    aten.addmm.default: InPlace(((0,),), aten.addmm.out),
    loss.BACKWARD.op: InPlace(((0,),), loss.backward_into),
    fused_adamw: InPlace(((0,), (2,), (3,)), each=adamw_in_place),
}


def overwritable_operands(call: Call) -> list[list[int]]:
    """Returns, for each result, the indices of the operands of its shape and dtype that it may replace.

    The list is empty for an op that cannot work in place.
    """
    row = IN_PLACE.get(call.op)
    if row is None or call.out.dtype.is_complex:
        return []
    targets = row.targets or [range(len(call.operands))]
    return [
        [index for index in indices if call.operands[index] == result]
        for indices, result in zip(targets, call.results)
    ]

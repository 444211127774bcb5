"""The reductions of an ordinary step that no sharding rule splits: norms, overflow checks and the loss."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch import subclass
from funcpar._torch.dtensor import local_of
from funcpar._torch.ops import Op, argument_values, foreach_norm
from funcpar.core.layout import Split, make_layout, replicated
from funcpar.runtime.split import by_rule, on_whole, tensor
from funcpar.runtime.split.calls import Args, Kwargs
from funcpar.runtime.split.forms import Form, Mover, dense_strides, form_of, is_split, make_form, whole_form
from funcpar.runtime.split.mirrors import note_writes

aten = torch.ops.aten


def _from_all_ranks(values: Tensor, form: Form, mover: Mover) -> Tensor:
    """Every rank's vector, in a row each."""
    grid = form.piece.grid
    shape = math.prod(grid), len(values)
    layout = make_layout(shape, [tuple(map(Split, range(len(grid)))), ()], grid)
    rows = make_form(shape, dense_strides(shape), values.dtype, layout, form.mesh)
    return mover.reshard(values[None], rows, layout, replicated(2))


def _norms(tensors: list[Tensor], order: float, dtype: torch.dtype | None, mover: Mover) -> list[Tensor]:
    """The norms of split tensors of one dtype and device, as the norms of their pieces' norms."""
    forms, pieces = [form_of(x) for x in tensors], [local_of(x) for x in tensors]
    dtype = dtype or pieces[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    counted = [at for at, form in enumerate(forms) if pieces[at].numel() and _is_first_replica(form)]
    found = dict(zip(counted, foreach_norm([pieces[at] for at in counted], order, wide))) if counted else {}
    neutral = pieces[0].new_full((), math.inf if order < 0 else 0, dtype=wide.to_real())
    rows = _from_all_ranks(
        torch.stack([found.get(at, neutral) for at in range(len(tensors))]), forms[0], mover
    )
    norms = rows.sum(0) if order == 0 else torch.linalg.vector_norm(rows, order, dim=0)
    return list(norms.to(dtype.to_real()).unbind())


def _is_first_replica(form: Form) -> bool:
    split = form.piece.layout.split_axes
    return not any(index for axis, index in enumerate(form.piece.coordinate) if axis not in split)


def _has_norm(x: Tensor, dtype: torch.dtype | None) -> bool:
    """Whether `_norms` serves. Other calls, of which most are errors, are left to PyTorch."""
    is_inexact = x.is_floating_point() or x.is_complex()
    widens = dtype is None or (
        dtype.is_complex == x.is_complex() and torch.promote_types(x.dtype, dtype) == dtype
    )
    return is_split(x) and is_inexact and widens


def _vector_norm(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    x, order, dims, keepdim, dtype = argument_values(op, args, kwargs)
    is_of_all = not dims or sorted(dim + x.ndim * (dim < 0) for dim in dims) == list(range(x.ndim))
    if not (is_of_all and _has_norm(x, dtype)):
        return by_rule.run(op, args, kwargs)
    (norm,) = _norms([x], order, dtype, Mover(op, [x]))
    norm = norm.view([1] * x.ndim) if keepdim else norm
    return tensor.wrap(norm, whole_form(norm, form_of(x).mesh))


def _foreach_norm(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """One collective serves all the tensors of a dtype, as `clip_grad_norm_` needs."""
    tensors, order, dtype = argument_values(op, args, kwargs)
    groups, mover, norms = defaultdict(list), Mover(op, tensors), dict[int, Tensor]()
    for at, x in enumerate(tensors):
        groups[(x.dtype, x.device) if _has_norm(x, dtype) else None].append(at)
    for key, group in groups.items():
        members = [tensors[at] for at in group]
        if key is None:
            norms.update(zip(group, op([mover.whole(x) for x in members], order, dtype)))
        else:
            norms.update(zip(group, _norms(members, order, dtype, mover)))
    return [
        tensor.wrap(norms[at], whole_form(norms[at], form_of(x).mesh))
        if isinstance(x, DTensor)
        else norms[at]
        for at, x in enumerate(tensors)
    ]


def _unscale(op: Op, args: Args, kwargs: Kwargs) -> None:
    """`GradScaler`'s pass over the gradients. An overflow in one piece must skip the step on every rank."""
    gradients, found, scale = args
    mover = Mover(op, gradients)
    flag = mover.whole(found)
    op([local_of(x) if isinstance(x, DTensor) else x for x in gradients], flag, mover.whole(scale))
    if (split := next(filter(is_split, gradients), None)) is not None:
        flag.copy_(_from_all_ranks(flag.view(1), form_of(split), mover).amax())
    note_writes(gradients)


def _nll_loss(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Taken apart, so that split logits are not gathered. A sum in float16 could overflow."""
    x, target = args[:2] if op is aten.nll_loss_forward.default else args[1:3]
    has_rows = x.ndim == 2 and target.shape == x.shape[:1] and target.dtype == torch.int64
    if not (has_rows and is_split(x)) or x.dtype == torch.float16:
        return on_whole.run(op, args, kwargs)
    return subclass.reference(op)(*args, **kwargs)


HANDLERS: dict[Op, Callable[[Op, Args, Kwargs], Any]] = {
    aten.linalg_vector_norm.default: _vector_norm,
    aten._foreach_norm.Scalar: _foreach_norm,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss,
}

"""Runs any op as one device would: each rank gathers the operands, and keeps its piece of the outcome."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch import subclass
from funcpar._torch.dtensor import local_of
from funcpar._torch.memory import share_memory
from funcpar._torch.ops import Op, draws, may_alias
from funcpar.capture.tape import map_tensors
from funcpar.core.layout import conform
from funcpar.errors import ArgumentError
from funcpar.runtime.split import tensor
from funcpar.runtime.split.calls import Args, Kwargs, operands_of, written_by
from funcpar.runtime.split.draws import drawing_as_rank_0
from funcpar.runtime.split.forms import Form, Mover, dense_strides, form_of, overwrite, whole_form
from funcpar.runtime.split.mirrors import gathered_mirror, mirror_of, note_writes

_IGNORE_OLD_VALUES = {
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"),
    *("rand_like", "randint_like", "randn_like"),
}
"""These read nothing but the shape and strides of their first operand."""


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    operands, written = operands_of(args, kwargs), written_by(op, args, kwargs)
    dtensors: dict[int, Tensor] = {id(x): x for x in operands if isinstance(x, DTensor)}
    forms = [form_of(x) for x in dtensors.values()]
    if may_alias(op) and not written and isinstance(args[0], DTensor):
        return _view(op, args, kwargs)
    mover, wholes = Mover(op, operands), {}
    for key, x in dtensors.items():
        form = form_of(x)
        if not form.is_split:
            wholes[key] = local_of(x)
        elif x is args[0] and op.overloadpacket.__name__ in _IGNORE_OLD_VALUES and len(operands) == 1:
            wholes[key] = local_of(x).new_empty_strided(x.shape, form.strides)
        else:
            wholes[key] = conform(mover.whole(x), dense_strides(form.piece.whole, form.strides))
    its_args, its_kwargs = map_tensors(lambda x: wholes.get(id(x), x), (args, kwargs))
    before = [(x.shape, x.stride()) for x in written]

    device = next(iter(wholes.values())).device
    with contextlib.ExitStack() as stack:
        if device.type != "meta" and draws(op, args, kwargs):
            stack.enter_context(drawing_as_rank_0(op, args, kwargs, forms[0].mesh, device))
        results = op(*its_args, **its_kwargs)

    for x, (shape, strides) in zip(written, before):
        if (whole := wholes.get(id(x))) is None:
            continue
        form = form_of(x)
        if whole.shape != shape or (not form.is_split and whole.stride() != strides):  # as `out=` may
            tensor.become(x, tensor.wrap(whole, whole_form(whole, form.mesh)))
        elif form.is_split:
            overwrite(local_of(x), form.piece.take(whole))
    note_writes(written)
    originals = {id(wholes.get(id(x), x)): x for x in written}
    return map_tensors(lambda x: originals[id(x)] if id(x) in originals else _result(x, forms), results)


def _result(whole: Tensor, forms: list[Form]) -> Tensor:
    """A result of a split operand's shape is split as that is, so that it takes no more memory."""
    if whole.layout != torch.strided or whole.is_nested or whole.is_quantized:
        return whole
    for form in forms:
        if form.is_split and form.piece.whole == whole.shape:
            return tensor.laid_out(whole, form.piece.layout, form.mesh)
    return tensor.wrap(whole, whole_form(whole, forms[0].mesh))


def _view(op: Op, args: Args, kwargs: Kwargs) -> Any:
    x, mover = args[0], Mover(op, operands_of(args, kwargs))
    form, whole, mirror = form_of(x), local_of(x), mirror_of(x)
    with subclass.viewing(x):
        if form.is_split:
            if op is torch.ops.aten.as_strided.default:
                _check_owns_memory(whole, form)
            mirror = gathered_mirror(whole, form, mover)
            whole = mirror.whole
        rest, kwargs = map_tensors(mover.whole, (args[1:], kwargs))

        def wrap(view: Tensor) -> Tensor:
            if view.layout != torch.strided:
                return view
            return tensor.wrap(
                view, whole_form(view, form.mesh), mirror if share_memory(view, whole) else None
            )

        return map_tensors(wrap, op(whole, *rest, **kwargs))


def _check_owns_memory(piece: Tensor, form: Form) -> None:
    is_dense = form.strides == dense_strides(form.piece.whole, form.strides)
    if not is_dense or (piece.numel() and piece.untyped_storage().nbytes() != piece.nbytes):
        raise ArgumentError(
            "as_strided addresses the memory around this view, of which each rank holds only a piece. "
            "Apply it to a clone of the view, or to the tensor that it views."
        )

"""Gives a gradient the form of its tensor, whatever the ops between them made of it."""

import functools
from typing import cast

from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch.subclass import add_first_hook
from funcpar.runtime.split import tensor
from funcpar.runtime.split.forms import Form, form_of


def keep_form(x: Tensor) -> None:
    """A plain tensor's gradient will be plain, and a split leaf's will have its layout."""
    if not isinstance(x, DTensor):
        add_first_hook(x, _as_plain)
    elif x.is_leaf:
        add_first_hook(x, functools.partial(_laid_out, form_of(x), isinstance(x, tensor.SplitTensor)))


def _as_plain(gradient: Tensor | None) -> Tensor | None:
    return tensor.in_form(gradient, None) if isinstance(gradient, tensor.SplitTensor) else None


def _laid_out(form: Form, is_ours: bool, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or gradient.shape != form.piece.whole or gradient.is_sparse:
        return None
    if not is_ours:  # a user's own DTensor
        if not isinstance(gradient, tensor.SplitTensor):
            return None
        local = cast(DTensor, tensor.in_form(gradient, form)).to_local()
        shape, strides = gradient.shape, gradient.stride()
        return DTensor.from_local(local, form.mesh, form.spec.placements, shape=shape, stride=strides)
    if isinstance(gradient, tensor.SplitTensor) and form_of(gradient).piece == form.piece:
        return None
    return tensor.in_form(gradient, form)

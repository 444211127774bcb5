"""Losses that sum or average a term for each entry `...`. Cross-entropy is taken apart by capture."""

from typing import Any

import torch
from torch import Tensor

from funcpar.ops import ctc
from funcpar.rules.notation import WHOLE, Rule, Site, Table, rows

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


def _weighted(site: Site, x: Tensor) -> Tensor:
    """Scales `x` by this rank's share of the entries if the loss is a mean, since the op divides by its own
    count."""
    return x * site.sizes.share("...") if site.call.reduction == _MEAN else x


def _loss(template: str) -> Rule:
    """Returns a loss's rule. In the template, `{}` is the result's term, which depends on the reduction."""
    return Rule(
        lambda call: template.format("..." if call.reduction == _NONE else "") if call.self.ndim else WHOLE,
        reduce={"...": "sum"},
        flops=4,
        local=_local_loss,
    )


def _local_loss(site: Site, *args: Any) -> Any:
    out = site.call.op(*args)
    return _weighted(site, out) if isinstance(out, Tensor) else (_weighted(site, out[0]), *out[1:])


def _backward(signature: str) -> Rule:
    """Returns the rule for a loss's backward. The op counts the entries of `self`, so that must not
    broadcast."""
    return Rule(
        lambda call: signature if call.self.ndim and call.self.shape == call.out.shape else WHOLE,
        flops=4,
        local=_local_backward,
    )


def _local_backward(site: Site, grad: Tensor, *args: Any) -> Tensor:
    return site.call.op(_weighted(site, grad), *args)


TABLE: Table = {
    **rows(
        _loss("... -> {}"),
        aten.mse_loss.default,
        aten.smooth_l1_loss.default,
        aten.huber_loss.default,
        aten.soft_margin_loss.default,
        aten.binary_cross_entropy.default,
        aten.binary_cross_entropy_with_logits.default,
    ),
    **rows(
        _backward("... -> ..."),
        aten.mse_loss_backward.default,
        aten.smooth_l1_loss_backward.default,
        aten.huber_loss_backward.default,
        aten.soft_margin_loss_backward.default,
        aten.binary_cross_entropy_backward.default,
    ),
    aten.multi_margin_loss.default: _loss("... _, ..., _ -> {}"),
    aten.multi_margin_loss_backward.default: _backward("..., ... _, ..., _ -> ... _"),
    aten.multilabel_margin_loss_forward.default: _loss("... _ -> {}, ... _"),
    aten.multilabel_margin_loss_backward.default: _backward("..., ... _, ... _, ... _ -> ... _"),
    ctc.ctc_loss: Rule("_ n _, n _, n, n -> n", flops=8),
    ctc.ctc_loss_backward: Rule("n, _ n _, n _, n, n -> _ n _", flops=24),
}

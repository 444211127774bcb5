"""The norms and softmax, and the parts into which capture takes log-softmax and cross-entropy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcpar.core.layout import conform
from funcpar.ops import softmax
from funcpar.rules.notation import Call, Rule, Site, Table, each, rows, term
from funcpar.rules.tables.reductions import along_dim

aten = torch.ops.aten


def _by_features(template: str) -> Callable[[Call], str]:
    """Returns the signature of a norm over the last dimensions.

    In the template, `{x}` is the input's term, `{w}` the weight's and `{s}` a statistic's.
    """

    def signature(call: Call) -> str:
        features = " ".join(f"c{i}" for i in range(len(call.normalized_shape)))
        return template.format(x=f"... {features}", w=features, s="..." + " _" * len(call.normalized_shape))

    return signature


def _group_norm(
    site: Site,
    x: Tensor,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Any:
    """Runs group norm with this rank's own batch, channels and groups."""
    return aten.native_group_norm(x, weight, bias, *x.shape[:2], area, site.sizes["g"], eps)


def _group_norm_backward(site: Site, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    *saved, _batch, _channels, area, _groups, wanted = rest
    # The kernel takes the gradient to lie in memory as the input does.
    grad = conform(grad, x.stride())
    return aten.native_group_norm_backward(grad, x, *saved, *x.shape[:2], area, site.sizes["g"], wanted)


def _by_channel(template: str) -> Callable[[Call], str | None]:
    """Returns the signature of batch norm in training, where `{x}` in the template is the input's term.

    Capture leaves these ops in the graph only for a batch of one sample, as in instance norm.
    """

    def signature(call: Call) -> str | None:
        training = call.arguments.get("training") or call.arguments.get("train")
        return template.format(x="_ c" + " _" * (call.input.ndim - 2)) if training else None

    return signature


def _all_but_dim(call: Call) -> str:
    """Writes the signature of an op that scales each slice along `dim` by its norm: only `dim` may be
    split."""
    ndim = call.operands[0].ndim
    return each(ndim, set(range(ndim)) - {call.dim % ndim})


def _class_terms(call: Call) -> tuple[str, str]:
    """Returns the term of the logits, and that of a tensor with one entry for all the classes."""
    return term(call.x.ndim, {call.dim: "v"}), term(call.x.ndim, {call.dim: "_"})


def _local_cross_entropy_backward(
    site: Site, x: Tensor, peak: Tensor, scale: Tensor, target: Tensor, hit: Tensor, dim: int
) -> Tensor:
    """Computes the gradient of a rank's logits, counting only the targets among its own classes."""
    position, is_local = site.out.locate(dim, target)
    return softmax.cross_entropy_backward(x, peak, scale, position, hit.masked_fill(~is_local, 0), dim)


TABLE: Table = {
    aten.native_layer_norm.default: Rule(
        _by_features("{x}, {w}, {w} -> {x}, {s}, {s}"), whole=["c"], flops=8
    ),
    aten.native_layer_norm_backward.default: Rule(
        _by_features("{x}, {x}, {s}, {s}, {w}, {w} -> {x}, {w}, {w}"),
        reduce={"...": "sum"},
        whole=["c"],
        flops=12,
    ),
    aten._fused_rms_norm.default: Rule(_by_features("{x}, {w} -> {x}, {s}"), whole=["c"], flops=4),
    aten._fused_rms_norm_backward.default: Rule(
        _by_features("{x}, {x}, {s}, {w} -> {x}, {w}"), reduce={"...": "sum"}, whole=["c"], flops=8
    ),
    aten.native_group_norm.default: Rule(
        "b (g c) ..., (g c), (g c) -> b (g c) ..., b g, b g", flops=8, local=_group_norm
    ),
    aten.native_group_norm_backward.default: Rule(
        "b (g c) ..., b (g c) ..., b g, b g, (g c) -> b (g c) ..., (g c), (g c)",
        reduce={"b": "sum"},
        whole=["c", "..."],
        flops=12,
        local=_group_norm_backward,
    ),
    aten.native_batch_norm.default: Rule(_by_channel("{x}, c, c, c, c -> {x}, c, c"), flops=5),
    aten._native_batch_norm_legit.no_stats: Rule(_by_channel("{x}, c, c -> {x}, c, c"), flops=5),
    aten._native_batch_norm_legit_functional.default: Rule(
        _by_channel("{x}, c, c, c, c -> {x}, c, c, c, c"), flops=5
    ),
    aten.native_batch_norm_backward.default: Rule(
        _by_channel("{x}, {x}, c, c, c, c, c -> {x}, c, c"), flops=5
    ),
    **rows(
        Rule(_all_but_dim, flops=4),
        aten._weight_norm_interface.default,
        aten._weight_norm_interface_backward.default,
        aten.renorm.default,
    ),
    **rows(
        Rule(along_dim, flops=5),
        aten._softmax.default,
        aten._safe_softmax.default,
        aten._softmax_backward_data.default,
        aten._log_softmax.default,
        aten._log_softmax_backward_data.default,
    ),
    softmax.sum_exp: Rule(
        lambda call: "{0}, {1} -> {1}".format(*_class_terms(call)), reduce={"v": "sum"}, flops=3
    ),
    softmax.cross_entropy_backward: Rule(
        lambda call: "{0}, {1}, {1}, {1}, {1} -> {0}".format(*_class_terms(call)),
        flops=3,
        local=_local_cross_entropy_backward,
    ),
}

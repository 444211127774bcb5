"""Pooling, upsampling and other ops that treat each channel's image alone, by batch and by channel."""

import torch

from funcpar._torch.ops import Op
from funcpar.rules.notation import Rule, Table, rows

aten = torch.ops.aten


def _each_image(ndim: int, size: str | None = None, flops: float = 1) -> Rule:
    """Returns the rule for an op that mixes entries only within the last `ndim` dimensions."""
    image = "..." + " _" * ndim
    return Rule(f"{image} -> {image}", size=size, flops=flops)


def _find_op(template: str, ndim: int) -> Op:
    """Returns the ATen op with this name, where `{}` stands for the number of dimensions."""
    return getattr(aten, template.format(ndim)).default


_POOLS = ("avg_pool{}d", "_adaptive_avg_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d")
_UPSAMPLERS = {
    1: ("upsample_nearest1d", "_upsample_nearest_exact1d", "upsample_linear1d"),
    2: (
        "upsample_nearest2d",
        "_upsample_nearest_exact2d",
        "upsample_bilinear2d",
        "_upsample_bilinear2d_aa",
        "upsample_bicubic2d",
        "_upsample_bicubic2d_aa",
    ),
    3: ("upsample_nearest3d", "_upsample_nearest_exact3d", "upsample_trilinear3d"),
}

TABLE: Table = {
    **{
        _find_op(name + direction, ndim): _each_image(ndim)
        for name in _POOLS
        for ndim in (2, 3)
        for direction in ("", "_backward")
    },
    **{
        _find_op(name + direction, ndim): _each_image(ndim, size, flops=2**ndim)
        for ndim, names in _UPSAMPLERS.items()
        for name in names
        for direction, size in (("", None), ("_backward", "input_size"))
    },
    **{
        _find_op(name + direction, ndim): _each_image(ndim, flops=0)
        for name in ("reflection_pad{}d", "replication_pad{}d")
        for ndim in (1, 2, 3)
        for direction in ("", "_backward")
    },
    **{_find_op("max_unpool{}d", ndim): _each_image(ndim, flops=0) for ndim in (2, 3)},
    **{
        _find_op("fractional_max_pool{}d", ndim): Rule("{0}, ... _ -> {0}".format("..." + " _" * ndim))
        for ndim in (2, 3)
    },
    **{_find_op("fractional_max_pool{}d_backward", ndim): _each_image(ndim) for ndim in (2, 3)},
    aten.im2col.default: Rule("... c _ _ -> ... (c k) _", whole=["k"], flops=0),
    aten.col2im.default: Rule("... (c k) _ -> ... c _ _", whole=["k"]),
    aten.pixel_shuffle.default: Rule("... (c k) h w -> ... c (h i) (w j)", whole=list("kij"), flops=0),
    aten.pixel_unshuffle.default: Rule("... c (h i) (w j) -> ... (c k) h w", whole=list("kij"), flops=0),
    aten.channel_shuffle.default: Rule("b _ ... -> b _ ...", flops=0),
    **rows(
        Rule(lambda call: f"b c{' _' * (call.input.ndim - 2)}, b ... _ -> b c ...", flops=16),
        aten.grid_sampler_2d.default,
        aten.grid_sampler_3d.default,
    ),
    **rows(
        Rule(
            lambda call: "b c ..., {0}, b ... _ -> {0}, b ... _".format("b c" + " _" * (call.input.ndim - 2)),
            reduce={"c": "sum", "...": "sum"},
            flops=32,
        ),
        aten.grid_sampler_2d_backward.default,
        aten.grid_sampler_3d_backward.default,
    ),
    aten.affine_grid_generator.default: Rule(
        lambda call: f"b _ _ -> b{' _' * (call.out.ndim - 1)}",
        local=lambda site, theta, size, align: site.call.op(theta, [len(theta), *size[1:]], align),
    ),
}

"""Convolutions of any dimension, by batch `b`, group `g`, and each group's input `i` and output `o` channels.

The kernel `k` is applied at the positions `p`: the output's, or the input's if the convolution is transposed.
"""

from typing import Any

import torch
from torch import Tensor

from funcpar.core.kernel_time import MatmulShape
from funcpar.rules.notation import Call, Rule, Site, Sizes, Table

aten = torch.ops.aten


def _terms(call: Call) -> tuple[str, str, str]:
    """Returns the terms of the input, the weight and the output."""
    p, q, k = (" ".join(f"{name}{d}" for d in range(call.weight.ndim - 2)) for name in "pqk")
    if call.transposed:
        return f"b (g i) {p}", f"(g i) o {k}", f"b (g o) {q}"
    return f"b (g i) {q}", f"(g o) i {k}", f"b (g o) {p}"


def _flops(n: Sizes) -> int:
    return 2 * n["b"] * n["g"] * n["i"] * n["o"] * n["p"] * n["k"]


def _shape(n: Sizes) -> MatmulShape:
    """Returns the matmul that cuDNN makes of a convolution. It packs narrow groups into one tile."""
    return MatmulShape(n["b"] * n["p"], n["g"] * n["o"], n["i"] * n["k"], is_convolution=True)


def _convolve(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Convolves a rank's pieces, with its own number of groups. With no input channel it gives the bias."""
    if site.sizes["i"] == 0 and bias is not None:
        return x.new_zeros(site.out.shape) + bias.view(-1, *[1] * (x.ndim - 2))
    *geometry, _groups = options
    return aten.convolution(x, weight, bias, *geometry, site.sizes["g"])


def _gradients(site: Site, grad: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *options: Any) -> Any:
    """Runs the convolution's backward on a rank's pieces, with its own number of groups."""
    *geometry, _groups, wanted = options
    *others, bias = aten.convolution_backward(
        grad, x, weight, [grad.shape[1]], *geometry, site.sizes["g"], wanted
    )
    # Ranks that differ only in their input channels all find the bias's gradient. The first one gives it.
    grad_piece, input_piece, _ = site.operands
    repeating = set(input_piece.layout.split_axes) - set(grad_piece.layout.split_axes)
    if bias is not None and any(site.out.coordinate[axis] for axis in repeating):
        bias = torch.zeros_like(bias)
    return *others, bias


def _wide_convolve(site: Site, x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    """Convolves float16 pieces in float32.

    By default cuDNN runs float32 on the tensor cores too, as TF32, which holds any float16 exactly.
    """
    return _convolve(site, x.float(), weight.float(), *options)


def _wide_gradients(site: Site, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    """Computes gradients from float16 pieces in float32. The input's stays float16 unless it is partial."""
    *geometry, wanted = options
    wide = grad.float(), x.float(), weight.float()
    if not wanted[0] or site.out.layout.partial:
        return _gradients(site, *wide, *geometry, wanted)
    _, *others = _gradients(site, *wide, *geometry, [False, *wanted[1:]])
    return _gradients(site, grad, x, weight, *geometry, [True, False, False])[0], *others


def _backward_flops(n: Sizes, weight_factor: int = 1) -> int:
    """Counts one convolution for the input's gradient and `weight_factor` for the weight's, if wanted."""
    wants_input, wants_weight, _ = n.call.output_mask
    return _flops(n) * ((1 if wants_input else 0) + (weight_factor if wants_weight else 0))


TABLE: Table = {
    aten.convolution.default: Rule(
        lambda call: "{}, {}, (g o) -> {}".format(*_terms(call)),
        reduce={"i": "sum"},
        whole=list("pqk"),
        addends=["bias"],
        flops=_flops,
        shape=_shape,
        copies=[1],  # the weight, in the kernel's own order
        local=_convolve,
        wide=_wide_convolve,
    ),
    aten.convolution_backward.default: Rule(
        lambda call: "{2}, {0}, {1} -> {0}, {1}, (g o)".format(*_terms(call)),
        reduce=dict.fromkeys("bio", "sum"),
        whole=list("pqk"),
        # torch.utils.flop_counter counts the weight's gradient as if there were no groups.
        flops=lambda n: _backward_flops(n, weight_factor=n["g"]),
        executed=_backward_flops,
        shape=_shape,
        copies=[2, 2],
        local=_gradients,
        wide=_wide_gradients,
    ),
}

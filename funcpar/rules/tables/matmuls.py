"""Matrix products, which `einsum` and `matmul` arrive as, and distances. The factors `k` are summed."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from funcpar.core.kernel_time import MatmulShape
from funcpar.rules.notation import Call, PerCall, Rule, Site, Sizes, Table, rows, term

aten = torch.ops.aten


def _multiply_adds(n: Sizes) -> int:
    return 2 * math.prod(n.values())


def _shape(n: Sizes) -> MatmulShape:
    return MatmulShape(n["m"], n["n"], n["k"], batch=n["b"])


def _product(signature: PerCall[str], *linear: str) -> Rule:
    """Returns the rule for a product that sums over `k`, and is linear in each of the named parameters."""
    has_two_matrices = isinstance(signature, str) and signature.endswith("m n")
    shape = _shape if has_two_matrices else None
    return Rule(signature, reduce={"k": "sum"}, linear=linear, flops=_multiply_adds, shape=shape)


def _biased(signature: str, left: str, right: str) -> Rule:
    """Returns the rule for `beta * self + alpha * (left @ right)`, where `self` broadcasts to the result."""

    def with_addend(call: Call) -> str:
        result = signature.partition("->")[2].split()
        return f"{' '.join(result[len(result) - call.self.ndim :])}, {signature}"

    product = _product(signature, f"self {left}", f"self {right}")
    return replace(product, signature=with_addend, addends=["self"])


def _wide_product(site: Site, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiplies float16 pieces into float32. cuBLAS sums in float32 anyway, and can leave that unrounded."""
    if not (a.is_cuda and a.numel()):
        return a.float() @ b.float()
    product = aten.mm.dtype if a.ndim == 2 else aten.bmm.dtype
    return product(a, b, torch.float32)


def _wide_biased(
    site: Site, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1
) -> torch.Tensor:
    product = _wide_product(site, a, b)
    if alpha != 1:
        product.mul_(alpha)
    return product.add_(bias, alpha=beta) if beta else product


def _on_tensor_cores(rule: Rule, wide: Callable[..., torch.Tensor]) -> Rule:
    """Returns the rule with `wide` as its way to float32 partial sums, which on CUDA copies no operand."""
    return replace(rule, wide=wide, widened=lambda call: () if call.out.device.type == "cuda" else None)


def _addmv(site: Site, bias: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Runs `addmv` on a rank's pieces. The bias is expanded first: with an empty matrix the op would not."""
    return aten.addmv(bias.expand(site.out.shape), *args, **kwargs)


def _int_mm(site: Site, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Runs `_int_mm` on a rank's pieces, padded for CUDA to over 16 rows and other sizes that 8 divides."""
    (m, k), n = left.shape, right.shape[1]
    if not left.is_cuda or (m > 16 and k % 8 == n % 8 == 0):
        return aten._int_mm(left, right)
    left = torch.constant_pad_nd(left, (0, -k % 8, 0, max(17 - m, 0)))
    right = torch.constant_pad_nd(right, (0, -n % 8, 0, -k % 8))
    return aten._int_mm(left, right)[:m, :n].contiguous()


def _trilinear(call: Call) -> str:
    """Writes `_trilinear`'s signature.

    Each operand lacks the dimensions that it is expanded along, and the result lacks those that are summed.
    """
    ndim = call.i1.ndim + len(call.expand1)
    summed = {dim % ndim: f"k{dim % ndim}" for dim in call.sumdim}
    lacking = call.expand1, call.expand2, call.expand3, call.sumdim
    return "{}, {}, {} -> {}".format(*(term(ndim, summed | dict.fromkeys(dims, "")) for dims in lacking))


TABLE: Table = {
    aten.mm.default: _on_tensor_cores(_product("m k, k n -> m n", "self", "mat2"), _wide_product),
    aten._int_mm.default: replace(_product("m k, k n -> m n", "self", "mat2"), local=_int_mm),
    # These take no partial sums, which are held in float32 where their operands are float16.
    aten.mm.dtype: _product("m k, k n -> m n"),
    aten.bmm.dtype: _product("b m k, b k n -> b m n"),
    aten.addmm.dtype: replace(_biased("m k, k n -> m n", "mat1", "mat2"), linear=()),
    aten.bmm.default: _on_tensor_cores(_product("b m k, b k n -> b m n", "self", "mat2"), _wide_product),
    aten.mv.default: _product("m k, k -> m", "self", "vec"),
    aten.dot.default: _product("k, k ->", "self", "tensor"),
    aten.vdot.default: _product("k, k ->", "self", "other"),
    aten._trilinear.default: _product(_trilinear),
    aten.addmm.default: _on_tensor_cores(_biased("m k, k n -> m n", "mat1", "mat2"), _wide_biased),
    aten.addmv.default: replace(_biased("m k, k -> m", "mat", "vec"), local=_addmv),
    aten.baddbmm.default: _on_tensor_cores(
        _biased("b m k, b k n -> b m n", "batch1", "batch2"), _wide_biased
    ),
    aten.addbmm.default: _biased("k0 m k1, k0 k1 n -> m n", "batch1", "batch2"),
    aten.addr.default: _biased("m, n -> m n", "vec1", "vec2"),
    **rows(
        Rule("... m k, ... n k -> ... m n", flops=_multiply_adds),
        aten._cdist_forward.default,
        aten._euclidean_dist.default,
    ),
    aten._cdist_backward.default: Rule(
        "... m n, ... m k, ... n k, ... m n -> ... m k",
        reduce={"n": "sum"},
        whole=["k"],
        flops=_multiply_adds,
    ),
}

"""Fused attention, by batch `b` and by head. `h` counts key heads and `g` the query heads that share each."""

from collections.abc import Callable
from typing import Any

import torch

from funcpar.ops import efficient_attention
from funcpar.rules.notation import Call, Rule, Sizes, Table

aten = torch.ops.aten
_TERMS = {
    "Q": "b (h g) q d",
    "K": "b h k d",
    "V": "b h k e",
    "O": "b (h g) q e",
    "L": "b (h g) ...",
    "S": "b (h g) q k",
}
"""The terms of the queries, keys, values, output, log-sum-exp and scores, by their letters in a template."""


def _signature(template: str) -> Callable[[Call], str | None]:
    """Returns a signature that writes out the template's letters: those of `_TERMS`, and M for the mask."""

    def signature(call: Call) -> str | None:
        if call.dropout_p or call.query.ndim != 4 or call.query.shape[0] != call.key.shape[0]:
            return None
        mask = call.arguments.get("attn_mask") or call.arguments.get("attn_bias")
        terms = _TERMS | {"M": " ".join(["b", "(h g)", "q", "k"][4 - mask.ndim :]) if mask else "?"}
        return "".join(terms.get(letter, letter) for letter in template)

    return signature


def _rule(template: str, products_of_d: int, products_of_e: int, **fields: Any) -> Rule:
    """Returns the rule for a kernel that does so many matmuls over the width `d` of keys and `e` of
    values."""

    def flops(n: Sizes) -> float:
        pairs = n["b"] * n["h"] * n["g"] * n["q"] * n["k"]
        return 2 * pairs * (products_of_d * n["d"] + products_of_e * n["e"])

    def executed(n: Sizes) -> float:
        # A causal kernel skips the blocks above the diagonal.
        return flops(n) / 2 if n.call.is_causal else flops(n)

    return Rule(_signature(template), whole=list("qkde"), flops=flops, executed=executed, **fields)


def _forward(template: str) -> Rule:
    return _rule(template, 1, 1)


def _backward(template: str) -> Rule:
    """Returns a backward kernel's rule.

    Splitting the query heads of a group leaves partial sums. The kernels cannot give those in float32, as
    float16 needs, so there a group stays whole.
    """
    return _rule(
        template, 3, 2, reduce=lambda call: {} if call.query.dtype == torch.float16 else {"g": "sum"}
    )


TABLE: Table = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _forward("Q, K, V, M -> O, L"),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _backward(
        "O, Q, K, V, O, L, M -> Q, K, V"
    ),
    aten._scaled_dot_product_flash_attention.default: _forward("Q, K, V -> O, L, ?, ?, ?, ?, ?, ?, ?"),
    aten._scaled_dot_product_flash_attention_backward.default: _backward(
        "O, Q, K, V, O, L, ?, ?, ?, ? -> Q, K, V"
    ),
    aten._scaled_dot_product_efficient_attention.default: _forward("Q, K, V, M -> O, L, ?, ?"),
    aten._scaled_dot_product_efficient_attention_backward.default: _backward(
        "O, Q, K, V, M, O, L, ?, ? -> Q, K, V, M"
    ),
    efficient_attention.forward_op: _forward("Q, K, V, M -> O, L, ?, ?"),
    efficient_attention.backward_op: _backward("O, Q, K, V, M, O, L, ?, ? -> Q, K, V, S"),
    aten._scaled_dot_product_cudnn_attention.default: _forward("Q, K, V, M -> O, L, ?, ?, ?, ?, ?, ?, ?"),
    aten._scaled_dot_product_cudnn_attention_backward.default: _backward(
        "O, Q, K, V, O, L, ?, ?, M, ?, ? -> Q, K, V"
    ),
}

"""Fused attention, by batch `b`, by head and by query `q`.

`h` counts key heads and `g` the query heads that share each. A rank with some of the queries needs all the
keys and values, and has a term of their gradients. `query_pieces.py` says how it calls the kernel.
"""

from collections.abc import Callable
from typing import Any

import torch

from funcpar.core.kernel_time import AttentionShape
from funcpar.ops import efficient_attention
from funcpar.ops.attention import costs
from funcpar.rules import query_pieces
from funcpar.rules.notation import Call, Rule, Sizes, Table

aten = torch.ops.aten
_TERMS = {"Q": "b (h g) q d", "K": "b h k d", "V": "b h k e", "O": "b (h g) q e", "S": "b (h g) q k"}
"""The terms of the queries, keys, values, output and scores, by their letters in a template."""
_BEST_KERNELS = ("cudnn", "for_cpu")
"""PyTorch prefers cuDNN's kernel on the cards where that is the quickest. In a plan that is made without a
GPU, the CPU's kernel stands for the one that it prefers."""


def _mask_of(call: Call) -> Any:
    return call.arguments.get("attn_mask") or call.arguments.get("attn_bias")


def _signature(template: str) -> Callable[[Call], str | None]:
    """Returns a signature that writes out `_TERMS`, M for the mask, and L for the log-sum-exp."""

    def signature(call: Call) -> str | None:
        if call.dropout_p or call.query.ndim != 4 or call.query.shape[0] != call.key.shape[0]:
            return None
        mask = _mask_of(call)
        terms = _TERMS | {
            "M": " ".join(["b", "(h g)", "q", "k"][4 - mask.ndim :]) if mask else "?",
            "L": "b (h g) _" if query_pieces.has_padded_log_sums(call.op) else "b (h g) q ...",
        }
        return "".join(terms.get(letter, letter) for letter in template)

    return signature


def _whole(call: Call) -> list[str]:
    """The queries stay whole in the rare causal calls that cannot be taken apart into blocks."""
    if not call.is_causal:
        return list("kde")
    mask = _mask_of(call)
    has_row_mask = mask is None or (mask.template[-2:] == (1, call.key.template[2]))
    has_mask_gradient = call.op is efficient_attention.backward_op and call.wanted[3]
    is_square = call.query.template[2] == call.key.template[2]  # or the kernels differ in what they hide
    return list("kde" if is_square and has_row_mask and not has_mask_gradient else "qkde")


def _rule(template: str, products_of_d: int, products_of_e: int, **fields: Any) -> Rule:
    """Returns the rule for a kernel that does so many matmuls over the widths of keys and of values."""

    def flops(n: Sizes) -> float:
        return costs.flops(n, products_of_d, products_of_e)

    def share(n: Sizes) -> float:
        return costs.causal_share(n) if n.call.is_causal else 1

    def shape(n: Sizes) -> AttentionShape:
        is_portable = not any(name in str(n.call.op) for name in _BEST_KERNELS)
        return costs.kernel_shape(n, share(n), is_backward=products_of_d > 1, is_portable=is_portable)

    def launches(n: Sizes) -> float:
        runs, _ = n.parts.get("q", (1, 1))
        return runs * query_pieces.launches_for_each_run(n.call.op) if n.call.is_causal else 0

    def stripes(call: Call, ranks: int) -> dict[str, int]:
        return costs.stripes_for(call.query, ranks) if call.is_causal else {}

    return Rule(
        _signature(template),
        whole=_whole,
        flops=flops,
        executed=lambda n: flops(n) * share(n),
        shape=shape,
        stripes=stripes,
        local_for="q",
        local_launches=launches,
        **fields,
    )


def _bytes_if_causal(n: Sizes, elements_of_each_head: int) -> float:
    return n["b"] * n["h"] * elements_of_each_head * n.call.query.dtype.itemsize if n.call.is_causal else 0


def _forward(template: str) -> Rule:
    """Returns a forward kernel's rule. A padded log-sum-exp is a sum, in which each rank fills in its own."""
    return _rule(
        template,
        1,
        1,
        reduce=lambda call: {"q": "sum"} if query_pieces.has_padded_log_sums(call.op) else {},
        local=query_pieces.forward,
        # A block's result, and in 16 bits that again and the merged one in float32.
        local_scratch=lambda n: _bytes_if_causal(n, 5 * n["g"] * n["q"] * n["e"]),
    )


def _backward(template: str) -> Rule:
    """Returns a backward kernel's rule.

    Splitting the queries, or the query heads of a group, leaves partial sums. The kernels cannot give those
    in float32, as float16 needs, so there both stay whole.
    """

    def gradients_of_block(n: Sizes) -> float:
        return _bytes_if_causal(n, n["g"] * n["q"] * n["d"] + n["k"] * (n["d"] + n["e"]))

    return _rule(
        template,
        3,
        2,
        reduce=lambda call: {} if call.query.dtype == torch.float16 else {"g": "sum", "q": "sum"},
        local=query_pieces.backward,
        local_scratch=gradients_of_block,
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

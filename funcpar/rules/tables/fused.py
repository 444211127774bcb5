"""funcpar's own ops. A random op is told the global rows and columns of its piece."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import funcpar.ops.uniform
import funcpar.random  # noqa: F401  (importing them defines their ops)
from funcpar._torch.adamw import fused_adamw
from funcpar._torch.inductor import untraced
from funcpar.core.layout import Piece
from funcpar.ops import attention, constraint
from funcpar.rules.notation import Call, Rule, Site, Sizes, Table

fused = torch.ops.funcpar


@functools.lru_cache(maxsize=64)
@untraced()
def _position(piece: Piece, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """The global row of each local row and the global column of each local column; None where unsplit."""
    *leading, last = piece.layout.dims
    # Computed on the CPU: the mock card computes in a dispatch mode, which `untraced` hides.
    rows, cpu = None, torch.device("cpu")
    if any(leading):
        rows = torch.zeros(1, dtype=torch.int64, device=cpu)
        for dim, size in enumerate(piece.whole[:-1]):
            rows = (rows[:, None] * size + piece.indices(dim, cpu)).flatten()
        rows = rows.to(device, non_blocking=True)
    return rows, piece.indices(len(leading), cpu).to(device, non_blocking=True) if last else None


def _at_position(site: Site, *args: Any) -> Any:
    return site.call.op(*args[:-2], *_position(site.out, args[0].device))


def _random(signature: str, **fields: Any) -> Rule:
    def unless_placed(call: Call) -> str | None:
        return None if call.rows or call.cols else signature

    return Rule(unless_placed, local=_at_position, **fields)


_ATTENTION_TERMS = {
    "q": "b (h g) q d",
    "k": "b h k d",
    "v": "b h k e",
    "out": "b (h g) q e",
    "stats": "b (h g) _ q",
}


def _attention(signature: str, of_width: int, of_value_width: int, **fields: Any) -> Rule:
    """By batch, by key head `h`, and by the query heads `g` that share each.

    The counts are of the matrix products that run over each width. The first result has the scores' rows.
    """

    def for_call(call: Call) -> str | None:
        mask = " ".join(["b", "(h g)", "q", "k"][4 - call.mask.ndim :]) if call.mask else "_"
        return None if call.rows else signature.format(mask=mask, **_ATTENTION_TERMS)

    def local(site: Site, *args: Any) -> Any:
        return site.call.op(*args[:-1], _position(site.out, args[0].device)[0])

    def flops(n: Sizes) -> float:
        pairs = n["b"] * n["h"] * n["g"] * n["q"] * n["k"]
        return 2 * pairs * (of_width * n["d"] + of_value_width * n["e"])

    def executed(n: Sizes) -> float:
        """A causal call skips what lies above the diagonal that starts at the first query and key."""
        if not (n.call.causal and n["q"] and n["k"]):
            return flops(n)
        diagonal = min(n["q"], n["k"])
        return flops(n) * (diagonal**2 / 2 + (n["q"] - diagonal) * n["k"]) / (n["q"] * n["k"])

    return Rule(for_call, whole=list("qkde"), flops=flops, executed=executed, local=local, **fields)


def _masked(signature: str) -> Callable[[Call], str]:
    """A row with a packed mask: its last dimension splits between bytes, and only if all of them are full."""

    def for_call(call: Call) -> str:
        if call.operands[0].shape[-1] % 8:
            return signature.format(row="... _", mask="... _")
        return signature.format(row="... (b 8)", mask="... b")

    return for_call


TABLE: Table = {
    fused.bias_gelu.default: Rule("... c, c -> ... c", flops=10),
    fused.bias_gelu_backward.default: Rule(
        "... c, ... c, c -> ... c, c", reduce={"...": "sum"}, flops=18, widened=["bias"]
    ),
    fused.bias_dropout_add.default: _random("... c, c, ... c, _, _, _ -> ... c", flops=16),
    fused.bias_dropout_add_backward.default: _random(
        "... c, _, _, _ -> ... c, c", reduce={"...": "sum"}, flops=16, widened=["bias_dtype"]
    ),
    fused.add_relu.default: Rule(_masked("{row}, {row} -> {row}, {mask}"), flops=3),
    fused.add_relu_backward.default: Rule(_masked("{row}, {mask} -> {row}"), linear=["grad"]),
    attention.forward_op: _attention("{q}, {k}, {v}, {mask}, _, _ -> {out}, {stats}", 1, 1),
    attention.backward_op: _attention(
        "{out}, {out}, {stats}, {q}, {k}, {v}, {mask}, _, _ -> {q}, {k}, {v}", 3, 2, reduce={"g": "sum"}
    ),
    fused.uniform.default: _random("_, _, _ -> ...", size="size", flops=30),
    fused_adamw: Rule("... -> ...", flops=16),
    fused.derive_key.default: Rule("... _, ... -> ... _", flops=100),
    constraint.constrain_op: Rule("... -> ...", view=True),
}

"""Lookups by index. Where the indexed factor `v` is split, a rank gives zeros for other ranks' entries."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar.core.layout import Piece
from funcpar.rules.notation import WHOLE, Call, PerCall, Rule, Site, Table, rows, term

aten = torch.ops.aten


def _lookup_rows(site: Site, weight: Tensor, indices: Tensor, *options: Any) -> Tensor:
    if not site.operands[0].layout.dims[0]:
        return aten.embedding(weight, indices)
    rows, held = site.operands[0].locate(0, indices)
    return aten.embedding(weight, rows).masked_fill_(~held.unsqueeze(-1), 0)


def _sum_into_rows(
    site: Site, grad: Tensor, indices: Tensor, count: int, padding: int, by_count: bool
) -> Tensor:
    if not site.out.layout.dims[0]:
        return aten.embedding_dense_backward(grad, indices, count, padding, by_count)
    # Other ranks' rows and the padding row all go to one spare row, which is the local padding row.
    rows, held = site.out.locate(0, indices)
    spare = site.out.shape[0]
    rows = torch.where(held & (indices != padding), rows, spare)
    return aten.embedding_dense_backward(grad, rows, spare + 1, spare, by_count)[:spare]


def _gather(call: Call) -> str:
    """Along the other dimensions, an index that is shorter than `self` reads its start."""
    if call.self.ndim != call.index.ndim:
        return WHOLE
    shorter = {d: "_" for d, (a, b) in enumerate(zip(call.self.shape, call.index.shape)) if a != b}
    dim = call.dim % max(call.self.ndim, 1)
    picked = term(call.index.ndim, shorter | {dim: "i"})
    return f"{term(call.self.ndim, shorter | {dim: 'v'})}, {picked} -> {picked}"


def _gather_held(site: Site, x: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor:
    if not site.operands[0].layout.dims[dim]:
        return x.gather(dim, index)
    positions, held = site.operands[0].locate(dim, index)
    return x.gather(dim, positions).masked_fill_(~held, 0)


def _index_select(call: Call) -> str:
    if not call.self.ndim:
        return WHOLE
    ndim = call.self.ndim
    return f"{term(ndim, {call.dim: 'v'})}, {'i' * call.index.ndim} -> {term(ndim, {call.dim: 'i'})}"


def _select_held(site: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not site.operands[0].layout.dims[dim]:
        return x.index_select(dim, index)
    positions, held = site.operands[0].locate(dim, index)
    return x.index_select(dim, positions).masked_fill_(~held.view(-1, *[1] * (~dim % x.ndim)), 0)


class Advanced(NamedTuple):
    """The terms of `x[indices]`, where the indices broadcast to the factors `i0`, `i1` and so on."""

    source: str
    indices: str
    picked: list[str]


def advanced(call: Call) -> Advanced | None:
    """None for a mask, which picks a number of entries that depends on its data."""
    given = {dim: index for dim, index in enumerate(call.indices) if index is not None}
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    ndim = max(index.ndim for index in given.values())
    factors = [f"i{d}" for d in range(ndim)]
    rest = [f"d{d}" for d in range(call.self.ndim) if d not in given]
    at = min(given) if max(given) - min(given) < len(given) else 0  # indices that stand apart come first
    return Advanced(
        term(call.self.ndim, {dim: f"v{dim}" for dim in given}),
        "; ".join(" ".join(factors[ndim - index.ndim :]) if index else "" for index in call.indices),
        rest[:at] + factors + rest[at:],
    )


def locate_all(piece: Piece, indices: Sequence[Tensor | None]) -> tuple[list[Tensor | None], Tensor | None]:
    """The indices into this piece, and which entries it holds; None where it holds them all."""
    located, held = list(indices), None
    for dim, index in enumerate(indices):
        if index is not None and piece.layout.dims[dim]:
            located[dim], here = piece.locate(dim, torch.where(index < 0, index + piece.whole[dim], index))
            held = here if held is None else held & here
    return located, held


def _index(call: Call) -> str | None:
    terms = advanced(call)
    return f"{terms.source}, {terms.indices} -> {' '.join(terms.picked)}" if terms else None


def _index_held(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    located, held = locate_all(site.operands[0], indices)
    picked, terms = aten.index(x, located), advanced(site.call)
    if held is None or terms is None:
        return picked
    after = len(list(itertools.takewhile(lambda factor: factor[0] == "d", reversed(terms.picked))))
    return picked.masked_fill_(~held.to(x.device).view((*held.shape, *[1] * after)), 0)


def _searchsorted(call: Call) -> str:
    return "_, ..., _ -> ..." if call.sorted_sequence.ndim == 1 else "... _, ... i, ... _ -> ... i"


def _lookup(signature: PerCall[str | None], local: Callable[..., Tensor]) -> Rule:
    """All terms of its sum but one are zero, so the table need not be copied to float32."""
    return Rule(signature, reduce={"v": "sum"}, flops=0, picks=True, local=local, widened=())


TABLE: Table = {
    aten.embedding.default: Rule(
        "v d, ... -> ... d",
        reduce={"v": "sum"},
        flops=lambda n: n["..."] * n["d"],
        picks=True,
        local=_lookup_rows,
        widened=(),
        listed=["indices", "weight"],
    ),
    aten.embedding_dense_backward.default: Rule(
        "... d, ... -> v d",
        reduce=lambda call: {} if call.scale_grad_by_freq else {"...": "sum"},
        linear=["grad_output"],
        flops=lambda n: n["..."] * n["d"],
        local=_sum_into_rows,
    ),
    # Capture takes the other modes apart. Every rank finds the same bags, so their maximum is that value.
    **rows(
        Rule(
            lambda call: f"_ d, _, _, _ -> _ d, _, _, _{' d' * (call.results[3].ndim - 1)}",
            reduce={"d": "max"},
            picks=True,
        ),
        aten._embedding_bag.default,
        aten._embedding_bag_forward_only.default,
    ),
    aten._embedding_bag_backward.default: Rule(
        lambda call: (
            None if call.sparse else f"_ d, _, _, _, _, _{' d' * (call.maximum_indices.ndim - 1)}, _ -> _ d"
        )
    ),
    aten.gather.default: _lookup(_gather, _gather_held),
    aten.index_select.default: _lookup(_index_select, _select_held),
    **rows(_lookup(_index, _index_held), aten.index.Tensor, aten._unsafe_index.Tensor),
    aten.searchsorted.Tensor: Rule(_searchsorted, flops=16),
}

"""Lookups by index. Where the indexed factor `v` is split, a rank gives zeros for other ranks' entries."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar.core.layout import Piece
from funcpar.core.meta import Meta
from funcpar.rules.notation import WHOLE, Call, PerCall, Rule, Site, Table, rows, term

aten = torch.ops.aten


def _local_embedding(site: Site, weight: Tensor, indices: Tensor, *options: Any) -> Tensor:
    """Looks indices up in a rank's rows of the table, and gives zeros for other ranks' rows."""
    if not site.operands[0].layout.dims[0]:
        return aten.embedding(weight, indices)
    rows, is_local = site.operands[0].locate(0, indices)
    return aten.embedding(weight, rows).masked_fill_(~is_local.unsqueeze(-1), 0)


def _local_embedding_backward(
    site: Site, grad: Tensor, indices: Tensor, count: int, padding: int, by_count: bool
) -> Tensor:
    """Sums the gradient into a rank's rows of the table."""
    if not site.out.layout.dims[0]:
        return aten.embedding_dense_backward(grad, indices, count, padding, by_count)
    # Other ranks' rows and the padding row all go to one spare row, which is the local padding row.
    rows, is_local = site.out.locate(0, indices)
    spare = site.out.shape[0]
    rows = torch.where(is_local & (indices != padding), rows, spare)
    return aten.embedding_dense_backward(grad, rows, spare + 1, spare, by_count)[:spare]


def _gather(call: Call) -> str:
    """Writes `gather`'s signature. Another dimension stays whole if the index is shorter there than
    `self`."""
    if call.self.ndim != call.index.ndim:
        return WHOLE
    shorter = {d: "_" for d, (a, b) in enumerate(zip(call.self.shape, call.index.shape)) if a != b}
    dim = call.dim % max(call.self.ndim, 1)
    picked = term(call.index.ndim, shorter | {dim: "i"})
    return f"{term(call.self.ndim, shorter | {dim: 'v'})}, {picked} -> {picked}"


def _local_gather(site: Site, x: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor:
    if not site.operands[0].layout.dims[dim]:
        return x.gather(dim, index)
    positions, is_local = site.operands[0].locate(dim, index)
    return x.gather(dim, positions).masked_fill_(~is_local, 0)


def _index_select(call: Call) -> str:
    if not call.self.ndim:
        return WHOLE
    ndim = call.self.ndim
    return f"{term(ndim, {call.dim: 'v'})}, {'i' if call.index.ndim else ''} -> {term(ndim, {call.dim: 'i'})}"


def _local_index_select(site: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not site.operands[0].layout.dims[dim]:
        return x.index_select(dim, index)
    positions, is_local = site.operands[0].locate(dim, index)
    dims_after = x.ndim - 1 - dim % x.ndim
    return x.index_select(dim, positions).masked_fill_(~is_local.view(-1, *[1] * dims_after), 0)


class IndexingTerms(NamedTuple):
    """The terms of `x[indices]`, where the indices broadcast to the factors `i0`, `i1` and so on."""

    source: str
    """The term of `x`."""
    indices: str
    """The terms of the indices, with `;` between them."""
    picked: list[str]
    """The factors of the result."""


def indexing_terms(call: Call) -> IndexingTerms | None:
    """Returns the terms of advanced indexing, or None for a mask, whose result's size depends on its data."""
    given = {dim: index for dim, index in enumerate(call.indices) if index is not None}
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    ndim = max(index.ndim for index in given.values())
    factors = [f"i{d}" for d in range(ndim)]
    rest = [f"d{d}" for d in range(call.self.ndim) if d not in given]
    # As in NumPy, the indices' dimensions come first in the result unless the indices are adjacent.
    are_adjacent = max(given) - min(given) < len(given)
    start = min(given) if are_adjacent else 0
    return IndexingTerms(
        term(call.self.ndim, {dim: f"v{dim}" for dim in given}),
        "; ".join(" ".join(factors[ndim - index.ndim :]) if index else "" for index in call.indices),
        rest[:start] + factors + rest[start:],
    )


def locate_all(piece: Piece, indices: Sequence[Tensor | None]) -> tuple[list[Tensor | None], Tensor | None]:
    """Converts global indices into this piece's own. Also returns a mask of the entries that it holds.

    The mask is None if no indexed dimension is split.
    """
    located, is_local = list(indices), None
    for dim, index in enumerate(indices):
        if index is not None and piece.layout.dims[dim]:
            located[dim], is_local_in_dim = piece.locate(
                dim, torch.where(index < 0, index + piece.whole[dim], index)
            )
            is_local = is_local_in_dim if is_local is None else is_local & is_local_in_dim
    return located, is_local


def _index(call: Call) -> str | None:
    terms = indexing_terms(call)
    return f"{terms.source}, {terms.indices} -> {' '.join(terms.picked)}" if terms else None


def _local_index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    located, is_local = locate_all(site.operands[0], indices)
    picked, terms = aten.index(x, located), indexing_terms(site.call)
    if is_local is None or terms is None:
        return picked
    dims_after = len(list(itertools.takewhile(lambda factor: factor[0] == "d", reversed(terms.picked))))
    return picked.masked_fill_(~is_local.to(x.device).view((*is_local.shape, *[1] * dims_after)), 0)


def _searchsorted(call: Call) -> str:
    return "_, ..., _ -> ..." if call.sorted_sequence.ndim == 1 else "... _, ... i, ... _ -> ... i"


def _lookup(signature: PerCall[str | None], local: Callable[..., Tensor]) -> Rule:
    """Returns the rule for an op that picks entries of its first operand.

    Only one rank's term of each partial sum is not zero, so a float16 table need not be copied to float32.
    """
    return Rule(signature, reduce={"v": "sum"}, flops=0, picks=True, local=local, widened=())


def _bag_maximum_term(indices_of_maximum: Meta) -> str:
    """Writes the term of an embedding bag's indices of maxima, which have columns only in the mode "max"."""
    return "_" + " d" * (indices_of_maximum.ndim - 1)


TABLE: Table = {
    aten.embedding.default: Rule(
        "v d, ... -> ... d",
        reduce={"v": "sum"},
        flops=lambda n: n["..."] * n["d"],
        picks=True,
        local=_local_embedding,
        widened=(),
        listed=["indices", "weight"],
    ),
    aten.embedding_dense_backward.default: Rule(
        "... d, ... -> v d",
        reduce=lambda call: {} if call.scale_grad_by_freq else {"...": "sum"},
        linear=["grad_output"],
        flops=lambda n: n["..."] * n["d"],
        local=_local_embedding_backward,
    ),
    # Capture takes the other modes apart. The results that lack `d` describe the bags, and are the same on
    # every rank, so reducing them by "max" leaves them as they are.
    **rows(
        Rule(
            lambda call: f"_ d, _, _, _ -> _ d, _, _, {_bag_maximum_term(call.results[3])}",
            reduce={"d": "max"},
            picks=True,
        ),
        aten._embedding_bag.default,
        aten._embedding_bag_forward_only.default,
    ),
    aten._embedding_bag_backward.default: Rule(
        lambda call: (
            None if call.sparse else f"_ d, _, _, _, _, {_bag_maximum_term(call.maximum_indices)}, _ -> _ d"
        )
    ),
    aten.gather.default: _lookup(_gather, _local_gather),
    aten.index_select.default: _lookup(_index_select, _local_index_select),
    **rows(_lookup(_index, _local_index), aten.index.Tensor, aten._unsafe_index.Tensor),
    aten.searchsorted.Tensor: Rule(_searchsorted, flops=16),
}

"""Writes by index. Where the indexed factor `v` is split, a rank drops what is meant for other ranks.

Where the writes add up, the indices `i` may be split too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar.rules.notation import WHOLE, Call, PerCall, Rule, Site, Table, rows, term
from funcpar.rules.tables.indexing import indexing_terms, locate_all

aten = torch.ops.aten


def _scatter(call: Call) -> str:
    """Writes a scatter's signature. Another dimension stays whole if the operands' sizes differ along it."""
    target, index, *sources = call.operands
    if any(meta.ndim != target.ndim for meta in call.operands):
        return WHOLE
    sizes = zip(*(meta.shape for meta in call.operands))
    unequal = {dim: "_" for dim, along in enumerate(sizes) if len(set(along)) > 1}
    dim = call.dim % max(target.ndim, 1)
    aligned = all(source.shape == index.shape for source in sources)
    into = term(target.ndim, unequal | {dim: "v"})
    read = term(target.ndim, unequal | {dim: "i" if aligned else "_"})
    return f"{', '.join([into, read, *[read] * len(sources)])} -> {into}"


def _slices(call: Call) -> str:
    """Writes the signature of `index_add` and its kin, which write a slice or one value for each index."""
    if not call.self.ndim:
        return WHOLE
    into, source = (term(call.self.ndim, {call.dim: name}) for name in "vi")
    written = [source if meta.ndim else "" for meta in call.operands[2:]]
    return f"{', '.join([into, 'i' if call.index.ndim else '', *written])} -> {into}"


def _with_spare(x: Tensor, dim: int) -> Tensor:
    """Returns `x` with one more position along `dim`, to take the writes that are meant for other ranks."""
    return torch.cat([x, x.narrow(dim, 0, 1)], dim)


def _redirect_to_spare(positions: Tensor, is_local: Tensor, size: int) -> Tensor:
    """Sends other ranks' indices to the spare position that follows a piece of this size."""
    # `Piece.locate` puts an index that is out of range just past the piece. It must stay out of range.
    elsewhere = torch.where(positions == size, positions + 1, size)
    return torch.where(is_local, positions, elsewhere)


def _local_write(site: Site, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs a write by index on a rank's piece, and drops what is meant for other ranks."""
    if not site.out.layout.dims[dim]:
        return site.call.op(x, dim, index, *args, **kwargs)
    size = x.shape[dim]
    positions, is_local = site.out.locate(dim, index)
    positions = _redirect_to_spare(positions, is_local, size).to(index.dtype)
    written = site.call.op(_with_spare(x, dim), dim, positions, *args, **kwargs)
    return written.narrow(dim, 0, size).contiguous()


def _local_fill(site: Site, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Runs `index_fill` on a rank's piece. Unlike its kin, the op takes negative indices."""
    return _local_write(site, x, dim, torch.where(index < 0, index + site.out.whole[dim], index), value)


def _local_scatter_add(site: Site, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Runs `scatter_add` on a rank's piece. It adds zeros in place of what is meant for other ranks."""
    if not site.out.layout.dims[dim]:
        return x.scatter_add(dim, index, src)
    positions, is_local = site.out.locate(dim, index)
    return x.scatter_add(dim, positions, src[tuple(map(slice, index.shape))].masked_fill(~is_local, 0))


def _put(call: Call) -> str | None:
    """Writes the signature of `x[indices] = values`. Of the forms with a mask, it covers only a fill."""
    terms, ndim = indexing_terms(call), call.operands[-1].ndim
    if terms:
        values = " ".join((["_"] * ndim + terms.picked)[len(terms.picked) :])
        return f"{terms.source}, {terms.indices}, {values} -> {terms.source}"
    if len(call.indices) == 1 and call.operands[-1].numel == 1:  # a masked fill
        return f"{term(call.self.ndim)}, {term(call.indices[0].ndim)}, ? -> {term(call.self.ndim)}"
    return None


def _local_put(
    site: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *options: Any
) -> Tensor:
    """Runs `index_put` on a rank's piece, and drops what is meant for other ranks."""
    located, is_local = locate_all(site.out, indices) if indexing_terms(site.call) else (list(indices), None)
    if is_local is None:
        return site.call.op(x, indices, values, *options)
    dim, index = next((d, i) for d, i in enumerate(located) if i is not None and site.out.layout.dims[d])
    size = x.shape[dim]
    located[dim] = _redirect_to_spare(index, is_local, size)
    return site.call.op(_with_spare(x, dim), located, values, *options).narrow(dim, 0, size).contiguous()


def _adding(signature: PerCall[str], added: str, local: Any) -> Rule:
    """Returns the rule for an op that adds the parameter named `added` into `self`."""
    return Rule(signature, reduce={"i": "sum"}, linear=[f"self {added}"], addends=["self"], local=local)


TABLE: Table = {
    aten.scatter_add.default: _adding(_scatter, "src", _local_scatter_add),
    aten.index_add.default: _adding(_slices, "source", _local_write),
    **rows(
        Rule(_scatter, local=_local_write),
        aten.scatter.src,
        aten.scatter.value,
        aten.scatter.reduce,
        aten.scatter.value_reduce,
        aten.scatter_reduce.two,
    ),
    **rows(
        Rule(_slices, local=_local_write, local_for="v"), aten.index_copy.default, aten.index_reduce.default
    ),
    **rows(Rule(_slices, local=_local_fill), aten.index_fill.int_Scalar, aten.index_fill.int_Tensor),
    **rows(
        Rule(
            _put,
            reduce=lambda call: {"i": "sum"} if call.accumulate else {},
            linear=["self values"],
            addends=["self"],
            local=_local_put,
        ),
        aten.index_put.default,
        aten._unsafe_index_put.default,
        aten._index_put_impl.default,
    ),
}

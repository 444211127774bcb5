"""Reductions, scans, sorting and Fourier transforms. The reduced factors are `r0`, `r1` and so on."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from funcpar.ops import summaries
from funcpar.rules.notation import WHOLE, Call, Rule, Site, Table, each, rows, term

aten = torch.ops.aten


def reduction(call: Call) -> str:
    """Writes the signature of an op that reduces `self` over `dim`, or over all dimensions without one."""
    ndim, dim = call.self.ndim, call.arguments.get("dim")
    dims = (dim,) if isinstance(dim, int) else dim or range(ndim)
    kept = "_" if call.arguments.get("keepdim") else ""
    before = term(ndim, {d: f"r{i}" for i, d in enumerate(dims)})
    return f"{before} -> {term(ndim, dict.fromkeys(dims, kept))}"


def _logical(call: Call) -> str:
    """Writes the signature of `any` or `all`. Unlike other reductions, they reduce nothing if `dim` is
    empty."""
    return "... -> ..." if call.arguments.get("dim") == () else reduction(call)


def along_dim(call: Call) -> str:
    """Writes the signature of an op that mixes entries along `dim`, and whose tensors have equally many
    dimensions."""
    return each(call.operands[0].ndim, [call.dim] if isinstance(call.dim, int) else call.dim)


def _weighted_mean(site: Site, *args: Any, **kwargs: Any) -> Tensor:
    """Computes the local mean, weighted by this rank's share of the reduced elements."""
    mean, share = site.call.op(*args, **kwargs), site.sizes.share("r")
    return mean if share == 1 else mean * share


def _summary(call: Call, dims: tuple[int, ...]) -> str:
    """Writes the signature of an op that reduces over `dims`, and stacks its results along a new first
    dimension."""
    reduced = term(call.x.ndim, {dim: f"r{dim}" for dim in dims})
    return f"{reduced} -> _ {term(call.x.ndim, dict.fromkeys(dims, '_'))}"


def _extreme_of_piece(site: Site, x: Tensor, dim: int, largest: bool) -> Tensor:
    """Finds the extreme of a rank's piece, and restates its position as a global index.

    Positions are negated, so that the first one wins when ranks' equal extremes are combined by a maximum.
    """
    key, negated = summaries.extreme(x, dim, largest)
    position = site.operands[0].indices(dim, x.device)[-negated.long()]
    return torch.stack([key, -position.to(key.dtype)])


def _histogram(call: Call) -> str:
    """Writes `histc`'s signature. Without a range of its own it takes that of the whole tensor."""
    return WHOLE if call.min == call.max else "... -> _"


def _reduced_by(monoid: str) -> Rule:
    return Rule(reduction, reduce={"r": monoid})


_SUM = Rule(reduction, reduce={"r": "sum"}, linear=["self"], widened=["dtype"])

TABLE: Table = {
    **rows(_SUM, aten.sum.default, aten.sum.dim_IntList),
    **rows(replace(_SUM, local=_weighted_mean), aten.mean.default, aten.mean.dim),
    **rows(
        _reduced_by("sum"), aten.nansum.default, aten.count_nonzero.default, aten.count_nonzero.dim_IntList
    ),
    **rows(_reduced_by("max"), aten.amax.default, aten.max.default),
    **rows(_reduced_by("min"), aten.amin.default, aten.min.default),
    **rows(Rule(_logical, reduce={"r": "max"}), aten.any.default, aten.any.dim, aten.any.dims),
    **rows(Rule(_logical, reduce={"r": "min"}), aten.all.default, aten.all.dim, aten.all.dims),
    **rows(_reduced_by("prod"), aten.prod.default, aten.prod.dim_int),
    aten.logsumexp.default: Rule(
        reduction, reduce=lambda call: {} if call.out.dtype.is_complex else {"r": "logsumexp"}
    ),
    aten.histc.default: Rule(_histogram, reduce={"...": "sum"}),
    summaries.sum_of_squares: Rule("... ->", reduce={"...": "sum"}, flops=2),
    summaries.moments: Rule(lambda call: _summary(call, call.dims), reduce={"r": "moments"}, flops=3),
    summaries.extreme: Rule(
        lambda call: _summary(call, (call.dim,)), reduce={"r": "greatest_pair"}, local=_extreme_of_piece
    ),
    # Capture restates most calls of these through the two above, so that `r` can be split too.
    **rows(
        Rule(reduction),
        aten.argmax.default,
        aten.argmin.default,
        aten.max.dim,
        aten.min.dim,
        aten.var.correction,
        aten.std.correction,
        aten.var_mean.correction,
        aten.std_mean.correction,
        aten.linalg_vector_norm.default,
    ),
    **rows(
        Rule(reduction, flops=8),
        aten.kthvalue.default,
        aten.median.dim,
        aten.nanmedian.dim,
        aten.mode.default,
    ),
    aten.cumsum.default: Rule(along_dim, linear=["self"]),
    **rows(
        Rule(along_dim),
        aten.cumprod.default,
        aten.cummax.default,
        aten.cummin.default,
        aten.logcumsumexp.default,
        aten.linalg_cross.default,
    ),
    **rows(
        Rule(along_dim, flops=32),
        aten.sort.default,
        aten.sort.stable,
        aten._fft_c2c.default,
        aten._fft_c2r.default,
        aten._fft_r2c.default,
    ),
    aten.topk.default: Rule(along_dim, flops=32, chooses=True),
}

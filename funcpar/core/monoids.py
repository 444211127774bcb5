"""Lists the ways in which ranks' partial values combine into the whole value."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from funcpar.core.layout import Layout, Split


class Monoid(NamedTuple):
    """An associative way to combine values, such as a sum, with its identity."""

    fold: Callable[[torch.Tensor], torch.Tensor]
    """Combines the values stacked along dimension 0, and keeps NaN."""
    identity: Callable[[torch.dtype], float]
    """Returns the value that a rank contributes if it holds nothing."""
    has_parts: bool = False
    """Whether a value is a stack of parts along its dimension 0, which must then stay whole."""


def _lowest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return -math.inf
    return False if dtype == torch.bool else torch.iinfo(dtype).min


def _highest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return math.inf
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def _merge_moments(stacked: torch.Tensor) -> torch.Tensor:
    """Merges the statistics of parts, each a stack of a count, a mean and a sum of squared deviations."""
    count, mean, squares = stacked.unbind(1)
    total = count.sum(0)
    center = (count / total.clamp(min=1) * mean).sum(0)
    spread = torch.where(count > 0, count * (mean - center).square(), 0)
    return torch.stack([total, center, (squares + spread).sum(0)])


def _greatest_pair(stacked: torch.Tensor) -> torch.Tensor:
    """Picks the greatest of several stacks of a key and a tie-breaker. NaN is the greatest key."""
    keys, tie_breakers = stacked.unbind(1)
    top = keys.amax(0)
    beaten = (keys != top) & ~keys.isnan()
    return torch.stack([top, tie_breakers.masked_fill(beaten, _lowest(stacked.dtype)).amax(0)])


def _merge_logit_summaries(stacked: torch.Tensor) -> torch.Tensor:
    """Merges the summaries of parts of a row of logits: a log-sum-exp, as a peak and the sum of exponentials
    below it, and two plain sums. The peak of a part whose sum is 0 does not count."""
    peaks, exponentials, totals, picked = stacked.unbind(1)
    peaks = peaks.masked_fill(exponentials == 0, -math.inf)
    peak = peaks.amax(0)
    scales = (peaks - peak).exp().masked_fill(exponentials == 0, 0)
    return torch.stack([peak, (exponentials * scales).sum(0), totals.sum(0), picked.sum(0)])


MONOIDS = {
    "sum": Monoid(lambda stacked: stacked.sum(0, dtype=stacked.dtype), lambda dtype: 0),
    "prod": Monoid(lambda stacked: stacked.prod(0, dtype=stacked.dtype), lambda dtype: 1),
    "max": Monoid(lambda stacked: stacked.amax(0), _lowest),
    "min": Monoid(lambda stacked: stacked.amin(0), _highest),
    "logsumexp": Monoid(lambda stacked: stacked.logsumexp(0), _lowest),
    "moments": Monoid(_merge_moments, lambda dtype: 0, has_parts=True),
    "logit_summary": Monoid(_merge_logit_summaries, lambda dtype: 0, has_parts=True),
    "greatest_pair": Monoid(_greatest_pair, _lowest, has_parts=True),
}
_OWNED_SUM = "sum owned by "


def owned_sum(owners: Iterable[Split]) -> str:
    """Names the monoid of a sum in which each entry comes from one rank, and is zero on the others.

    Which rank that is depends on data, and on these splits of another tensor: a token's row belongs to the
    rank that holds the token's expert. The name spells the splits out, and no reshard leads into it. So an op
    that asks for this monoid gets the pieces just as an op with the same splits has made them.
    """
    in_nesting_order = tuple(sorted(owners, key=lambda split: split.outer))
    return f"{_OWNED_SUM}{Layout((in_nesting_order,))}"


def is_owned_sum(name: str | None) -> bool:
    return name is not None and name.startswith(_OWNED_SUM)


def monoid_named(name: str) -> Monoid:
    """Returns the monoid that a layout names. An owned sum combines as any sum does."""
    return MONOIDS["sum" if is_owned_sum(name) else name]


def identity(monoid: str | None, dtype: torch.dtype) -> float:
    """Returns the value that fills the result of a rank that has nothing to compute."""
    return monoid_named(monoid).identity(dtype) if monoid else 0

"""Recognises the two comparisons with which a mask hides some of a query's past: windows and documents.

Each compares a column with an entry for each query, `[..., length, 1]`, and a row with one for each key.

transformers compares packed tokens by their `position_ids`, and starts a document wherever those do not count
up by one. So within a document, and only there, such a comparison goes by distance too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import argument_values
from funcpar._torch.sizes import always_equal
from funcpar.capture.constants import Constants

aten = torch.ops.aten

_KEEP_ORDER = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.alias.default,
    aten.detach.default,
)
_SHIFTS = (aten.add.Tensor, aten.sub.Tensor)
_COUNTING_DTYPES = (torch.int32, torch.int64)


class ByDistance(NamedTuple):
    """The outcomes of a comparison that depends only on how far a key lies before a query."""

    near: bool
    """The outcome for the query's own key, and for those just before it."""
    future: bool
    window: int
    """How many keys have the outcome `near`, or 0 if all in the past do. The earlier ones have the other."""


def by_distance(
    compare: Callable[[Tensor, Tensor], Tensor], queries: Tensor, keys: Tensor
) -> ByDistance | None:
    """Describes `compare(queries, keys)`, given real tensors, if both count up in steps of one.

    `compare` must depend on its operands' difference alone.
    """
    queries = queries.squeeze(-1)
    if queries.dtype not in _COUNTING_DTYPES or keys.dtype not in _COUNTING_DTYPES:
        return None
    steps = torch.arange(keys.shape[-1], device=keys.device)
    first_query, first_key = queries.flatten()[:1], keys.flatten()[:1]
    if not ((queries == first_query + steps).all() and (keys == first_key + steps).all()):
        return None
    past, future = compare(first_query + steps, first_key), compare(first_query, first_key + steps[1:])
    changes = (past[1:] != past[:-1]).nonzero().flatten().tolist()
    if len(changes) > 1 or (future != future[0]).any():
        return None
    return ByDistance(bool(past[0]), bool(future[0]), window=changes[0] + 1 if changes else 0)


def are_documents(constants: Constants, queries: Tensor, keys: Tensor) -> bool:
    """Says whether two values of a tape hold the same numbers, which never fall along the sequence."""
    if queries.dtype not in _COUNTING_DTYPES or not always_equal(queries.shape[:-2], keys.shape[:-2]):
        return False
    source = _before_views(constants, keys)
    is_shared = source is _before_views(constants, queries)
    if (
        is_shared
        and always_equal(source.shape[-1:], keys.shape[-1:])
        and _is_running_count(constants, source)
    ):
        return True
    return bool(constants.conclude(_are_equal_and_sorted, queries, keys))


def _are_equal_and_sorted(queries: Tensor, keys: Tensor) -> bool | None:
    return bool((queries.mT == keys).all() and (keys[..., 1:] >= keys[..., :-1]).all()) or None


def _before_views(constants: Constants, x: Tensor) -> Tensor:
    """Returns the earliest value that has the same entries in the same order."""
    while maker := constants.maker(x):
        is_transposed_vector = maker.op is aten.transpose.int and _swaps_with_one(x, *maker.args[1:])
        is_whole_slice = maker.op is aten.slice.Tensor and always_equal(maker.args[0].shape, x.shape)
        is_whole_index = maker.op is aten.index.Tensor and _picks_all(constants, *maker.args)
        if not (maker.op in _KEEP_ORDER or is_transposed_vector or is_whole_slice or is_whole_index):
            break
        x = maker.args[0]
    return x


def _swaps_with_one(x: Tensor, first: int, second: int) -> bool:
    are_last_two = x.ndim >= 2 and {first % x.ndim, second % x.ndim} == {x.ndim - 2, x.ndim - 1}
    return are_last_two and any(always_equal([size], [1]) for size in x.shape[-2:])


def _picks_all(constants: Constants, x: Tensor, indices: list[Tensor | None]) -> bool:
    """Says whether `x[samples, positions]` is all of a matrix in its own order, as transformers takes it."""
    if x.ndim != 2 or len(indices) != 2 or indices[0] is None or indices[1] is None:
        return False
    samples, positions = indices[0], indices[1]
    has_all = always_equal([samples.numel(), positions.numel()], x.shape)
    if not has_all or samples.ndim < max(positions.ndim, 2):
        return False
    is_same_for_all = positions.ndim < samples.ndim or always_equal(positions.shape[:1], [1])
    lie_across = is_same_for_all and always_equal(samples.shape[:1], x.shape[:1])
    return lie_across and all(constants.conclude(_counts_from_zero, each) for each in (samples, positions))


def _counts_from_zero(x: Tensor) -> bool | None:
    counts = torch.arange(x.numel(), device=x.device)
    return True if x.dtype == counts.dtype and torch.equal(x.flatten(), counts) else None


def _is_running_count(constants: Constants, x: Tensor) -> bool:
    """Says whether a value is the `cumsum` of booleans along its last dimension, plus any number."""
    maker = constants.maker(x)
    if maker and maker.op in _SHIFTS and type(maker.args[1]) is int:
        return _is_running_count(constants, maker.args[0])
    if maker is None or maker.op is not aten.cumsum.default or maker.args[1] % x.ndim != x.ndim - 1:
        return False
    cast = constants.maker(maker.args[0])
    counted = cast.args[0] if cast and cast.op is aten._to_copy.default else maker.args[0]
    return bool(counted.dtype == torch.bool)


class Positions(NamedTuple):
    """Numbers from the data, one for each token, which count up in steps of one within each document."""

    source: Tensor
    leading_sizes: tuple[int, ...]
    """Those of the masks that are made from them."""

    def equals(self, other: "Positions | None") -> bool:
        if other is None:
            return False
        return self.source is other.source and always_equal(self.leading_sizes, other.leading_sizes)


def shifted_positions(constants: Constants, x: Tensor) -> tuple[Positions, int] | None:
    """Returns the tokens' numbers of which an operand of a comparison is made, and what it adds to them."""
    shift, leading_sizes, length = 0, tuple(x.shape[:-2]), math.prod(x.shape[-2:])
    maker = constants.maker(x)
    if maker and maker.op in _SHIFTS and type(maker.args[1]) is int and not maker.kwargs:
        x, shift = maker.args[0], maker.args[1] if maker.op is aten.add.Tensor else -maker.args[1]
    source = _before_repeats(constants, x)
    if x.dtype != torch.int64 or not always_equal(source.shape[-1:], [length]):
        return None
    return Positions(source, leading_sizes), shift


def positions_in(constants: Constants, documents: Tensor) -> Positions | None:
    """Returns the positions, if documents are numbered as `(positions.diff(prepend=...) != 1).cumsum(-1)`."""
    x = _before_views(constants, documents)
    makers = []
    for op in aten.cumsum.default, aten.ne.Scalar, aten.sub.Tensor:
        maker = constants.maker(x)
        if maker is None or maker.op is not op or maker.kwargs:
            return None
        makers.append(maker)
        x = maker.args[0]
    _, differs, difference = makers
    if differs.args[1] != 1 or not isinstance(difference.args[1], Tensor):
        return None
    later, earlier = (_slice_of_rows(constants, each) for each in difference.args)
    if later is None or earlier is None or later[0] is not earlier[0] or (later[1], earlier[1]) != (1, 0):
        return None
    joining = constants.maker(later[0])
    if joining is None or joining.op is not aten.cat.default or len(joining.args[0]) != 2:
        return None
    first, positions = joining.args[0]
    if not always_equal(positions.shape, x.shape) or not always_equal(first.shape, (*x.shape[:-1], 1)):
        return None
    return Positions(_before_repeats(constants, positions), tuple(documents.shape[:-2]))


def _slice_of_rows(constants: Constants, x: Tensor) -> tuple[Tensor, int] | None:
    """If a value is a plain slice along the last dimension, returns what it is cut from, and its start."""
    maker = constants.maker(x)
    if maker is None or maker.op is not aten.slice.Tensor:
        return None
    whole, dim, start, _, step = argument_values(maker.op, maker.args, maker.kwargs)
    return (whole, start) if dim % x.ndim == x.ndim - 1 and type(start) is int and step == 1 else None


def _before_repeats(constants: Constants, x: Tensor) -> Tensor:
    """Goes on from `_before_views` to the one row that is expanded for all samples, if there is one."""
    x = _before_views(constants, x)
    maker = constants.maker(x)
    if maker is None or maker.op is not aten.expand.default or x.ndim != 2:
        return x
    row = maker.args[0]
    return _before_views(constants, row) if always_equal(row.shape[-1:], x.shape[-1:]) else x

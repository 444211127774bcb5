"""Turns a bound row into strategies on a mesh, their costs, and the op that each rank runs.

On one axis an op may be replicated, have one factor split, or pass partial sums through. A strategy is
one such move for each axis.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from funcpar._torch.ops import Op, parameters_of, split_arguments
from funcpar.core.hardware import Hardware
from funcpar.core.layout import Coordinate, Grid, Layout, Piece, Shape, Split, local_shape, make_layout, nest
from funcpar.core.monoids import identity
from funcpar.rules.binding import Bound
from funcpar.rules.notation import Call, Rule, Site, Sizes, Term, metas_in, replace_metas
from funcpar.rules.widening import piece_dtype, widened_op, widening

Cut = tuple[int, int]
"""The `outer` and `inner` with which a factor is split."""
Cuts = Mapping[str, Sequence[Cut]]


class Strategy(NamedTuple):
    """One way to run an op without communicating."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    splits: tuple[tuple[str, Split], ...] = ()
    """The factor that each splitting axis divides, in the order in which the axes nest."""


class Work(NamedTuple):
    """What the fullest rank does for one op."""

    flops: float
    bytes: float
    time: float


def expand(
    bound: Bound, grid: Grid, cuts: Sequence[Cuts] | None = None, partial: frozenset[int] | None = None
) -> list[Strategy]:
    """Every strategy, the replicated one first.

    Args:
        cuts: For each axis, how it may split each factor. By default, plainly.
        partial: The operands that can arrive as partial sums. By default, all.
    """
    axes = [axis for axis, size in enumerate(grid) if size > 1]
    groups = [group for group in bound.linear if partial is None or group & partial]
    moves: list[list[tuple[str, Split] | frozenset[int] | None]] = []
    for axis in axes:
        options = cuts[axis] if cuts else dict.fromkeys(bound.splittable, ((1, 1),))
        splits = [(f, Split(axis, *cut)) for f in bound.splittable for cut in options.get(f, ())]
        moves.append([None, *splits, *groups])

    found: dict[tuple[tuple[Layout, ...], tuple[Layout, ...]], Strategy] = {}
    for chosen in itertools.product(*moves):
        passed = {axis: move for axis, move in zip(axes, chosen) if isinstance(move, frozenset)}
        for ordered in _orders([move for move in chosen if isinstance(move, tuple)]):
            if strategy := _compose(bound, grid, ordered, passed):
                found.setdefault(strategy[:2], strategy)
    return list(found.values())


def _orders(splits: list[tuple[str, Split]]) -> Iterator[tuple[tuple[str, Split], ...]]:
    """The order of the axes matters only where two of them cut a factor in the same place."""
    shared = len({(factor, split.outer) for factor, split in splits}) < len(splits)
    return itertools.permutations(splits) if shared else iter([tuple(splits)])


def _compose(
    bound: Bound, grid: Grid, splits: tuple[tuple[str, Split], ...], passed: dict[int, frozenset[int]]
) -> Strategy | None:
    """The strategy in which some axes split factors and others pass sums; None if there is no such layout."""
    reduced = [(split.axis, f, monoid) for f, split in splits if (monoid := bound.splittable[f])]
    layouts: list[Layout] = []
    count = len(bound.operands)
    for i, (shape, places) in enumerate(_places(bound)):
        lacking = {axis: monoid for axis, f, monoid in reduced if f not in places}
        if i < count:
            monoids = {axis: "sum" for axis, group in passed.items() if i in group}
            monoids |= dict.fromkeys(lacking, "sum") if i in bound.addends else {}
        else:
            monoids = {} if i - count in bound.invariant else dict.fromkeys(passed, "sum") | lacking
        kinds = set(monoids.values())
        layout = _split_shape(shape, tuple([(places[f], split) for f, split in splits if f in places]), grid)
        if layout is None or len(kinds) > 1:
            return None
        layouts.append(layout.with_partial(monoids, kinds.pop()) if kinds else layout)
    return Strategy(tuple(layouts[:count]), tuple(layouts[count:]), splits)


@functools.lru_cache(maxsize=16)
def _places(bound: Bound) -> list[tuple[Shape, dict[str, tuple[int, Cut]]]]:
    """For each tensor, each factor's dimension, and the sizes before and after it there."""

    def places(term: Term) -> dict[str, tuple[int, Cut]]:
        merged = [(at, dim, [bound.sizes[factor] for factor in dim]) for at, dim in enumerate(term)]
        return {f: (at, widen(sizes, i, (1, 1))) for at, dim, sizes in merged for i, f in enumerate(dim)}

    metas = bound.call.operands + bound.call.results
    return [(meta.shape, places(term)) for meta, term in zip(metas, bound.operands + bound.results)]


@functools.lru_cache(maxsize=1 << 16)
def _split_shape(shape: Shape, cuts: tuple[tuple[tuple[int, Cut], Split], ...], grid: Grid) -> Layout | None:
    dims = []
    for dim, size in enumerate(shape):
        here = [Split(s.axis, s.outer * a, s.inner * b) for (at, (a, b)), s in cuts if at == dim and size]
        if (nested := _nest(size, tuple(here), grid) if here else ()) is None:
            return None
        dims.append(nested)
    return make_layout(shape, dims, grid)


_nest = functools.lru_cache(maxsize=1 << 16)(nest)


def widen(sizes: Sequence[int], at: int, cut: Cut) -> Cut:
    """A cut of one factor, as a cut of the dimension that merges factors of these sizes."""
    return math.prod(sizes[:at]) * cut[0], cut[1] * math.prod(sizes[at + 1 :])


def strategy_name(bound: Bound, strategy: Strategy) -> str:
    """Such as `RRS1 = RR x S0S1`. A partial result is named by its layout once reduced."""
    owners = [name for name, value in bound.call.arguments.items() for _ in metas_in(value)]
    listed = list(bound.rule.listed if bound.rule else ()) + owners
    operands = sorted(zip(owners, strategy.operands), key=lambda pair: listed.index(pair[0]))
    results = ", ".join(str(layout.reduced()) for layout in strategy.results)
    return f"{results} = {' x '.join(str(layout) for _, layout in operands)}".rstrip(" =")


def _local_sizes(bound: Bound, strategy: Strategy, grid: Grid, at: Coordinate | None = None) -> Sizes:
    sizes = Sizes(bound.sizes, bound.call)
    for factor in {factor for factor, _ in strategy.splits}:
        splits = _nest(sizes[factor], tuple(s for f, s in strategy.splits if f == factor), grid)
        (sizes[factor],) = local_shape((sizes[factor],), Layout((splits or (),)), grid, at)
    return sizes


def work(bound: Bound, strategy: Strategy, grid: Grid, hardware: Hardware) -> Work:
    rule, metas = bound.rule or Rule(None), bound.call.operands + bound.call.results
    if not metas or rule.view:
        return Work(0, 0, 0)
    layouts, sizes = strategy.operands + strategy.results, _local_sizes(bound, strategy, grid)
    counts = [math.prod(local_shape(meta.shape, x, grid)) for meta, x in zip(metas, layouts)]
    flops = rule.flops(sizes) if callable(rule.flops) else rule.flops * max(counts)
    moved: float = sum(n * piece_dtype(m, x).itemsize for n, m, x in zip(counts, metas, layouts))
    if rule.picks:
        moved += (counts[-1] - counts[0]) * metas[0].dtype.itemsize
    if rule.bytes is not None:
        moved = rule.bytes(sizes) if callable(rule.bytes) else rule.bytes * max(counts)
    dtype = next((meta.dtype for meta in metas if meta.dtype.is_floating_point), torch.float32)
    timed = rule.executed(sizes) if rule.executed else flops
    if how := widening(bound, strategy.operands, strategy.results):
        dtype = torch.float32 if how.in_float32 else dtype
    # A cast reads one dtype and writes the other, and the op then moves float32 in place of float16.
    copies = float32_copies(bound, strategy, grid) if how else []
    casting = sum(hardware.op_time(0, 2 * size, dtype) for size in copies)
    return Work(flops, moved + 2 * sum(copies), hardware.op_time(timed, moved, dtype) + casting)


def float32_copies(bound: Bound, strategy: Strategy, grid: Grid) -> list[int]:
    """The bytes of each temporary that a float16 op takes on the fullest rank to give float32 sums."""
    if not (how := widening(bound, strategy.operands, strategy.results)):
        return []
    tensors = [(bound.call.operands[at], strategy.operands[at]) for at in how.copied]
    tensors += [(bound.call.results[at], strategy.results[at]) for at in how.rounded]
    return [math.prod(local_shape(meta.shape, x, grid)) * torch.float32.itemsize for meta, x in tensors]


class LocalOp(NamedTuple):
    """What one rank calls. Its results have the op's structure."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


# A piece's strides need not be those that the op met when it was captured.
_ANY_STRIDES: dict[Op, Op] = {
    torch.ops.aten.view.default: torch.ops.aten.reshape.default,
    torch.ops.aten._unsafe_view.default: torch.ops.aten.reshape.default,
}


def local_op(
    bound: Bound, call: Call, strategy: Strategy, grid: Grid, coordinate: Coordinate, operands: Sequence[Any]
) -> LocalOp:
    """The call with which one rank computes its pieces of the results from its pieces of the operands.

    `call` equals the bound one, but equal calls can differ in a scalar's type or in the sign of a zero.
    """
    rule = bound.rule
    site = Site(
        tuple(Piece(meta.shape, x, grid, coordinate) for meta, x in zip(call.operands, strategy.operands)),
        tuple(Piece(meta.shape, x, grid, coordinate) for meta, x in zip(call.results, strategy.results)),
        call,
        _local_sizes(bound, strategy, grid, coordinate),
    )
    # Many ops refuse empty tensors, so a rank that holds none of a factor calls them only to add an addend.
    if any(site.sizes[f] == 0 and not (bound.splittable[f] and bound.addends) for f, _ in strategy.splits):
        return LocalOp(_named(_identities, site), (), {})
    values = list(call.values)
    if rule and rule.size:
        values[[p.name for p in parameters_of(call.op)].index(rule.size)] = tuple(site.out.shape)
    function: Callable[..., Any] = _ANY_STRIDES.get(call.op, call.op)
    if rule and rule.local and strategy.splits:
        function = _named(rule.local, site)
    how = widening(bound, strategy.operands, strategy.results)
    if how and how.changes_the_call:
        function = _named(how.function, site) if how.function else function
        return LocalOp(widened_op(how, site, function, values), tuple(operands), {})
    items = iter(operands)
    return LocalOp(function, *split_arguments(call.op, [replace_metas(value, items) for value in values]))


def _identities(site: Site) -> Any:
    results = (
        torch.full(
            p.shape, identity(p.layout.monoid, m.dtype), dtype=piece_dtype(m, p.layout), device=m.device
        )
        for p, m in zip(site.results, site.call.results)
    )
    returns = [replace_metas(value, results) for value in site.call.returns]
    return returns[0] if len(returns) == 1 else tuple(returns)


def _named(local: Callable[..., Any], site: Site) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return local(site, *args, **kwargs)

    function.__name__ = function.__qualname__ = f"local_{site.call.op.overloadpacket.__name__}"
    return function

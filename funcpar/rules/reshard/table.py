"""The table of reshards: one row for each kind of step, and the layouts between which each kind leads.

A step needs a `Layout` for its source and one for its target, and only one kind of step may join each pair.
To add a kind, add its row to `RESHARDS` and yield its steps from `possible_steps`. A new collective also
needs its code in `runtime/collectives/`, whose `__init__.py` has the recipe.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from funcpar.core.layout import Coordinate, Grid, Layout, Shape, local_shape, peel
from funcpar.core.meta import Meta
from funcpar.core.turns import time_axis
from funcpar.rules.reshard import code, joined, staging
from funcpar.rules.reshard.code import Code, StepOnRank
from funcpar.rules.reshard.staging import Payload, Staging
from funcpar.rules.reshard.step import Place, ReshardStep
from funcpar.rules.widening import piece_dtype

GLOO, NCCL = "gloo", "nccl"


@dataclass(frozen=True)
class ReshardRow:
    """Says all that the planner, the timeline and the lowering know about one kind of step."""

    code: Callable[[StepOnRank], Code]
    collective: str | None = None
    """The collective that it is priced and reported as. None if the ranks do not communicate."""
    sent: Callable[[int], float] = lambda ranks: 0
    """What one device of a group sends, as a share of the larger of its input and output."""
    staging: Mapping[str, Callable[[Payload], Staging]] = field(default_factory=dict)
    """For each backend, the temporary buffers that it takes. A row with a `collective` must have both."""
    joined_code: Callable[[StepOnRank], Code] | None = None
    """The code of one step that replaces several of this kind over different axes, if there can be one."""
    is_view: Callable[[ReshardStep], bool] = lambda step: False
    """Whether the result shares the operand's memory."""
    in_place: bool = False
    """Whether the collective overwrites the buffer that it sends, whatever the order of its elements."""
    prefetched: bool = False
    """Whether it starts just in time for its first reader, since its result is larger than its operand.
    Any other collective starts as soon as its operand exists."""
    awaited_early: bool = False
    """Whether it is awaited as soon as it should be over, which frees its buffers. Any other collective is
    awaited only when its result is needed."""
    reduces_locally: bool = False
    """Whether its code combines the received terms, so that a cast of the result must come after that."""


def _all_but_own_share(ranks: int) -> float:
    return (ranks - 1) / ranks


def _takes_whole_rows(step: ReshardStep) -> bool:
    """Any other slice has gaps, and is copied."""
    if step.splits is None:
        return False
    dim, split = step.splits
    return dim == 0 and split.outer == 1


RESHARDS = {
    # From replicated to split.
    "slice": ReshardRow(code.take_slice, is_view=_takes_whole_rows),
    # From replicated to a partial sum.
    "keep_on_first": ReshardRow(code.keep_on_first),
    # From split to replicated.
    "all_gather": ReshardRow(
        code.all_gather,
        collective="all_gather",
        sent=_all_but_own_share,
        staging={GLOO: staging.gloo_all_gather, NCCL: staging.nccl_all_gather},
        joined_code=joined.all_gather,
        prefetched=True,
    ),
    # From a split of one dimension to a split of another.
    "all_to_all": ReshardRow(
        code.all_to_all,
        collective="all_to_all",
        sent=_all_but_own_share,
        staging={GLOO: staging.gloo_all_to_all, NCCL: staging.nccl_all_to_all},
        awaited_early=True,
    ),
    # From a partial sum to split.
    "reduce_scatter": ReshardRow(
        code.reduce_scatter,
        collective="reduce_scatter",
        sent=_all_but_own_share,
        staging={GLOO: staging.gloo_reduce_scatter, NCCL: staging.nccl_reduce_scatter},
        joined_code=joined.reduce_scatter,
        awaited_early=True,
    ),
    # From a partial sum to replicated.
    "all_reduce": ReshardRow(
        code.all_reduce,
        collective="all_reduce",
        sent=lambda ranks: 2 * (ranks - 1) / ranks,
        staging={GLOO: staging.gloo_all_reduce, NCCL: staging.nccl_all_reduce},
        in_place=True,
    ),
    # From any partial value to replicated.
    "fold": ReshardRow(
        code.gather_and_fold,
        collective="all_reduce",
        sent=lambda ranks: ranks - 1,
        staging={GLOO: staging.gloo_fold, NCCL: staging.nccl_fold},
        reduces_locally=True,
    ),
}

_DTYPES_THAT_BACKENDS_SUM = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int32,
    torch.int64,
)


def possible_steps(meta: Meta, layouts: Sequence[Layout], grid: Grid) -> Iterator[ReshardStep]:
    """Yields the steps between these layouts, at most one for each pair.

    With any layout, `layouts` must also have those that result from making one of its axes replicated.
    No step goes along an axis in time: only the edges of a loop do.
    """
    axis = time_axis(grid)
    return (step for step in _steps_between(meta, layouts, grid) if axis not in step.axes)


def _steps_between(meta: Meta, layouts: Sequence[Layout], grid: Grid) -> Iterator[ReshardStep]:
    # For a layout and an axis that it does not use: the layouts that add a split over that axis.
    finer: dict[tuple[Layout, int], list[tuple[Layout, Place]]] = defaultdict(list)
    for layout in layouts:
        for axis in layout.split_axes:
            if peeled := peel(meta.shape, layout, axis, grid):
                coarser, dim, split = peeled
                finer[coarser, axis].append((layout, (dim, split)))

    for (coarser, axis), options in finer.items():
        for layout, place in options:
            yield ReshardStep("slice", (axis,), coarser, layout, splits=place)
            yield ReshardStep("all_gather", (axis,), layout, coarser, joins=place)
        for (source, joins), (target, splits) in itertools.permutations(options, 2):
            (joined_dim, _), (split_dim, _) = joins, splits
            if joined_dim != split_dim:
                yield ReshardStep("all_to_all", (axis,), source, target, joins, splits)

    for layout in layouts:
        backends_can_sum = layout.monoid == "sum" and meta.dtype in _DTYPES_THAT_BACKENDS_SUM
        for count in range(1, len(layout.partial) + 1):
            for axes in itertools.combinations(layout.partial, count):
                reduced = layout.with_partial(set(layout.partial) - set(axes), layout.monoid)
                yield ReshardStep("all_reduce" if backends_can_sum else "fold", axes, layout, reduced)
                if count == 1 and layout.monoid == "sum":
                    yield ReshardStep("keep_on_first", axes, reduced, layout)
                if count == 1 and backends_can_sum:
                    for target, place in finer.get((reduced, axes[0]), ()):
                        yield ReshardStep("reduce_scatter", axes, layout, target, splits=place)


def row_of(step: ReshardStep) -> ReshardRow:
    return RESHARDS[step.kind]


def backend_of(device: torch.device) -> str:
    return NCCL if device.type == "cuda" else GLOO


def join(first: ReshardStep, second: ReshardStep, shape: Shape, grid: Grid) -> ReshardStep | None:
    """Returns the one step that does the work of these two in a row, if there is one."""
    if first.kind != second.kind or row_of(first).joined_code is None:
        return None
    step = ReshardStep(first.kind, tuple(sorted(first.axes + second.axes)), first.source, second.target)
    return None if joined.layout_within_group(step, shape, grid) is None else step


def is_joined(step: ReshardStep) -> bool:
    """Returns whether `join` made this step from several."""
    return len(step.axes) > 1 and row_of(step).joined_code is not None


def step_code(step: ReshardStep, meta: Meta, grid: Grid, coordinate: Coordinate) -> Code:
    """Returns the code with which the rank at `coordinate` takes this step on a tensor like `meta`."""
    local = StepOnRank(
        step,
        grid,
        coordinate,
        whole_shape=meta.shape,
        source_shape=local_shape(meta.shape, step.source, grid, coordinate),
        target_shape=local_shape(meta.shape, step.target, grid, coordinate),
        target_dtype=piece_dtype(meta, step.target),
    )
    row = row_of(step)
    if row.joined_code and is_joined(step):
        return row.joined_code(local)
    return row.code(local)

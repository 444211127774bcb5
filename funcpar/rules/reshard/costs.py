"""Works out the dtypes, the bytes and the seconds that one reshard step takes on the fullest device."""

import math
from typing import NamedTuple

import torch

from funcpar.core.hardware import Hardware
from funcpar.core.kernel_time import copy_time
from funcpar.core.layout import Grid, Layout, Shape, is_even, local_shape
from funcpar.core.links import link_of
from funcpar.core.meta import Meta
from funcpar.rules.reshard.code import stretch_count
from funcpar.rules.reshard.joined import in_rank_order
from funcpar.rules.reshard.staging import Payload, Staging
from funcpar.rules.reshard.step import Place, ReshardStep
from funcpar.rules.reshard.table import RESHARDS, backend_of, is_joined, row_of
from funcpar.rules.widening import piece_dtype


class StepDtypes(NamedTuple):
    """The dtypes of a piece before a step, in its collective, and after it."""

    source: torch.dtype
    sent: torch.dtype
    target: torch.dtype

    @property
    def casts_operand(self) -> bool:
        return self.source != self.sent

    @property
    def casts_result(self) -> bool:
        return self.sent != self.target


def step_dtypes(step: ReshardStep, meta: Meta) -> StepDtypes:
    source, target = piece_dtype(meta, step.source), piece_dtype(meta, step.target)
    if row_of(step).collective is None:
        return StepDtypes(source, target, target)
    sums = step.source.monoid == "sum" and step.source.partial != step.target.partial
    if sums and meta.sum_dtype:
        return StepDtypes(source, meta.sum_dtype, target)
    return StepDtypes(source, source, target)


def local_bytes(meta: Meta, layout: Layout, grid: Grid) -> int:
    """Returns the size of the largest piece of a tensor in this layout."""
    return math.prod(local_shape(meta.shape, layout, grid)) * piece_dtype(meta, layout).itemsize


def sent_bytes(step: ReshardStep, meta: Meta, grid: Grid) -> tuple[int, int]:
    """Returns the sizes of the largest piece before and after the step, in the dtype that is sent."""
    itemsize = step_dtypes(step, meta).sent.itemsize
    source = math.prod(local_shape(meta.shape, step.source, grid))
    target = math.prod(local_shape(meta.shape, step.target, grid))
    return source * itemsize, target * itemsize


def step_bytes(step: ReshardStep, meta: Meta, grid: Grid) -> int:
    """Returns the size by which a collective is reported: the larger of its input and its output."""
    return max(sent_bytes(step, meta, grid))


def step_time(step: ReshardStep, meta: Meta, grid: Grid, hardware: Hardware) -> float:
    """Returns the predicted seconds of a step, with the casts before and after its collective."""
    read, written = sent_bytes(step, meta, grid)
    dtypes = step_dtypes(step, meta)
    time = time_without_casts(step.kind, step.axes, read, written, grid, hardware)
    if dtypes.casts_operand and row_of(step).collective:
        time += copy_time(hardware, local_bytes(meta, step.source, grid) + read)
    if dtypes.casts_result:
        time += copy_time(hardware, written + local_bytes(meta, step.target, grid))
    return time


def time_without_casts(
    kind: str, axes: tuple[int, ...], read: int, written: int, grid: Grid, hardware: Hardware
) -> float:
    """Returns the seconds that a step takes to write its result, and that its collective is on the link."""
    row = RESHARDS[kind]
    time = copy_time(hardware, written)
    if row.collective:
        sent = row.sent(math.prod(grid[axis] for axis in axes)) * max(read, written)
        time += link_of(hardware, grid, axes, row.collective).time(sent)
    return time


def packing_times(step: ReshardStep, meta: Meta, grid: Grid, hardware: Hardware) -> tuple[float, float]:
    """Returns the seconds of the copies that sort the ranks' shares before a collective, and after it.

    They are no part of `step_time`. The device makes them itself, so nothing hides them.
    """
    if row_of(step).collective is None:
        return 0.0, 0.0
    must_pack, must_unpack = _interleaved(step, meta.shape, grid)
    return (
        copy_time(hardware, 2 * local_bytes(meta, step.source, grid)) if must_pack else 0.0,
        copy_time(hardware, 2 * local_bytes(meta, step.target, grid)) if must_unpack else 0.0,
    )


def _interleaved(step: ReshardStep, shape: Shape, grid: Grid) -> tuple[bool, bool]:
    """Says whether the ranks' shares are interleaved in a collective's operand, and in its result."""
    if is_joined(step):
        is_out_of_order, gathers = (
            not in_rank_order(step, shape, grid),
            step.axes[0] in step.source.split_axes,
        )
        return is_out_of_order and not gathers, is_out_of_order and gathers

    def has_stretches(place: Place | None, layout: Layout) -> bool:
        return place is not None and stretch_count(local_shape(shape, layout, grid), place) > 1

    return has_stretches(step.splits, step.source), has_stretches(step.joins, step.target)


def step_staging(step: ReshardStep, meta: Meta, is_permuted: bool, grid: Grid) -> Staging:
    """Returns the temporary buffers of a collective: those of its row, and those that its casts add.

    `is_permuted` says that the tensor's dimensions lie in memory in another order than their own.
    """
    row, dtypes = row_of(step), step_dtypes(step, meta)
    payload = _payload(step, meta, is_permuted, grid)
    staging = row.staging[backend_of(meta.device)](payload)
    if dtypes.casts_result:
        staging = staging._replace(received=max(staging.received, payload.target_bytes))
    # A collective in place receives into its cast operand, which is therefore counted already.
    if dtypes.casts_operand and not row.in_place:
        packed = local_bytes(meta, step.source, grid) if staging.sent else 0
        staging = staging._replace(sent=max(staging.sent, payload.source_bytes), packed=packed)
    return staging


def _payload(step: ReshardStep, meta: Meta, is_permuted: bool, grid: Grid) -> Payload:
    def is_uneven(layout: Layout) -> bool:
        return not all(is_even(size, splits, grid) for size, splits in zip(meta.shape, layout.dims))

    source_bytes, target_bytes = sent_bytes(step, meta, grid)
    must_pack, must_unpack = _interleaved(step, meta.shape, grid)
    return Payload(
        step.ranks(grid),
        source_bytes,
        target_bytes,
        is_permuted,
        must_pack=must_pack,
        must_unpack=must_unpack,
        source_is_uneven=is_uneven(step.source),
        target_is_uneven=is_uneven(step.target),
    )

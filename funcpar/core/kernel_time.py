"""Predicts the seconds of one kernel, from its arithmetic, its memory traffic and its shape."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from funcpar.core.hardware import Hardware

_DEEPEST_TILE = 4096
"""If a matmul has few tiles, cuBLAS shares out a longer sum than this among the idle processors."""
_QUERY_TILES = 2
"""How many tiles of queries one block of an attention kernel takes."""


class MatmulShape(NamedTuple):
    """Describes `batch` products of a `[rows, depth]` matrix and a `[depth, columns]` one."""

    rows: float
    columns: float
    depth: float
    batch: float = 1
    is_convolution: bool = False
    """By default PyTorch runs a float32 convolution in TF32, but not a matmul."""

    def speed(self, hardware: Hardware, dtype: torch.dtype) -> float:
        """Returns the operations per second that the kernel reaches."""
        peak = peak_speed(hardware, dtype)
        if self.is_convolution and dtype == torch.float32 and hardware.flops_tf32:
            peak = hardware.flops_tf32
        # Writing a tile out takes as long in any dtype, and so fewer steps of a slower sum.
        ramp = hardware.matmul_ramp * peak / hardware.flops_16
        tiles = self.batch * _tiles(self.rows, hardware.tile) * _tiles(self.columns, hardware.tile)
        steps = tiles * (self.depth + ramp) + _idle(hardware) * (min(self.depth, _DEEPEST_TILE) + ramp)
        useful_steps = self.batch * self.rows * self.columns * self.depth / hardware.tile**2
        return peak * hardware.matmul_efficiency * useful_steps / steps


class AttentionShape(NamedTuple):
    """Describes one pass of fused attention. `heads` counts those of all the sequences."""

    heads: int
    queries: int
    keys_seen: float
    """The mean number of keys that a query attends to."""
    width: float
    is_backward: bool
    is_portable: bool
    """Whether the kernel is written for any GPU, and not for this one's own instructions."""

    def speed(self, hardware: Hardware, dtype: torch.dtype) -> float:
        """Returns the operations per second that the kernel reaches."""
        speed = peak_speed(hardware, dtype) * hardware.attention_efficiency
        if self.is_backward:
            speed *= hardware.attention_backward_speed
        if self.is_portable:
            speed *= hardware.portable_attention_speed
        block = _QUERY_TILES * hardware.tile if hardware.tile > 1 else 1
        rows = block * (self.heads * _tiles(self.queries, block) + _idle(hardware))
        rows_used = self.heads * self.queries / rows
        keys_used = self.keys_seen / (self.keys_seen + hardware.attention_ramp)
        width_used = self.width / max(self.width, hardware.attention_least_width)
        return speed * rows_used * keys_used * width_used


KernelShape = MatmulShape | AttentionShape


def kernel_time(
    hardware: Hardware, flops: float, moved: float, dtype: torch.dtype, shape: KernelShape | None = None
) -> float:
    """Returns the seconds of one kernel that does `flops` operations and moves `moved` bytes."""
    computing = 0.0
    if flops:
        computing = flops / (shape.speed(hardware, dtype) if shape else peak_speed(hardware, dtype))
    return max(computing, traffic_time(hardware, moved)) + hardware.launch


def copy_time(hardware: Hardware, moved: float) -> float:
    """Returns the seconds of a kernel that only reads and writes so many bytes."""
    return traffic_time(hardware, moved) + hardware.launch


def traffic_time(hardware: Hardware, moved: float) -> float:
    return moved / (hardware.memory_bandwidth * hardware.memory_efficiency)


def peak_speed(hardware: Hardware, dtype: torch.dtype) -> float:
    by_size = {4: hardware.flops_32, 8: hardware.flops_64, 16: hardware.flops_64}
    return by_size.get(dtype.itemsize, hardware.flops_16)


def under_load(hardware: Hardware) -> Hardware:
    """Returns the hardware as it is after seconds of work, when its power limit has lowered its clock."""
    return replace(
        hardware,
        matmul_efficiency=hardware.matmul_efficiency * hardware.sustained_speed,
        attention_efficiency=hardware.attention_efficiency * hardware.sustained_speed,
        sustained_speed=1.0,
    )


def with_tf32_settings(hardware: Hardware) -> Hardware:
    """Returns the hardware with the float32 speeds that PyTorch's present settings for TF32 give it."""
    if hardware.flops_tf32 is None:
        return hardware
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return replace(hardware, flops_32=hardware.flops_tf32)
    if torch.backends.cudnn.conv.fp32_precision != "tf32":  # type: ignore[attr-defined]
        return replace(hardware, flops_tf32=None)
    return hardware


def _tiles(size: float, tile: int) -> int:
    return math.ceil(size / tile)


def _idle(hardware: Hardware) -> float:
    """Returns the mean number of processors that have no tile left in a kernel's last round."""
    return (hardware.processors - 1) / 2

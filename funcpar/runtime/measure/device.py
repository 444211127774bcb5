"""Measures one device: its launches, its memory, its matmuls and its attention."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from funcpar.core.hardware import Hardware
from funcpar.core.kernel_time import AttentionShape, MatmulShape, peak_speed
from funcpar.runtime.measure.timer import Timer

_LAUNCHES = 500
_HEADS, _HEAD_WIDTH = 8, 128
_SHALLOWER = 8
"""The second matmul sums so many times fewer terms than the first."""
_BACKWARD_WORK = 2.5
"""Attention's backward does so many times the arithmetic of its forward."""
_PORTABLE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_LOAD_SECONDS, _MOST_LOAD_REPEATS = 0.4, 400
"""For each of the timer's rounds, how long matmuls run to make the power limit lower the clock."""


def with_device_figures(hardware: Hardware, timer: Timer) -> Hardware:
    """Returns the hardware with this device's figures. What is not timed, such as `tile`, stays as it is."""
    large = timer.varied(timer.sizes.copy_bytes // torch.float32.itemsize)
    # A new result would have to be faulted in each time on a CPU, whereas a plan reuses its buffers.
    result = torch.zeros_like(large)
    bandwidth = 2 * large.nbytes / timer.seconds(functools.partial(torch.mul, large, 2, out=result))
    del large, result
    hardware = replace(hardware, memory_bandwidth=bandwidth, memory_efficiency=1.0, sustained_speed=1.0)
    if timer.device.type == "cuda":
        return _with_gpu_figures(hardware, timer)
    small = timer.varied(16)
    launch = timer.seconds(lambda: torch.ops.aten.add.Tensor(small, small), _LAUNCHES)
    hardware = replace(hardware, launch=launch, host_time=0.0, flops_tf32=None)
    hardware = replace(hardware, processors=1, tile=1, matmul_efficiency=1.0, matmul_ramp=0.0)
    return _with_attention(_with_peaks(hardware, timer), timer, torch.float32)


def _with_gpu_figures(hardware: Hardware, timer: Timer) -> Hardware:
    processors = torch.cuda.get_device_properties(timer.device).multi_processor_count
    hardware = replace(hardware, processors=processors)
    with _float32_precision("ieee"):
        hardware = _with_launches(hardware, timer)
        hardware = _with_peaks(_with_matmul_ramp(hardware, timer), timer)
    with _float32_precision("tf32"):
        hardware = replace(hardware, flops_tf32=_peak(hardware, timer, torch.float32))
    hardware = _with_attention(hardware, timer, torch.float16)

    multiply = _matmul(timer, timer.sizes.matmul_side, torch.bfloat16)
    rested = timer.seconds(multiply)
    loaded = timer.seconds(multiply, min(max(round(_LOAD_SECONDS / rested), 1), _MOST_LOAD_REPEATS))
    return replace(hardware, sustained_speed=min(rested / loaded, 1.0))


@contextlib.contextmanager
def _float32_precision(precision: str) -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, precision
    try:
        yield
    finally:
        settings.fp32_precision = before


def _with_launches(hardware: Hardware, timer: Timer) -> Hardware:
    """Times tiny kernels twice. Alone they wait for the host, and queued behind a long one they do not."""
    small, long_kernel = timer.varied(16, 16), _matmul(timer, timer.sizes.matmul_side, torch.float32)

    def tiny_kernels() -> None:
        for _ in range(_LAUNCHES // 2):
            torch.ops.aten.add.Tensor(small, small)
            torch.ops.aten.mm.default(small, small)

    def queued() -> None:
        long_kernel()
        tiny_kernels()

    host_time = timer.seconds(tiny_kernels) / _LAUNCHES
    launch = (timer.seconds(queued) - timer.seconds(long_kernel)) / _LAUNCHES
    return replace(hardware, host_time=host_time, launch=min(max(launch, host_time / 20), host_time))


def _matmul(timer: Timer, side: int, dtype: torch.dtype, depth: int | None = None) -> Callable[[], Any]:
    matrix = timer.varied(side, depth or side, dtype=dtype)
    return functools.partial(torch.matmul, matrix, matrix.T)


def _with_matmul_ramp(hardware: Hardware, timer: Timer) -> Hardware:
    """Times two matmuls with the same tiles. Each takes time in proportion to its depth plus the ramp."""
    side = timer.sizes.matmul_side
    shallow_depth = side // _SHALLOWER
    deep = timer.seconds(_matmul(timer, side, torch.bfloat16), 4)
    shallow = timer.seconds(_matmul(timer, side, torch.bfloat16, shallow_depth), 4 * _SHALLOWER)
    if shallow >= deep:
        return hardware
    ramp = shallow * (side - shallow_depth) / (deep - shallow) - shallow_depth
    return replace(hardware, matmul_ramp=min(max(ramp, 0.0), shallow_depth))


def _with_peaks(hardware: Hardware, timer: Timer) -> Hardware:
    hardware = replace(hardware, flops_16=_peak(hardware, timer, torch.bfloat16))
    return replace(
        hardware,
        flops_32=_peak(hardware, timer, torch.float32),
        flops_64=_peak(hardware, timer, torch.float64),
    )


def _peak(hardware: Hardware, timer: Timer, dtype: torch.dtype) -> float:
    """Returns the peak with which the cost model predicts the time of a large matmul."""
    side = timer.sizes.matmul_side // 8
    while True:  # a dtype that the device only emulates is timed on a smaller matrix
        seconds = timer.seconds(_matmul(timer, side, dtype))
        if side == timer.sizes.matmul_side or seconds > 0.02:
            share_of_peak = MatmulShape(side, side, side).speed(hardware, dtype) / peak_speed(hardware, dtype)
            return 2 * side**3 / seconds / share_of_peak
        side *= 2


def _with_attention(hardware: Hardware, timer: Timer, dtype: torch.dtype) -> Hardware:
    length = timer.sizes.attention_length
    q, k, v = (timer.varied(1, _HEADS, length, _HEAD_WIDTH, dtype=dtype).requires_grad_() for _ in range(3))
    attend = functools.partial(F.scaled_dot_product_attention, q, k, v, is_causal=True)
    forward = timer.seconds(attend, 2)
    with sdpa_kernel(_PORTABLE_KERNELS):
        portable = timer.seconds(attend, 2)
    with torch.enable_grad():
        out = attend()
        backward = timer.seconds(lambda: torch.autograd.grad(out, (q, k, v), q, retain_graph=True))

    shape = AttentionShape(_HEADS, length, length / 2, _HEAD_WIDTH, is_backward=False, is_portable=False)
    speed = 2 * _HEADS * length**2 * _HEAD_WIDTH / forward
    return replace(
        hardware,
        attention_efficiency=min(hardware.attention_efficiency * speed / shape.speed(hardware, dtype), 1.0),
        attention_backward_speed=_BACKWARD_WORK * forward / backward,
        portable_attention_speed=min(forward / portable, 1.0),
    )

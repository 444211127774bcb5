"""The predicted time of one kernel and of one collective, against figures worked out by hand or published."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from funcpar import Hardware, Mesh, P, shard
from funcpar.core.hardware import PRESETS

H100 = PRESETS["h100"]
ROUND = Hardware(
    name="round",
    memory=1 << 40,
    flops_16=1e12,
    flops_32=1e11,
    flops_64=1e10,
    memory_bandwidth=1e12,
    launch=1e-6,
    node_size=4,
    link_bandwidth=1e10,
    link_latency=1e-5,
    network_bandwidth=1e9,
    network_latency=1e-4,
)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def seconds(fn, *args, hardware=ROUND, **changes):
    return shard(fn, Mesh(a=1, hardware=dataclasses.replace(hardware, **changes))).plan(*args).time


def gather_seconds(ranks, nbytes, **changes):
    mesh = Mesh(a=ranks, hardware=dataclasses.replace(ROUND, **changes))
    plan = shard(lambda x: x, mesh, in_specs=P("a"), out_specs=P()).plan(meta(nbytes, dtype=torch.uint8))
    return plan.time - (1e-6 + nbytes / 1e12)  # without writing the result


def test_without_the_optional_figures_a_device_reaches_its_peaks():
    assert seconds(torch.mm, meta(1000, 500), meta(500, 2000)) == pytest.approx(2e9 / 1e12 + 1e-6)
    assert seconds(torch.neg, meta(10**8)) == pytest.approx(4e8 / 1e12 + 1e-6)
    assert gather_seconds(4, 10**8) == pytest.approx(2 * 1e-5 + 0.75e8 / 1e10)
    assert gather_seconds(8, 10**8) == pytest.approx(3 * 1e-4 + 0.875e8 / 1e9)


def test_a_matmul_pays_for_whole_tiles_for_idle_processors_and_for_its_ramp():
    figures = {"tile": 64, "processors": 9, "matmul_ramp": 100, "matmul_efficiency": 0.5}
    tiles, idle = 2 * 3, 4
    expected = 2 * 64 * 64 * (tiles + idle) * (400 + 100) / 0.5e12 + 1e-6
    assert seconds(torch.mm, meta(65, 400), meta(400, 192), **figures) == pytest.approx(expected)


def test_many_tiny_kernels_wait_for_the_host():
    def hundred(x):
        for _ in range(100):
            x = x.sin()
        return x

    assert seconds(hundred, meta(8), host_time=2e-5) == pytest.approx(99 * 2e-5 + 1e-6, rel=1e-3)
    assert seconds(hundred, meta(10**8), host_time=2e-5) == seconds(hundred, meta(10**8))


def test_tf32_counts_where_pytorch_would_use_it():
    matrix, images, filters = (
        meta(*shape, dtype=torch.float32) for shape in [(4096, 4096), *[(256,) * 2 + (9, 9)] * 2]
    )
    strict = seconds(torch.mm, matrix, matrix, hardware=H100)
    assert seconds(F.conv2d, images, filters, hardware=H100) < 0.5 * seconds(
        F.conv2d, images, filters, hardware=H100, flops_tf32=None
    )
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        assert 6 < strict / seconds(torch.mm, matrix, matrix, hardware=H100) < 494.7 / 66.9
    finally:
        settings.fp32_precision = before


def test_a_ring_across_nodes_uses_the_adapters_of_all_its_ranks():
    assert gather_seconds(8, 10**8, adapters=4) == pytest.approx(3 * 1e-4 + 0.875e8 / 4e9)
    assert gather_seconds(8, 10**8, adapters=2) == pytest.approx(3 * 1e-4 + 0.875e8 / 2e9)


def test_a_middling_collective_does_not_reach_full_speed():
    at_full_speed = 0.75e6 / 1e10
    expected = 2 * 1e-5 + 3 * 2e-6 + at_full_speed + math.sqrt(3e-5 * at_full_speed)
    assert gather_seconds(4, 10**6, link_ramp=3e-5, ring_latency=2e-6) == pytest.approx(expected)


def test_gathering_columns_takes_one_more_copy_than_gathering_rows():
    def time(spec):
        return shard(lambda x: x, Mesh(a=4, hardware=ROUND), in_specs=spec, out_specs=P()).plan(x).time

    x = meta(4096, 4096)
    assert time(P(None, "a")) - time(P("a")) == pytest.approx(2 * x.nbytes / 1e12 + 1e-6)


def test_a_training_step_runs_at_the_sustained_speed():
    gradient = torch.func.grad(lambda w, x: (x @ w).square().sum())
    square = meta(4096, 4096)
    assert seconds(gradient, square, square, sustained_speed=0.5) / seconds(gradient, square, square) > 1.99
    assert seconds(torch.mm, square, square, sustained_speed=0.5) == seconds(torch.mm, square, square)


@pytest.mark.parametrize("name", PRESETS)
def test_a_plan_says_how_far_its_hardware_can_be_trusted(name, tmp_path):
    plan = shard(torch.sin, Mesh(a=2, hardware=name)).plan(meta(8))
    assert f"hardware          {'fitted' if name == 'h100' else 'assumed'}" in str(plan)
    plan.hardware.save(tmp_path / "hardware.json")
    assert Hardware.load(tmp_path / "hardware.json") == PRESETS[name]

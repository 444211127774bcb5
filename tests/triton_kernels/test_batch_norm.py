"""Batch norm's kernels at a GPU's tiles: their numbers, their bytes, their grids and their compiled code."""

import re

import pytest
import torch
from torch.testing import assert_close

from funcpar.nn import BatchNorm2d_NHWC
from funcpar.ops.backends import use
from funcpar.triton_kernels import batch_norm
from funcpar.triton_kernels.aot import Compiler
from funcpar.triton_kernels.interpreter import Traffic, interpret
from funcpar.triton_kernels.launch import Tile

REDUCTIONS = ("batch_norm_statistics", "batch_norm_backward_sums")
ON_MATRICES = (*REDUCTIONS, "batch_norm_forward", "batch_norm_backward")


def train(shape, residual, dtype=torch.float64, device="cpu", **options):
    """One step on seeded data: the result, the gradients and the running statistics."""
    generator = torch.Generator().manual_seed(0)
    x, z, cotangent = torch.randn(3, 1, 1, *shape, generator=generator).to(device, dtype)
    layer = BatchNorm2d_NHWC(shape[-1], True, **options).to(device, torch.promote_types(dtype, torch.float32))
    inputs = [x.requires_grad_(), z.requires_grad_()][: 1 + residual]
    y = layer(*inputs)
    gradients = torch.autograd.grad(y, [*inputs, *layer.parameters()], cotangent)
    return y, *gradients, layer.running_mean, layer.running_var


@pytest.mark.parametrize(("shape", "residual"), [((135, 65), True), ((300, 3), False)], ids=str)
def test_ragged_edges_are_right_and_stay_in_bounds(shape, residual, monkeypatch):
    monkeypatch.setattr(batch_norm, "_SWEEP_ELEMENTS", 400)
    with use(Traffic()):
        found = train(shape, residual)
    assert_close(found, train(shape, residual), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(("margin", "most"), [(10**6, 1), (132 - 6, 6)])
def test_a_bounded_grid_covers_every_strip(margin, most, monkeypatch):
    monkeypatch.setattr(batch_norm, "REDUCTION_TILE", (64, 8, 1))
    monkeypatch.setattr(batch_norm, "MERGE_TILE", Tile(2, 8, 1))
    monkeypatch.setattr(batch_norm, "LEAST_STRIP_ROWS", 4)
    grids = []

    def run(launch):
        if launch.kernel.__name__ in REDUCTIONS:
            grids.append(launch.programs(launch.tiles[0]))
        interpret(launch, launch.tiles[0])

    with use(run):
        found = train((21, 11), True, max_cta_per_sm=1, cta_launch_margin=margin)
    assert grids == [most, most]
    assert_close(found, train((21, 11), True), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(("residual", "forward", "backward"), [(False, 3, 5), (True, 4, 6)])
def test_each_direction_moves_the_fewest_bytes(residual, forward, backward):
    passes = {False: Traffic(), True: Traffic()}
    with use(lambda launch: passes[bool(re.search("backward|sum", launch.kernel.__name__))](launch)):
        train((512, 32), residual, torch.bfloat16)
    size = 512 * 32 * 2
    for traffic, least in (passes[False], forward * size), (passes[True], backward * size):
        moved, least = traffic.loaded + traffic.stored, least + residual * size // 16
        matrices = ("x", "residual", "y", "mask", "grad", "masked_grad", "dx", "partials")
        assert least <= sum(moved[name] for name in matrices) <= 1.03 * least


@pytest.mark.parametrize(
    ("target", "dtype", "residual"),
    [("sm_90", torch.bfloat16, True), ("gfx942", torch.float32, False)],
    ids=str,
)
def test_no_spills_and_128_bit_accesses(target, dtype, residual):
    with use(compiler := Compiler(target)):
        train((256, 64), residual, dtype)
    assert len(compiler.compiled) == 7
    for kernel in compiler.compiled:
        # Two programs of eight warps share an SM's 65,536 registers.
        assert (kernel.spilled_bytes, kernel.registers <= 128) == (0, True)
        if kernel.name in ON_MATRICES:
            threads = kernel.tile.warps * compiler.target.warp_size
            per_matrix = kernel.tile.rows * kernel.tile.cols // threads * dtype.itemsize // 16
            assert kernel.loads[128] >= per_matrix > 0
            assert kernel.loads[16] <= 1  # The statistics' shift is one row.
            assert kernel.name in REDUCTIONS or kernel.stores[128] == per_matrix


def test_offsets_are_64_bits_wide_beyond_2_to_the_31_elements():
    compiler, occupancy = Compiler("sm_90"), batch_norm.Occupancy(2, 0)
    x, sums = (
        torch.empty(2**25 + 1, 64, dtype=torch.bfloat16, device="meta"),
        torch.empty(3, 64, device="meta"),
    )
    mask = x.new_empty((len(x), 8), dtype=torch.uint8)
    vectors = dict.fromkeys(["mean", "squares", "count", "weight", "bias"], sums[0])
    batch_norm.statistics(compiler, x, sums, occupancy)
    batch_norm.forward(compiler, x, x, x, mask, vectors, 1e-5, True, torch.float32)
    batch_norm.backward_sums(compiler, x, x, mask, sums[:2], x, vectors, 1e-5, False, occupancy)
    batch_norm.backward(compiler, x, x, sums[:2], x, vectors, 1e-5, True, torch.float32)
    kernels = [kernel for kernel in compiler.compiled if kernel.name in ON_MATRICES]
    widths = [set(re.findall(r"tt\.addptr .*, tensor<[\dx]+xi(\d+)>", each.code["ttir"])) for each in kernels]
    assert widths == [{"64"}] * 4
    assert not any(kernel.spilled_bytes for kernel in kernels)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_repeats_its_bits_and_agrees_with_the_cpu():
    first, second = (train((100_000, 96), True, device="cuda") for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, train((100_000, 96), True), check_device=False)

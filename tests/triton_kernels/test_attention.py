"""The attention kernels at the tiles that a GPU uses, and what the compiler makes of them."""

import dataclasses
import re

import pytest
import torch
import triton.language as tl

from funcpar.ops.backends import use
from funcpar.triton_kernels import attention
from funcpar.triton_kernels.aot import Compiler
from funcpar.triton_kernels.dropout import KernelMask
from funcpar.triton_kernels.interpreter import Traffic, interpret
from funcpar.triton_kernels.launch import Tile
from tests.ops.test_attention import Case, check, fused, result_and_gradients

SHARED_BYTES = 99 * 1024
"""What sm_86 and sm_89 give a program, which is the least of any card from sm_80 on."""

ONE_HEAD = Case(batch=1, heads=1, key_heads=1)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (ONE_HEAD._replace(queries=69, keys=69, causal=True, mask="bool", mask_dims="bk"), torch.bfloat16),
        (ONE_HEAD._replace(queries=35, keys=37, heads=2, width=72, mask="min"), torch.float32),
        (ONE_HEAD._replace(queries=35, keys=21, value_width=130, causal=True), torch.float32),
    ],
    ids=["causal with padding", "grouped", "wide"],
)
def test_ragged_tiles_are_right_and_stay_in_bounds(case, dtype):
    with use(Traffic()):
        check(case, dtype)


@pytest.mark.parametrize("tile", [Tile(16, 32, 4), Tile(32, 16, 4)], ids=str)
def test_the_diagonal_crosses_tiles_of_either_shape_with_64_bit_offsets(tile):
    def run(launch):
        interpret(dataclasses.replace(launch, args=launch.args | {"INDEX": tl.int64}), tile)

    with use(run):
        check(ONE_HEAD._replace(queries=49, keys=67, causal=True), torch.float32)


def test_a_causal_call_skips_the_tiles_above_the_diagonal():
    case, loaded = ONE_HEAD._replace(queries=48, keys=48, causal=True), []

    def run(launch):
        (traffic := Traffic())(dataclasses.replace(launch, tiles=(Tile(16, 16, 4),)))
        loaded.append(traffic.loaded["q" if "dk" in launch.args else "k"])

    with use(run):
        result_and_gradients(fused, *case.make(torch.float32), case)
    assert loaded == [(1 + 2 + 3) * 16 * case.width * 4] * 3


def launches(dtype, width, length=1024, mask_shape=None, is_banded=False):
    """Those of a causal call, forward and backward. It has dropout, or else all that limits its reach."""

    def meta(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, stats = meta(2, length, 4, width).transpose(1, 2), meta(2, 4, 2, length, dtype=torch.float32)
    dropout = KernelMask(meta(2, dtype=torch.int64), threshold=2**30, scale=4 / 3, stream=0)
    problem = attention.AttentionInputs(x, x, x, mask_shape and meta(*mask_shape), dropout, True, 0.1)
    if is_banded:
        starts, positions = meta(2, length, dtype=torch.int64), meta(length, dtype=torch.int64)
        problem = problem._replace(dropout=None, window=100, starts=starts, positions=positions)
    found = []
    attention.forward(found.append, problem, x, stats)
    attention.backward(found.append, problem, x, x, stats, x, x, x)
    return found


def compiled(target, *launches):
    compiler = Compiler(target)
    for launch in launches:
        compiler(launch)
    return compiler.compiled


@pytest.mark.parametrize(("width", "is_banded"), [(64, False), (128, True)])
def test_usual_heads_run_on_hoppers_tensor_cores_with_no_spills_or_atomics(width, is_banded):
    for kernel in compiled("sm_90", *launches(torch.bfloat16, width, is_banded=is_banded)):
        assert "wgmma" in kernel.code["ptx"] and "cp.async" in kernel.code["ptx"]
        assert kernel.spilled_bytes == 0
        assert not re.search(r"\b(atom|red)\.", kernel.code["ptx"])


def test_a_wide_head_with_a_dense_mask_fits_the_smallest_card():
    (kernel,) = compiled("sm_86", launches(torch.bfloat16, 128, mask_shape=(1024, 1024))[0])
    assert "mma.sync" in kernel.code["ptx"] and kernel.shared_bytes <= SHARED_BYTES


@pytest.mark.parametrize(
    ("length", "mask_shape", "index"),
    [(2**16, (2, 1, 1, 2**16), tl.int32), (2**16, (2**16, 2**16), tl.int64), (2**23, None, tl.int64)],
)
def test_offsets_are_64_bits_wide_only_when_they_must_be(length, mask_shape, index):
    assert [launch.args["INDEX"] for launch in launches(torch.bfloat16, 64, length, mask_shape)] == [
        index
    ] * 3

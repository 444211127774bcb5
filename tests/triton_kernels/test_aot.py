"""What the compiler makes of the kernels for real GPUs."""

import re

import pytest
import torch

from funcpar.errors import ArgumentError
from funcpar.ops.backends import use
from funcpar.triton_kernels import dropout, gelu, relu
from funcpar.triton_kernels.aot import Compiler
from funcpar.triton_kernels.interpreter import interpret

OPS = pytest.mark.parametrize("name", ["bias_gelu", "bias_dropout_add", "add_relu"])
READ_TWO_MATRICES = "bias_gelu_backward", "bias_dropout_add_forward", "add_relu_forward"


@OPS
@pytest.mark.parametrize(
    ("target", "dtype", "approximate"),
    [
        ("sm_80", torch.float32, "none"),
        ("sm_90", torch.bfloat16, "tanh"),
        ("sm_100", torch.float32, "tanh"),
        ("gfx942", torch.float16, "tanh"),
    ],
    ids=str,
)
def test_no_spills_and_128_bit_accesses(step, name, target, dtype, approximate):
    compiler = Compiler(target, every_tile=target == ("gfx942" if name == "add_relu" else "sm_90"))
    with use(compiler):
        step(name, (64, 1024), dtype, approximate=approximate)
    names = {kernel.name for kernel in compiler.compiled} - {"sum_partials"}
    assert names == {f"{name}_forward", f"{name}_backward"}
    for kernel in compiler.compiled:
        assert kernel.spilled_bytes == 0
        assert 0 < kernel.registers <= 128
        if kernel.name != "sum_partials":
            threads = kernel.tile.warps * compiler.target.warp_size
            per_matrix = kernel.tile.rows * kernel.tile.cols // threads * dtype.itemsize // 16
            matrices = 2 if kernel.name in READ_TWO_MATRICES else 1
            assert kernel.loads[128] >= matrices * per_matrix > 0
            assert kernel.stores[128] >= per_matrix


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def offset_bits(kernel):
    """The widths of the offsets that are added to tiles of pointers."""
    return set(re.findall(r"tt\.addptr .*, tensor<[\dx]+xi(\d+)>", kernel.code["ttir"]))


def test_offsets_are_64_bits_wide_only_when_they_must_be():
    compiler, bias = Compiler("sm_90"), meta(1024)
    small, large, far_apart = meta(64, 1024), meta(2**21 + 1, 1024), meta(64, 2**26)[:, :1024]
    gelu.forward(compiler, small, bias, small, "tanh", torch.float32)
    assert offset_bits(compiler.compiled.pop()) == {"32"}

    mask = dropout.KernelMask(meta(2, dtype=torch.int64), threshold=2**31, scale=2.0, stream=0)
    gelu.forward(compiler, far_apart, bias, small, "tanh", torch.float32)
    gelu.backward(compiler, large, large, bias, large, bias, "tanh", torch.float32)
    dropout.forward(compiler, large, bias, large, large, mask, torch.float32)
    dropout.backward(compiler, large, large, bias, mask, torch.float32)
    row, bits = large.view(1, -1), meta(1, large.numel() // 8, dtype=torch.uint8)
    relu.forward(compiler, row, row, row, bits, torch.float32)
    relu.backward(compiler, row, bits, row, torch.float32)
    kernels = [kernel for kernel in compiler.compiled if kernel.name != "sum_partials"]
    assert [(offset_bits(kernel), kernel.spilled_bytes) for kernel in kernels] == [({"64"}, 0)] * 6


def test_float64_never_passes_through_float32():
    compiler, x, index = Compiler("sm_80"), meta(64, 64, dtype=torch.float64), meta(64, dtype=torch.int64)
    mask = dropout.KernelMask(index[:2], threshold=1, scale=1.1, stream=1, rows=index, cols=index)
    gelu.forward(compiler, x, x[0], x, "tanh", torch.float64)
    dropout.forward(compiler, x, None, None, x, mask, torch.float64)
    assert not any(re.search(r"[x ]f32\b", kernel.code["ttir"]) for kernel in compiler.compiled)
    assert "1.5957691216057308" in compiler.compiled[0].code["ttir"]


def test_the_hungriest_kernel_does_not_spill():
    compiler, x = Compiler("sm_90"), meta(64, 1024, dtype=torch.float64)
    gelu.backward(compiler, x, x, x[0], x, x[0], "none", torch.float64)
    assert compiler.compiled[0].spilled_bytes == 0


@OPS
def test_sizes_of_one_compile(step, name):
    # Triton turns an argument of 1 into a constant, which lacks a tensor's methods. The interpreter does not.
    with use(compiler := Compiler("sm_80")):
        step(name, (1, 1))
    assert len(compiler.compiled) == (2 if name == "add_relu" else 3)


def test_interpreting_leaves_triton_able_to_compile(step, tmp_path, monkeypatch):
    with use(interpret):
        step("bias_gelu", (2, 16))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    gelu.backward(
        compiler := Compiler("sm_80"),
        *[meta(2, 16)] * 2,
        meta(16),
        meta(2, 16),
        meta(16),
        "tanh",
        torch.float32,
    )
    assert "tt.reduce" in compiler.compiled[0].code["ttir"]


def test_unknown_target():
    with pytest.raises(ArgumentError, match="sm_90"):
        Compiler("h100")

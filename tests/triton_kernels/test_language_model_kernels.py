"""What the compiler makes of the kernels of `rms_norm`, `swiglu`, `rope` and `cross_entropy`, and what they
give at a GPU's tiles."""

import pytest
import torch
from torch.testing import assert_close

from funcpar import ops
from funcpar.ops import gated, layer_norm, loss, rotary
from funcpar.ops.backends import use
from funcpar.triton_kernels.aot import Compiler
from funcpar.triton_kernels.interpreter import Traffic
from tests.triton_kernels.test_aot import meta, offset_bits


def block(x, weight, table, target):
    """Uses each kernel, forward and backward, on `x [batch, length, heads, depth]`."""
    h, total = ops.rms_norm(x.flatten(2), weight, residual=x.flatten(2))
    h = layer_norm.layer_norm(h, weight, weight, 1e-5, h.dtype)
    heads = ops.rms_norm(h.view(x.shape).transpose(1, 2), None)
    q, k = ops.rope(heads, heads[:, ::2], table, table)
    k = rotary.SINGLE(
        k, table[None, None, :, :16], table[None, None, :, :16], 32, True, False, False, k.dtype
    )
    gate = gated.of_halves(q.transpose(1, 2).flatten(2), "gelu_tanh", True)
    logits = torch.cat([ops.swiglu(gate, k.transpose(1, 2).flatten(2)), total], -1)
    value = loss.loss_of(logits, target, -100, "mean", 0.1, 30.0)
    return value, *torch.autograd.grad(value, (x, weight))


def operands(shape, dtype):
    batch, length, heads, depth = shape
    x, weight = torch.randn(shape, dtype=dtype), torch.randn(heads * depth, dtype=dtype)
    table, target = torch.randn(length, depth, dtype=dtype), torch.randint(depth, (batch, length))
    return x.requires_grad_(), weight.requires_grad_(), table, target


@pytest.mark.parametrize(("target", "dtype"), [("sm_90", torch.bfloat16), ("gfx942", torch.float32)], ids=str)
def test_no_spills_and_128_bit_accesses(target, dtype):
    with use(compiler := Compiler(target)):
        block(*operands((1, 16, 32, 128), dtype))
    assert len({kernel.name for kernel in compiler.compiled}) == 10
    for kernel in compiler.compiled:
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.loads[128] > 0, kernel
        assert kernel.stores[128] > 0 or kernel.name in ("sum_partials", "cross_entropy_forward"), kernel


def test_a_gpus_tiles_give_the_formulas_results_and_stay_within_the_tensors():
    args = operands((1, 3, 6, 600), torch.float64)
    expected = block(*args)
    with use(Traffic()):
        assert_close(block(*args), expected)


def test_offsets_are_64_bits_wide_for_large_tensors():
    compiler, rows = Compiler("sm_90"), meta(2**21 + 1, 1024)
    heads, table = rows.view(1, -1, 8, 128).transpose(1, 2), meta(1, 1, len(rows), 128)
    target, summary = meta(len(rows), dtype=torch.int64), meta(4, len(rows), dtype=torch.float32)
    with use(compiler):
        rotary.SINGLE.run(heads, table, table, 128, False, False, False, rows.dtype)
        loss.FORWARD.run(rows, target, None)
        loss.BACKWARD.run(rows, target, summary, summary, None)
    assert [(offset_bits(kernel), kernel.spilled_bytes) for kernel in compiler.compiled] == [({"64"}, 0)] * 3


def test_sizes_of_one_compile():
    # Triton turns an argument of 1 into a constant, which lacks a tensor's methods.
    x, pair = torch.ones(1, 1, requires_grad=True), torch.ones(1, 1, 1, 2)
    with use(compiler := Compiler("sm_80")):
        y = ops.swiglu(ops.rms_norm(x, x[0]), x)
        ops.cross_entropy(y, torch.zeros(1, dtype=torch.int64)).backward()
        ops.rope(pair, pair, pair[0], pair[0])
    assert len(compiler.compiled) == 8

"""What the compiler makes of the kernels for experts, and what they give at a GPU's tiles."""

import pytest
import torch
from torch.testing import assert_close

from funcpar.ops.backends import use
from funcpar.ops.experts import layer
from funcpar.ops.experts.gates import ALONE, INTERLEAVED, Gate
from funcpar.ops.experts.layer import EXPERTS, experts
from funcpar.triton_kernels import routing
from funcpar.triton_kernels.aot import Compiler
from funcpar.triton_kernels.interpreter import Traffic, interpret
from tests.triton_kernels.test_aot import meta, offset_bits


def operands(ids, count, depth, width, dtype=torch.float32, parts=2):
    shapes = (
        (len(ids), depth),
        ids.shape,
        (count, parts * width, depth),
        (count, depth, width),
        (count, parts * width),
    )
    return [(torch.randn(shape, dtype=dtype) / 4).requires_grad_() for shape in shapes]


def both_passes(function, ids, tensors, gate):
    x, *rest = tensors
    y = function(x, ids, *rest, gate=gate)
    return y, *torch.autograd.grad(y, tensors, x.detach())


@pytest.mark.parametrize(("tokens", "choices", "count"), [(700, 3, 5), (150, 2, 300), (1, 1, 1)])
def test_the_sort_is_stable_and_puts_rows_without_an_expert_last(tokens, choices, count):
    ids = torch.randint(-1, count + 2, (choices, tokens)).T
    groups = routing.sort(interpret, ids, count)
    expected = ids.flatten().masked_fill(ids.flatten() < 0, count).clamp(max=count)
    assert groups.order.tolist() == expected.argsort(stable=True).tolist()
    assert groups.ends.tolist() == expected.bincount(minlength=count + 1).cumsum(0).tolist()


def test_a_gpus_tiles_give_the_references_results_and_read_only_the_chosen_experts():
    ids = torch.tensor([[2, 5]] * 66 + [[0, 2]] * 3)
    tensors, gate = operands(ids, 3, 66, 9), Gate("silu", INTERLEAVED, gate_max=0.5)
    with use(traffic := Traffic()):
        found = both_passes(experts, ids, tensors, gate)
    assert_close(found, both_passes(EXPERTS.reference, ids, tensors, gate))
    # The experts have one, no and two tiles of rows. For each, both passes read both matrices.
    assert traffic.loaded["matrices"] == 2 * 3 * (3 * 66 * 9) * 4


@pytest.mark.parametrize(
    ("target", "dtype", "gate", "shared_kib"),
    [
        ("sm_90", torch.bfloat16, Gate(), 99),
        ("gfx942", torch.float32, Gate("gelu", INTERLEAVED), 64),
    ],
    ids=["sm_90", "gfx942"],
)
def test_no_spills_and_no_atomics(target, dtype, gate, shared_kib):
    ids = torch.zeros(64, 8, dtype=torch.int64)
    with use(compiler := Compiler(target)):
        both_passes(experts, ids, operands(ids, 16, 256, 128, dtype, gate.parts), gate)
    assert len({kernel.name for kernel in compiler.compiled}) == 7
    for kernel in compiler.compiled:
        assert kernel.spilled_bytes == 0 and kernel.shared_bytes <= shared_kib * 1024, kernel
        assert "tt.atomic" not in kernel.code["ttir"]
        if target == "sm_90" and kernel.name.startswith("routed"):
            assert "wgmma" in kernel.code["ptx"]


def test_offsets_are_64_bits_wide_for_large_tensors():
    tokens, compiler = 2**18 + 1, Compiler("sm_90")
    ids, weights = meta(tokens, 8, dtype=torch.int64), meta(tokens, 8)
    args = meta(tokens, 1024), ids, weights, meta(8, 2048, 1024), meta(8, 1024, 1024), None, False, *Gate()
    with use(compiler):
        layer.BACKWARD.run(*layer.FORWARD.run(*args), *args)
    narrow = {kernel.name for kernel in compiler.compiled if "64" not in offset_bits(kernel)}
    assert narrow == {"count_rows", "place_rows"}
    assert not any(kernel.spilled_bytes for kernel in compiler.compiled)


def test_sizes_of_one_compile():
    # Triton turns an argument of 1 into a constant, which lacks a tensor's methods.
    ids, gate = torch.zeros(1, 1, dtype=torch.int32), Gate("relu_squared", ALONE)
    with use(compiler := Compiler("sm_80")):
        both_passes(experts, ids, operands(ids, 1, 1, 1, torch.bfloat16, gate.parts), gate)
    assert len({kernel.name for kernel in compiler.compiled}) == 7

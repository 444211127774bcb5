"""The kernel of `funcpar::uniform` at the tiles that a GPU uses, and what the compiler makes of it."""

import pytest
import torch

from funcpar import random
from funcpar.ops.backends import use
from funcpar.ops.uniform import uniform
from funcpar.triton_kernels.aot import Compiler
from funcpar.triton_kernels.interpreter import Traffic

KEY = random.key(3)
CASES = pytest.mark.parametrize(
    ("dtype", "placed"), [(dtype, placed) for dtype in (torch.float32, torch.float64) for placed in (0, 1)]
)


def draw(shape, dtype, placed):
    return uniform(KEY, shape, dtype, 2, *(3 * torch.arange(size) for size in shape if placed))


@CASES
def test_ragged_tiles_write_each_number_once(dtype, placed):
    with use(traffic := Traffic()):
        found = draw([9, 301], dtype, placed)
    assert torch.equal(found, draw([9, 301], dtype, placed))
    assert traffic.stored == {"out": found.nbytes}


@pytest.mark.parametrize(("dtype", "placed"), [(torch.float32, False), (torch.float64, True)])
def test_one_launch_with_no_spills_and_128_bit_stores(dtype, placed):
    with use(compiler := Compiler("sm_90")):
        draw([64, 1024], dtype, placed)
    (kernel,) = compiler.compiled
    assert kernel.spilled_bytes == 0
    assert set(kernel.stores) == {128}

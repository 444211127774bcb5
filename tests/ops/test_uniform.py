import pytest
import scipy.stats
import torch

from funcpar import random
from funcpar.core.philox import matrix_shape, philox
from funcpar.errors import ArgumentTypeError
from funcpar.ops.uniform import uniform

KEY = random.key(3)
BITS = {torch.float32: 24, torch.float64: 53}


@pytest.mark.parametrize("dtype", BITS, ids=str)
def test_numbers_are_uniform_in_every_bit(dtype):
    u = uniform(KEY, [100, 401], dtype, 0).flatten()
    assert u.dtype == dtype
    assert 0 <= u.min() <= u.max() < 1
    assert scipy.stats.kstest(u.numpy(), "uniform").pvalue > 1e-4
    bits = ((u.double() * 2 ** BITS[dtype]).long()[:, None] >> torch.arange(BITS[dtype])) & 1
    assert (bits.double().mean(0) - 0.5).abs().max() < 5 * 0.5 / 200


@pytest.mark.parametrize("dtype", BITS, ids=str)
@pytest.mark.parametrize("cols", [[3, 4, 5, 6], [0, 5, 6, 12]], ids=["run", "scattered"])
def test_a_piece_is_part_of_the_whole(dtype, cols):
    whole, rows, cols = (
        uniform(KEY, [2, 3, 13], dtype, 5).view(6, 13),
        torch.tensor([4, 1]),
        torch.tensor(cols),
    )
    assert torch.equal(uniform(KEY, [2, 4], dtype, 5, rows, cols), whole[rows][:, cols])
    assert torch.equal(uniform(KEY, [], dtype, 5), whole[0, 0])
    assert not (uniform(KEY, [6, 13], dtype, 6) == whole).any()


def test_empty():
    assert uniform(KEY, [3, 0], torch.float32, 0).shape == (3, 0)


def test_16_bit_dtypes_are_refused():
    with pytest.raises(ArgumentTypeError, match="float32 or float64"):
        uniform(KEY, [3], torch.bfloat16, 0)


@pytest.mark.parametrize("dtype", BITS, ids=str)
@pytest.mark.parametrize(
    ("size", "rows", "cols"),
    [([], None, None), ([2, 3, 13], None, None), ([2, 5], [2**33, 1], [0, 5, 6, 7, 2**32 + 1])],
    ids=["0-dim", "whole", "piece"],
)
def test_every_backend_draws_the_numbers_of_the_definition(dtype, size, rows, cols, device):
    def number(row, col):
        group, place = divmod(col, 16 // dtype.itemsize)
        words = philox((group, row >> 32, row % 2**32, 5), KEY.tolist())
        if dtype == torch.float32:
            return (words[place] >> 8) / 2**24
        return (words[2 * place] % 2**21 * 2**32 + words[2 * place + 1]) / 2**53

    n_rows, n_cols = matrix_shape(size)
    wanted = [number(row, col) for row in rows or range(n_rows) for col in cols or range(n_cols)]
    places = [index and torch.tensor(index, device=device) for index in (rows, cols)]
    assert uniform(KEY.to(device), size, dtype, 5, *places).flatten().tolist() == wanted

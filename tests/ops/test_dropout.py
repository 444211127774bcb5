import math

import pytest
import torch
from torch.func import grad, vjp, vmap
from torch.testing import assert_close

from funcpar import ops, random
from funcpar.core.philox import philox
from funcpar.ops import dropout

KEY = random.key(2**40 + 11)


def kept(shape, p=0.5, stream=0, rows=None, cols=None, key=KEY, device="cpu"):
    rows, cols = (None if index is None else torch.tensor(index, device=device) for index in (rows, cols))
    ones = torch.ones(shape, device=device)
    return (
        torch.ops.funcpar.bias_dropout_add(ones, None, None, key.to(device), p, stream, rows, cols).cpu() != 0
    )


def number(stream, row, col):
    """What one element compares with `p * 2**32`, from the definition, in Python's integers."""
    word = philox((col // 8, row >> 32, row % 2**32, stream), KEY.tolist())[col % 8 // 2]
    return word if col % 2 else word >> 16 | word % 2**16 << 16


@pytest.mark.parametrize(
    ("rows", "cols"),
    [
        (None, None),
        ([9, 2**32 + 9, 0, 2**40], None),
        (None, list(range(13, 32))),
        ([3, 1, 4, 1], [*range(5, 11), *range(21, 27), 40, 47, 48, 99, 2**31, 2**33, 2**33 + 1]),
    ],
)
def test_mask_follows_the_definition(device, rows, cols):
    stream = 2**31 - 1
    wanted = [[number(stream, r, c) >= 0.6 * 2**32 for c in cols or range(19)] for r in rows or range(4)]
    assert kept((2, 2, 19), 0.6, stream, rows, cols, device=device).view(4, 19).tolist() == wanted


@pytest.mark.parametrize("col", [2, 5])
def test_p_is_resolved_to_32_bits(device, col):
    edge = number(0, 0, col)
    assert kept((8,), edge / 2**32, device=device)[col]
    assert not kept((8,), (edge + 1) / 2**32, device=device)[col]


def test_backward_of_a_piece_uses_its_part_of_the_mask(device):
    rows, cols = torch.tensor([4, 0, 5], device=device), torch.tensor([3, 4, 9, 17], device=device)
    wanted = 2.0 * kept((6, 20), stream=3).to(device)[rows][:, cols]
    args = torch.ones(3, 4, device=device), KEY.to(device), 0.5, 3, torch.float16, torch.float64, rows, cols
    assert_close(torch.ops.funcpar.bias_dropout_add_backward(*args), (wanted.half(), wanted.sum(0).double()))


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_elements_are_dropped_independently_at_rate_p(p):
    shape = 1024, 1024
    centred = (kept(shape, p).double() - (1 - p)) / math.sqrt(p * (1 - p))
    others = [centred.roll(shift, dim) for dim in (0, 1) for shift in (1, 2, 8)]
    others += [kept(shape, p, **change).double() - (1 - p) for change in ({"stream": 1}, {"key": KEY + 1})]
    # Each mean has a deviation of 1 / 1024.
    assert abs(centred.mean()) < 5 / 1024
    for other in others:
        assert abs((centred * other / other.std()).mean()) < 5 / 1024


@pytest.mark.parametrize(("p", "training", "factor"), [(0, True, 1), (1, True, 0), (0.5, False, 1)])
def test_nothing_left_to_chance(device, p, training, factor):
    x, bias, residual = (torch.randn(size, device=device, requires_grad=True) for size in ((3, 9), 9, (3, 9)))
    state = torch.get_rng_state()
    y = ops.bias_dropout_add(x, bias, residual, p, training=training)
    assert torch.equal(torch.get_rng_state(), state)
    wanted = residual + (x + bias) * factor
    assert_close(y, wanted)
    assert_close(*(torch.autograd.grad(out, (x, bias, residual), x) for out in (y, wanted)))


def drop(x, key=None):
    return ops.bias_dropout_add(x, None, torch.zeros_like(x), 0.5, key=key)


@pytest.mark.parametrize("compiled", [False, True])
def test_without_a_key_the_generator_decides(compiled):
    fn = torch.compile(drop, fullgraph=True, backend="aot_eager") if compiled else drop
    x = torch.ones(128, requires_grad=True)
    torch.manual_seed(1)
    first, second = fn(x), fn(x)
    torch.manual_seed(1)
    assert torch.equal(fn(x), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_compile_follows_a_changing_p():
    def fn(x, p):
        return ops.bias_dropout_add(x, None, x, p, key=KEY)

    x, compiled = torch.ones(64), torch.compile(fn, fullgraph=True, backend="aot_eager")
    for p in 0.1, 0.5, 0.7:
        assert torch.equal(compiled(x, p), fn(x, p))


def distinct(masks):
    return len(masks.flatten(0, -2).unique(dim=0))


@pytest.mark.parametrize("key", [None, KEY], ids=["drawn", "given"])
@pytest.mark.parametrize(("randomness", "count"), [("same", 1), ("different", 3)])
def test_vmap_honours_its_randomness_flag(key, randomness, count):
    x = torch.ones(3, 128)
    assert distinct(vmap(lambda x: drop(x, key), randomness=randomness)(x)) == count
    assert distinct(vmap(lambda _: drop(x[0], key), randomness=randomness)(x)) == count
    nested = vmap(vmap(lambda x: drop(x, key), randomness=randomness), randomness="different")
    assert distinct(nested(torch.ones(2, 3, 128))) == 2 * count

    def loss(x):
        y = drop(x, key)
        return y.sum(), y

    gradients, y = vmap(grad(loss, has_aux=True), randomness=randomness)(x)
    assert distinct(y) == count
    assert torch.equal(gradients, y)


def test_vmap_refuses_to_draw_a_key_by_default():
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(drop)(torch.ones(3, 8))


@pytest.mark.parametrize("randomness", ["error", "same", "different"])
def test_vmap_over_keys_matches_a_loop(randomness):
    keys, x = random.split(KEY, 3), torch.randn(3, 2, 20)
    assert_close(
        vmap(drop, randomness=randomness)(x, keys), torch.stack([drop(*pair) for pair in zip(x, keys)])
    )
    assert vmap(drop, randomness=randomness)(x[:0], keys[:0]).shape == (0, 2, 20)


def test_a_vmap_around_backward_alone_keeps_the_mask():
    y, pullback = vjp(lambda x: dropout.apply(x, None, None, KEY, 0.5, 4), torch.ones(64))
    assert torch.equal(vmap(pullback, randomness="different")(torch.ones(3, 64))[0], y.expand(3, 64))

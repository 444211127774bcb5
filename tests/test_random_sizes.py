"""Short random programs whose batch and length change from call to call, against eager float64.

benchmarks/random_programs.py runs hundreds of them.
"""

import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F

import funcpar
from funcpar import P
from tests.captures import counting
from tests.layouts import eager_to_split

GRIDS = [(2,), (3,), (4,), (2, 2), (2, 3)]
WIDTH = 6


def heads(x):
    return x.unflatten(-1, (2, WIDTH // 2)).transpose(1, 2)


# Each step takes `[batch, length, WIDTH]`, a weight, an index `[batch, length]` and a way to pin a layout.
def linear(x, w, ids, pin):
    return F.gelu(pin(x.reshape(-1, WIDTH)) @ w.T + w[0]).view(x.shape)


def length_first(x, w, ids, pin):
    rows = pin(x.transpose(0, 1).reshape(-1, WIDTH))
    return pin(rows.sin() @ w).view(x.shape[1], x.shape[0], WIDTH).transpose(0, 1)


def all_flat(x, w, ids, pin):
    return pin(pin(pin(x.flatten(0, 1)).flatten()).cos().view(-1, 3)).reshape(x.shape)


def swapped_sizes(x, w, ids, pin):
    return pin(x.reshape(x.shape[1], x.shape[0], WIDTH)).cumsum(0).reshape(x.shape)


def attention(x, w, ids, pin):
    causal = torch.arange(x.shape[1])[:, None] >= torch.arange(x.shape[1])
    q = pin(heads(x))
    return F.scaled_dot_product_attention(q, q.sin(), heads(x @ w), causal).transpose(1, 2).flatten(2)


def written_attention(x, w, ids, pin):
    q = pin(heads(x).flatten(0, 1))
    scores = pin(q @ q.mT / x.shape[1] ** 0.5).softmax(-1)
    return (scores @ q).unflatten(0, (-1, 2)).transpose(1, 2).flatten(2)


def shifted(x, w, ids, pin):
    return F.pad(pin(x[:, 1:] * x[:, :-1]), [0, 0, 1, 0], value=0.5)


def doubled(x, w, ids, pin):
    first, second = pin(torch.cat([x, x.cos()], 1)).chunk(2, 1)
    return first * second


def repeated(x, w, ids, pin):
    return pin(x.repeat(2, 1, 1)).sin().unflatten(0, (2, -1)).mean(0)


def statistics(x, w, ids, pin):
    return x - pin(x.mean(1, keepdim=True)) + x.var(0) - x.logsumexp((0, 1)) / x.numel() + x.amax(1)[:, None]


def norm(x, w, ids, pin):
    y = F.batch_norm(pin(x.mT), None, None, w[0], w[1], training=True).mT
    return F.layer_norm(y, (WIDTH,), w[2], w[3], 0.1)


def lookup(x, w, ids, pin):
    positions = (ids + torch.arange(x.shape[1])) % x.shape[1]
    return pin(F.embedding(ids, w)) + x.gather(1, positions[..., None].expand(x.shape)) + x[:, -1:]


def cross_entropy(x, w, ids, pin):
    return x * F.cross_entropy(pin(x.reshape(-1, WIDTH)), ids.flatten(), ignore_index=0, reduction="sum") / 9


def mutate(x, w, ids, pin):
    y = pin(x.clone())
    y[:, -1].mul_(3)
    y[1:] += x[:-1]
    return y


def convolve(x, w, ids, pin):
    return F.conv1d(pin(x.mT), w[:, :, None].expand(-1, -1, 3), padding=1).mT


STEPS = [linear, linear, length_first, all_flat, swapped_sizes, attention, written_attention, shifted]
STEPS += [doubled, repeated, statistics, norm, lookup, cross_entropy, mutate, convolve]


def random_spec(rng, ndim, axes):
    dims = [[] for _ in range(ndim)]
    for axis in rng.sample(axes, len(axes)):
        if rng.random() < 0.8:
            rng.choice(dims[:2] + dims).append(axis)
    return P(*[tuple(each) or None for each in dims])


def check_program(rng):
    """Returns how many captures and searches the calls have taken."""
    grid = dict(zip("ab", rng.choice(GRIDS)))
    axes, steps = list(grid), rng.choices(STEPS, k=rng.randint(1, 2))

    def loss(x, w, ids):
        pinned = []

        def pin(x):
            pinned.append(x.ndim)
            return funcpar.constrain(x, specs[x.ndim][len(pinned) % 3])

        for step in steps:
            x = step(pin(x), w, ids, pin)
        return (x * torch.arange(x.numel()).view(x.shape).sin()).sum() / math.sqrt(WIDTH), x

    specs = {
        ndim: [rng.choice([None, random_spec(rng, ndim, axes)]) for _ in range(3)] for ndim in range(1, 5)
    }
    takes_gradients = rng.random() < 0.5
    fn = torch.func.grad(loss, (0, 1), has_aux=True) if takes_gradients else loss
    mesh = funcpar.Mesh(hardware=eager_to_split(rng), **grid)
    in_specs = [rng.choice([None, random_spec(rng, ndim, axes)]) for ndim in (3, 2, 2)]
    donated = rng.choice([(), (0,), (0, 1)])

    def results(call, x, w, ids):
        if takes_gradients:
            return call(x.clone(), w.clone(), ids)
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        total, y = call(x, w, ids)
        return y, torch.autograd.grad(total, (x, w), materialize_grads=True)

    sizes = [(2, 3), *[(rng.randint(3, 8), rng.randint(4, 12)) for _ in range(6)], (2, 5)]
    microbatches = rng.choice([1, 2, 3])
    sharded = funcpar.shard(fn, mesh, in_specs=in_specs, donate_argnums=donated, microbatches=microbatches)
    with counting() as counts, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(captured again|each new size)")
        for batch, length in sizes:
            x = torch.randn(batch, length, WIDTH, dtype=torch.float64)
            args = x, torch.randn(WIDTH, WIDTH, dtype=torch.float64), torch.randint(WIDTH, (batch, length))
            torch.testing.assert_close(results(sharded, *args), results(fn, *args), rtol=1e-8, atol=1e-8)
    return counts.captures.call_count, counts.searches.call_count


@pytest.mark.parametrize("seed", range(2, 8))
def test_random_programs_give_eagers_numbers_at_every_size(seed):
    captures, _ = check_program(random.Random(seed))
    assert captures <= 3

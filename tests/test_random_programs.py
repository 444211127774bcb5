"""Short random programs with gradients, under random layouts on random meshes, against eager float64.

benchmarks/random_programs.py runs thousands of them.
"""

import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import funcpar
from tests.layouts import as_spec, axes_of, eager_to_split, random_dims

SIZES = [1, 2, 3, 4, 5, 6]
GRIDS = [(2,), (3,), (4,), (2, 2), (2, 3), (3, 2), (1, 2), (2, 2, 2)]


class Draw:
    """Picks an op's arguments. `input` adds an argument to the program, and returns a way to fetch it."""

    def __init__(self, rng):
        self.rng, self.args, self.generator = rng, [], torch.Generator().manual_seed(0)

    def input(self, *shape, below=None):
        x = torch.randn(shape, dtype=torch.float64, generator=self.generator)
        self.args.append(x if below is None else torch.randint(below, shape, generator=self.generator))
        return operator.itemgetter(len(self.args) - 1)

    def size(self):
        return self.rng.choice(SIZES)

    def dim(self, x):
        return self.rng.randrange(-x.ndim, x.ndim)


def pointwise(d, x):
    f = d.rng.choice(
        [torch.sin, torch.tanh, F.gelu, F.silu, torch.neg, lambda x: 2 - x, lambda x: x / 3, F.softplus]
    )
    return lambda x, a: f(x)


def broadcast(d, x):
    other = d.input(*[d.rng.choice([1, size, size]) for size in x.shape[d.rng.randint(0, x.ndim) :]])
    f = d.rng.choice(
        [torch.add, torch.sub, torch.mul, lambda x, y: x / (2 + y.sin()), lambda x, y: x.where(y > 0, y)]
    )
    return lambda x, a: f(x, other(a))


def reduce(d, x):
    dims, keep = sorted({d.dim(x) % x.ndim for _ in range(2)}), d.rng.random() < 0.5
    f = d.rng.choice(
        [torch.sum, torch.mean, torch.logsumexp, lambda *a, **k: torch.var(*a, correction=0, **k)]
    )
    return lambda x, a: f(x, dims, keepdim=keep)


def pick(d, x):
    """Noise keeps ties away, where rounding would choose another entry."""
    dim, noise = d.dim(x), d.input(*x.shape)
    f = d.rng.choice(
        [
            torch.amax,
            lambda x, i: x.min(i).values,
            lambda x, i: x.sort(i).values,
            lambda x, i: x.topk(1, i).values,
        ]
    )
    return lambda x, a: f(x + noise(a), dim)


def along(d, x):
    dim = d.dim(x)
    f = d.rng.choice(
        [torch.softmax, torch.log_softmax, torch.cumsum, lambda x, i: x.flip(i), lambda x, i: x.roll(1, i)]
    )
    return lambda x, a: f(x, dim)


def reshape(d, x):
    rest, shape = x.numel(), []
    for _ in range(d.rng.randint(0, 2)):
        shape.append(d.rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= shape[-1]
    return lambda x, a: x.reshape(*shape, rest)


def permute(d, x):
    order = d.rng.sample(range(x.ndim), x.ndim)
    return lambda x, a: x.permute(order)


def cut(d, x):
    dim = d.dim(x)
    start, parts = d.rng.randrange(x.shape[dim]), d.rng.randint(1, 3)
    return d.rng.choice(
        [
            lambda x, a: x.narrow(dim, start, x.shape[dim] - start),
            lambda x, a: x.select(dim, start),
            lambda x, a: torch.cat([part * (i + 1) for i, part in enumerate(x.chunk(parts, dim))][::-1], dim),
            lambda x, a: torch.stack([x, x.cos()], dim),
            lambda x, a: F.pad(x, [start, 1], value=parts - 1.0),
            lambda x, a: x.expand(parts, *x.shape),
            lambda x, a: x.repeat_interleave(parts, dim),
        ]
    )


def mutate(d, x):
    dim = d.dim(x)

    def op(x, a):
        y = x.clone()
        y.select(dim, -1).mul_(3).add_(x.sum())
        return y

    return op


def linear(d, x):
    width = d.size()
    w, b, f = d.input(width, x.shape[-1]), d.input(width), d.rng.choice([F.gelu, lambda x: x])
    return lambda x, a: f(F.linear(x, w(a), b(a)))


def product(d, x):
    other = d.input(*x.shape[:-2], x.shape[-1], d.size())
    return d.rng.choice([lambda x, a: x @ other(a), lambda x, a: torch.einsum("...i,...j->ij", x, x)])


def norm(d, x):
    w, b = d.input(x.shape[-1]), d.input(x.shape[-1])
    return d.rng.choice(
        [
            lambda x, a: F.layer_norm(x, x.shape[-1:], w(a), b(a), 0.1),
            lambda x, a: F.rms_norm(x, x.shape[-1:], w(a), 0.1),
        ]
    )


def lookup(d, x):
    dim, count = d.dim(x) % x.ndim, d.size()
    index, full = d.input(count, below=x.shape[dim]), d.input(*x.shape, below=x.shape[dim])
    return d.rng.choice(
        [
            lambda x, a: x.index_select(dim, index(a)),
            lambda x, a: x[(slice(None),) * dim + (index(a) - x.shape[dim],)],
            lambda x, a: x.gather(dim, full(a)),
            lambda x, a: x.scatter_add(dim, full(a), x.sin()),
            lambda x, a: F.embedding(index(a), x.movedim(dim, 0).reshape(x.shape[dim], -1), padding_idx=0),
        ]
    )


def cross_entropy(d, x):
    target = d.input(x.numel() // x.shape[-1], below=x.shape[-1])
    reduction = d.rng.choice(["none", "sum", "mean"])
    return lambda x, a: F.cross_entropy(x.reshape(-1, x.shape[-1]), target(a), reduction=reduction)


def convolve(d, x):
    channels = x.shape[-2] if x.ndim > 1 else 1
    groups = d.rng.choice([1, channels])
    w, b = d.input(2 * groups, channels // groups, 3), d.input(2 * groups)
    return lambda x, a: F.conv1d(x.reshape(-1, channels, x.shape[-1]), w(a), b(a), padding=1, groups=groups)


OPS = [pointwise, broadcast, reduce, pick, along, reshape, reshape, permute, cut, mutate]
OPS += [linear, product, norm, lookup, cross_entropy, convolve]


def check_later_backward(loss, mesh, args, options):
    args = [arg.clone().requires_grad_(arg.is_floating_point()) for arg in args]
    leaves, found = [arg for arg in args if arg.requires_grad], []
    for function in funcpar.shard(loss, mesh, **options), loss:
        value = function(*args)
        gradients = value.requires_grad and torch.autograd.grad(-0.3 * value, leaves, materialize_grads=True)
        found.append((value, gradients))
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


def check_program(rng):
    grid, d, steps = rng.choice(GRIDS), Draw(rng), []

    def spec(shape, chance):
        if rng.random() > chance:
            return None
        free = [axis for axis in range(len(grid)) if rng.random() < 0.15]
        dims = random_dims(rng, shape, grid, [axis for axis in range(len(grid)) if axis not in free])
        return as_spec(dims, ["abc"[axis] for axis in free])

    x = d.input(*(d.size() for _ in range(rng.randint(1, 3))))(d.args)
    for _ in range(rng.randint(1, 5 - len(grid))):
        if x.ndim == 0 or x.ndim > 4 or x.numel() > 1000:
            break
        op = rng.choice(OPS)(d, x)
        x = op(x, d.args)
        steps.append((op, spec(x.shape, 0.5)))

    def loss(*args):
        x = args[0]
        for op, pin in steps:
            x = funcpar.constrain(op(x, args), pin)
        return (x * torch.arange(1, x.numel() + 1).view(x.shape) / math.sqrt(x.numel())).sum(), x

    floats = tuple(i for i, arg in enumerate(d.args) if arg.is_floating_point())
    mesh = funcpar.Mesh(hardware=eager_to_split(rng), **axes_of(grid))
    in_specs, out_specs = [spec(arg.shape, 0.8) for arg in d.args], (None, spec(x.shape, 0.5))
    donated = [i for i in range(len(d.args)) if rng.random() < 0.5]
    options = {"in_specs": in_specs, "microbatches": rng.choice([1, 1, 2, 2, 3, 4, 7])}
    if rng.random() < 0.25:
        return check_later_backward(lambda *args: loss(*args)[0], mesh, d.args, options)

    fn = torch.func.grad(loss, floats, has_aux=True)
    sharded = funcpar.shard(fn, mesh, out_specs=out_specs, donate_argnums=donated, **options)
    given = [arg.clone() for arg in d.args]
    torch.testing.assert_close(sharded(*given), fn(*d.args), rtol=1e-9, atol=1e-9)
    assert all(i in donated or torch.equal(given[i], arg) for i, arg in enumerate(d.args))


@pytest.mark.parametrize("part", range(4))
def test_random_programs_give_eagers_numbers(part):
    examples = settings(max_examples=25)
    seed(part)(examples(given(st.randoms(use_true_random=True))(check_program)))()


def test_an_expanded_slice_is_not_overwritten_though_it_is_as_large_as_its_base():
    """In this program a rank gathers 4 elements, takes 2 of them, and expands those to 2 x 2."""
    check_program(random.Random(4590))

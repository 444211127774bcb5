"""Random layouts, and what they mean, written without the package's own arithmetic."""

import itertools

import torch

from funcpar import Hardware, Mesh, P, Strided
from funcpar.core.layout import Split

NAMES = "abc"


def chunks(x, parts, dim):
    found = list(torch.chunk(x, parts, dim)) if x.shape[dim] else []
    return found + [x.narrow(dim, 0, 0)] * (parts - len(found))


def piece_of(x, dims, grid, coordinate):
    """Raises RuntimeError if a split's factors do not divide what it meets."""
    for dim, splits in enumerate(dims):
        for axis, outer, inner in splits:
            viewed = x.unflatten(dim, (outer, x.shape[dim] // (outer * inner), inner))
            x = chunks(viewed, grid[axis], dim + 1)[coordinate[axis]].flatten(dim, dim + 2)
    return x


def everywhere(grid):
    return list(itertools.product(*map(range, grid)))


def random_dims(rng, shape, grid, axes=None):
    """Splits for each dimension, over some of the axes in any order, often strided."""
    dims = [() for _ in shape]
    axes = list(range(len(grid)) if axes is None else axes)
    for axis in rng.sample(axes, len(axes)) if shape else ():
        dim = rng.randrange(len(shape))
        split = Split(axis, *rng.choice([(1, 1), (1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (2, 2), (1, 3)]))
        trial = [*dims[:dim], (*dims[dim], split), *dims[dim + 1 :]]
        try:
            for at in everywhere(grid):
                piece_of(torch.empty(shape, device="meta"), trial, grid, at)
        except RuntimeError:
            trial[dim] = (*dims[dim], Split(axis))
        if rng.random() < 0.8:
            dims = trial
    return dims


def as_spec(dims, free=()):
    return P(*(tuple(Strided(NAMES[a], o, i) for a, o, i in splits) for splits in dims), free=free)


def axes_of(grid):
    return dict(zip(NAMES, grid))


def eager_to_split(rng):
    """Hardware with links so fast that splitting pays even for tiny tensors, so plans are worth checking."""
    changes = dict(launch=1e-15, link_bandwidth=rng.choice([1e9, 1e12]))
    changes["link_latency"] = rng.choice([1e-15, 1e-9])  # the longer one makes buckets
    return Hardware(**vars(Mesh(a=1).hardware) | changes)

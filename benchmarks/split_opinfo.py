"""Runs PyTorch's own samples on split tensors, outside any sharded call, and compares with plain ones.

    python benchmarks/split_opinfo.py --mesh 2,2 --samples 4

Each tensor of a sample gets a seeded layout, which may be uneven, empty or strided, or it stays plain. The
results, the gradients and the outcome of the in-place variant must be those of one device.
"""

import argparse
import itertools
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import funcpar
from funcpar._torch.pytree import tree_leaves, tree_map_only
from tests.ranks import run_on_ranks
from tests.runtime.split_tensors import assert_same, split_at_random

UNCOMPARABLE = (
    "empty",
    "resize",
    "as_strided",
    "sparse",
    "to_sparse",
    "jiterator",
    "pca_lowrank",
    "svd_lowrank",
)
"""Entries whose results show uninitialised memory or a sample's own storage, or are not dense or unique."""


def outcome(function: Callable[..., Any], call: Any, is_in_place: bool) -> tuple[Any, ...]:
    """Calls the function, and returns its results, its tensor arguments afterwards, and their gradients."""
    torch.manual_seed(0)
    x, args, kwargs = call
    results = function(x, *args, **kwargs)
    tensors = [each for each in tree_leaves(call) if isinstance(each, Tensor)]
    tracked = [each for each in tree_leaves(results) if isinstance(each, Tensor) and each.requires_grad]
    if tracked and not is_in_place:
        weights = [torch.linspace(1, 2, each.numel()).view(each.shape) for each in tracked]
        torch.stack([(each * w).real.double().sum() for each, w in zip(tracked, weights)]).sum().backward()
    return results, tensors, [each.grad for each in tensors]


def compare(
    function: Callable[..., Any], sample: Any, mesh: funcpar.Mesh, seed: str, is_in_place: bool
) -> str:
    """Runs a sample on plain and on split tensors, and returns "passed" or what went wrong."""
    rng, count = random.Random(seed), itertools.count()

    def plain(x: Tensor) -> Tensor:
        return x.detach().clone().requires_grad_(x.requires_grad and not is_in_place)

    def placed(x: Tensor) -> Tensor:
        stays_plain = rng.random() < (0.3 if next(count) else 0.1)
        return plain(x) if stays_plain else split_at_random(plain(x), mesh, rng)

    call = sample.input, sample.args, sample.kwargs
    try:
        expected = outcome(function, tree_map_only(Tensor, plain, call), is_in_place)
    except Exception:
        return "fails on one device"
    try:
        found = outcome(function, tree_map_only(Tensor, placed, call), is_in_place)
        assert_same(found, expected, rtol=1e-4, atol=1e-4)
    except funcpar.Error as error:
        return f"refused: {error}"
    except Exception as error:
        return f"mismatch: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "passed"


def sweep(grid: list[int], samples: int, dtype: torch.dtype, names: list[str]) -> Counter[str]:
    """Compares some samples of each OpInfo entry on this rank, and counts the verdicts."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    mesh, counts = funcpar.Mesh(**dict(zip("abc", grid))), Counter[str]()
    for info in op_db:
        is_wanted = info.name in names if names else not any(word in info.name for word in UNCOMPARABLE)
        if not is_wanted or dtype not in info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        has_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        all_samples = list(info.sample_inputs("cpu", dtype, requires_grad=has_gradients))
        for index in random.Random(info.name).sample(range(len(all_samples)), min(samples, len(all_samples))):
            for function in filter(None, (info.op, info.inplace_variant)):
                is_in_place = function is not info.op
                name = f"{info.name}.{info.variant_test_name}[{index}]{'_' if is_in_place else ''}"
                verdict = compare(function, all_samples[index], mesh, name, is_in_place)
                counts[verdict.partition(":")[0]] += 1
                if ":" in verdict:
                    print(f"rank {dist.get_rank()}, {name}: {verdict}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", default="3", help="the sizes of the axes")
    parser.add_argument("--samples", type=int, default=4, help="for each entry")
    parser.add_argument("--dtype", default="float64")
    parser.add_argument("--only", nargs="*", default=[], help="names of entries")
    options = parser.parse_args()
    grid, dtype = list(map(int, options.mesh.split(","))), getattr(torch, options.dtype)
    ranks = int(torch.tensor(grid).prod())
    counts = run_on_ranks(ranks, sweep, grid, options.samples, dtype, options.only, timeout=3000, patience=60)
    print(dict(counts[0]))
    sys.exit(any(each["mismatch"] for each in counts))


if __name__ == "__main__":
    main()

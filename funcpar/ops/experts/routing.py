"""Sorts tokens to their experts where no kernel runs, and tells a rank which of the experts are its own."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar.core.kernel_time import MatmulShape
from funcpar.core.layout import Piece, chunk
from funcpar.errors import ArgumentError, ArgumentTypeError

CPU_BLOCK_ROWS = 512
"""The most rows that a formula takes at a time, so that no routing makes its temporaries large."""
_GPU_BLOCK_ROWS = 8192
_MOST_EXPERTS = 2047
"""A kernel's program holds a number for each expert in its registers."""
_MOST_ROWS = 2**30
_IMBALANCE = 1.1
"""No router is perfectly even. So where all else is equal, a split by width beats a split by experts."""


class ExpertBlock(NamedTuple):
    """Some of the tokens that have chosen one expert."""

    expert: int
    tokens: Tensor
    choices: Tensor
    """Which of each token's choices the expert is."""
    is_first: bool

    def rows_of(self, x: Tensor) -> Tensor:
        """Copies the block's rows out of `x [tokens, 1 or choices, C]`."""
        if x.shape[1] == 1:
            return x[:, 0].index_select(0, self.tokens)
        if x.is_contiguous():  # This is several times quicker than indexing with two tensors.
            return x.flatten(0, 1).index_select(0, self.tokens * x.shape[1] + self.choices)
        return x[self.tokens, self.choices]

    def write(self, out: Tensor, rows: Tensor) -> None:
        """Copies the block's rows into the contiguous `out [tokens, choices, C]`."""
        out.flatten(0, 1).index_copy_(0, self.tokens * out.shape[1] + self.choices, rows)

    def add_outer_products(self, totals: Tensor, left: Tensor, right: Tensor) -> None:
        """Adds `left.T @ right` to the expert's matrix in `totals`. Its first block overwrites that."""
        totals[self.expert].addmm_(left.T, right, beta=0 if self.is_first else 1)


def expert_blocks(ids: Tensor, n_experts: int, with_empty: bool = False) -> Iterator[ExpertBlock]:
    """Yields the blocks of each expert in turn. If `with_empty`, an expert without tokens has one too."""
    groups = torch.where((ids >= 0) & (ids < n_experts), ids, n_experts).flatten()
    counts = torch.bincount(groups, minlength=n_experts + 1).tolist()
    rows_by_group = groups.argsort(stable=True).split(counts)
    for expert in range(n_experts):
        if counts[expert] or with_empty:
            blocks = rows_by_group[expert].split(CPU_BLOCK_ROWS if ids.is_cpu else _GPU_BLOCK_ROWS)
            for number, rows in enumerate(blocks):
                yield ExpertBlock(expert, rows // ids.shape[1], rows % ids.shape[1], number == 0)


def kernels_accept(x: Tensor, ids: Tensor, n_experts: int) -> bool:
    """Says whether the Triton kernels can route these rows."""
    if x.dtype == torch.float64 or not 0 < n_experts <= _MOST_EXPERTS or not 0 < ids.numel() <= _MOST_ROWS:
        return False
    # Older cards have too little shared memory, and tensor cores that Triton does not use.
    return not x.is_cuda or torch.cuda.get_device_capability(x.device) >= (8, 0)


def check_ids(op: str, ids: Tensor, x: Tensor) -> None:
    """Raises unless `ids` is a matrix of integers with a row for each token of `x`."""
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"{op}: the experts' ids must be a tensor of int32 or int64.")
    if ids.ndim != 2 or ids.shape[0] != x.shape[0] or ids.device != x.device:
        raise ArgumentError(
            f"{op}: there are {x.shape[0]} tokens on {x.device}, so the experts' ids must be a matrix there "
            f"with a row for each, but they have shape {tuple(ids.shape)} and are on {ids.device}."
        )


def local_ids(matrices: Piece, ids: Tensor) -> Tensor:
    """Restates ids for a rank's piece of the experts' matrices. Those of other ranks then name no expert."""
    splits = matrices.layout.dims[0]
    if any(split.outer > 1 for split in splits):
        positions, is_local = matrices.locate(0, ids)
        return torch.where(is_local, positions, -1)
    first, length = 0, matrices.whole[0]
    for axis, _, inner in splits:
        start, count = chunk(length // inner, matrices.grid[axis], matrices.coordinate[axis])
        first, length = first + start * inner, count * inner
    return ids - first if first else ids


def mean_rows(sizes: Any) -> float:
    """Returns how many choices name one of a rank's experts, if all experts are chosen equally often.

    `sizes` is the `funcpar.rules.notation.Sizes` of a rule with `t` tokens, `k` choices and `e` experts.
    """
    return sizes["t"] * sizes["k"] * sizes.share("e")


def grouped_shape(sizes: Any, columns: int, depth: int) -> MatmulShape:
    """Returns the shape of a kernel that multiplies each of a rank's experts by the rows that chose it."""
    experts = max(sizes["e"], 1)
    return MatmulShape(busiest_rows(sizes) / experts, columns, depth, batch=experts)


def busiest_rows(sizes: Any) -> float:
    """Returns how many rows a plan's time assumes for the rank that gets the most."""
    return min(_IMBALANCE * mean_rows(sizes), sizes["t"] * sizes["k"])

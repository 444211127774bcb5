"""Tells an op which rows and columns of the whole tensor a rank holds, so that all layouts agree."""

import functools
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.inductor import untraced
from funcpar.core.layout import Piece


@functools.lru_cache(maxsize=64)
@untraced()
def global_indices(piece: Piece, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """Returns the indices in the whole tensor of a piece's rows and of its columns; None where unsplit."""
    *leading_splits, last_splits = piece.layout.dims
    # They are computed on the CPU, because the mock card computes in a dispatch mode, which `untraced` hides.
    cpu = torch.device("cpu")
    rows = cols = None
    if any(leading_splits):
        rows = torch.zeros(1, dtype=torch.int64, device=cpu)
        for dim, size in enumerate(piece.whole[:-1]):
            rows = (rows[:, None] * size + piece.indices(dim, cpu)).flatten()
        rows = rows.to(device, non_blocking=True)
    if last_splits:
        cols = piece.indices(len(leading_splits), cpu).to(device, non_blocking=True)
    return rows, cols


@functools.lru_cache(maxsize=64)
@untraced()
def positions_of(piece: Piece, dim: int, device: torch.device) -> Tensor:
    """Returns the indices that a piece has along one dimension of the whole tensor."""
    return piece.indices(dim, torch.device("cpu")).to(device, non_blocking=True)


@functools.lru_cache(maxsize=64)
@untraced()
def runs_of(piece: Piece, dim: int) -> list[range]:
    """Returns those indices as runs of consecutive ones."""
    indices = piece.indices(dim, torch.device("cpu"))
    ends = (indices.diff() > 1).nonzero().flatten() + 1
    return [range(int(run[0]), int(run[-1]) + 1) for run in indices.tensor_split(ends) if len(run)]


def random_op_rule(signature: str, **fields: Any) -> dict[str, Any]:
    """Returns the fields of a sharding rule for an op whose last two arguments are `rows` and `cols`."""

    def signature_unless_indexed(call: Any) -> str | None:
        """A call that names its own rows or columns has no signature, and so runs replicated."""
        return None if call.rows or call.cols else signature

    return dict(signature=signature_unless_indexed, local=_run_on_piece, **fields)


def _run_on_piece(site: Any, *args: Any) -> Any:
    """Runs the op on one rank, with the rows and columns of that rank's piece of the first result."""
    *leading_args, _rows, _cols = args
    return site.call.op(*leading_args, *global_indices(site.out, args[0].device))

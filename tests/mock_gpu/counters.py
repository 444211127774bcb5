"""Reads what the mock card has counted in this process. Subtract two readings to count a step."""

import ctypes
import functools
import os
from collections import Counter
from dataclasses import dataclass

import torch

# In the order of nccl.c.
_KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "send")
_DTYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
)


def on_mock() -> bool:
    return "MOCK_GPU" in os.environ


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ["MOCK_GPU"])


@dataclass(frozen=True)
class Counts:
    launches: int
    """Kernels, fills, and copies within the card."""
    syncs: int
    """Times that the host would wait for the card."""
    pageable_copies: int
    """Copies between the card and memory that is not pinned, which hold the host up."""
    collectives: int
    elements: Counter[tuple[str, torch.dtype]]
    """The counts that NCCL was given, by collective and dtype. A gather's or scatter's is one share."""

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(**{name: value - getattr(earlier, name) for name, value in vars(self).items()})


def read() -> Counts:
    names = ("launches", "syncs", "pageable_copies", "collectives")
    totals = {name: ctypes.c_long.in_dll(library(), f"mock_{name}").value for name in names}
    table = (ctypes.c_long * len(_DTYPES) * len(_KINDS)).in_dll(library(), "mock_elements")
    elements = Counter(
        {(kind, dtype): n for kind, row in zip(_KINDS, table) for dtype, n in zip(_DTYPES, row)}
    )
    return Counts(**totals, elements=+elements)

"""Philox4x32 as a device function, with the counters of `funcpar.core.philox`."""

from typing import Any

import triton
import triton.language as tl

from funcpar.core import philox as _philox

ROUNDS = tl.constexpr(_philox.ROUNDS)
MULTIPLIER_0, MULTIPLIER_1 = map(tl.constexpr, _philox.MULTIPLIERS)
KEY_STEP_0, KEY_STEP_1 = map(tl.constexpr, _philox.KEY_STEPS)


@triton.jit
def load_key(key: tl.tensor) -> Any:
    """Reads the two words of a contiguous key."""
    return tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)


@triton.jit
def draw(k0: tl.tensor, k1: tl.tensor, stream: tl.tensor, rows: tl.tensor, groups: tl.tensor) -> Any:
    """Returns four uint32 tiles of words, for a column vector of rows and a row vector of column groups."""
    c0 = groups.to(tl.uint32)
    c1 = (rows.to(tl.int64) >> 32).to(tl.uint32)
    c2 = rows.to(tl.uint32)
    c3 = stream.to(tl.uint32)
    for _ in tl.static_range(ROUNDS):
        p0 = c0.to(tl.uint64) * MULTIPLIER_0
        p2 = c2.to(tl.uint64) * MULTIPLIER_1
        c0 = (p2 >> 32).to(tl.uint32) ^ c1 ^ k0
        c2 = (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1 = p2.to(tl.uint32)
        c3 = p0.to(tl.uint32)
        k0 += KEY_STEP_0
        k1 += KEY_STEP_1
    return c0, c1, c2, c3

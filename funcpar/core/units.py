"""Reads and shows amounts of bytes, seconds and operations, with their units."""

import math
import numbers
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from funcpar.errors import ArgumentError

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= dict.fromkeys([_prefix, f"{_prefix}b"], 1000**_power)
    _UNITS |= dict.fromkeys([f"{_prefix}i", f"{_prefix}ib"], 1024**_power)


def parse_bytes(size: Any, subject: str) -> int:
    """Returns the bytes in a number, or in text such as `"80GB"` (powers of 1,000) or `"80 GiB"` (of 1,024).

    The B may be left out, as in `"80G"` and `"80Gi"`. `subject` names the value in any error.
    """
    count: Any = size
    if isinstance(size, str):
        match = re.fullmatch(r"\s*([0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?|\.[0-9]+)\s*([a-z]*)\s*", size.lower())
        if match is None or match[2] not in _UNITS:
            unread = f"the unit {size.strip()[-len(match[2]) :]!r}" if match else "it"
            raise ArgumentError(
                f"{subject} is {size!r}, and funcpar cannot read {unread}. Write a number and one of B, kB, "
                "MB, GB, TB, KiB, MiB, GiB and TiB, with or without the B, as in '80GiB' or '80Gi'."
            )
        count = int(Decimal(match[1]) * _UNITS[match[2]])
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 1 <= float(count) < math.inf:
        raise ArgumentError(
            f"{subject} is {size!r}, but must be a positive number of bytes, or text such as '80GiB'."
        )
    return int(float(count))


def scaled(value: float, units: Sequence[str], step: int) -> str:
    """Shows a value in the largest unit that it reaches. Each unit is `step` times the one before."""
    power = 0
    while power < len(units) - 1 and value >= step ** (power + 1):
        power += 1
    value /= step**power
    return f"{value:.0f} {units[power]}" if value >= 100 else f"{value:.3g} {units[power]}"


def show_bytes(count: float) -> str:
    return scaled(count, ["B", "KiB", "MiB", "GiB", "TiB"], 1024)


def show_seconds(seconds: float) -> str:
    return scaled(seconds * 1e6, ["us", "ms", "s"], 1000)


def show_flops(count: float) -> str:
    return scaled(count, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"], 1000)

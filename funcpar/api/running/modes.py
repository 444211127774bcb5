"""The settings of PyTorch under which a rank's program runs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from funcpar.lower import drawing_from
from funcpar.ops.value_check import ValueCheck
from funcpar.runtime.ranks import Key, Ranks
from funcpar.runtime.value_checks import CheckFailed


@contextlib.contextmanager
def program_modes(random_key: Key) -> Iterator[None]:
    """Turns autograd and autocast off, since the graph already holds the gradients and the casts. An op that
    can only draw from PyTorch's generator draws from the call's key."""
    with torch.no_grad(), _without_autocast("cpu"), _without_autocast("cuda"), drawing_from(random_key):
        yield


@contextlib.contextmanager
def checking_values(checks: Sequence[ValueCheck], ranks: Ranks, waits: bool = False) -> Iterator[None]:
    """Encloses the run of a program with these checks, and raises on every rank if one is known to have
    failed by its end. Only if it `waits` is that sure to be known on a GPU."""
    if not checks:
        yield
        return
    with contextlib.suppress(CheckFailed), ranks.checks.collecting(checks, waits):
        yield
    ranks.raise_failed_check()


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    if torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()

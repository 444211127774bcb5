"""The settings of PyTorch under which a rank's program runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from funcpar.lower import drawing_from
from funcpar.runtime.ranks import Key


@contextlib.contextmanager
def program_modes(random_key: Key) -> Iterator[None]:
    """Turns autograd and autocast off, since the graph already holds the gradients and the casts. An op that
    can only draw from PyTorch's generator draws from the call's key."""
    with torch.no_grad(), _without_autocast("cpu"), _without_autocast("cuda"), drawing_from(random_key):
        yield


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    if torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()

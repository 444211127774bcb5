"""The settings of PyTorch under which a rank's program runs."""

import contextlib
from collections.abc import Iterator

import torch

from funcpar.lower import drawing_from
from funcpar.runtime.ranks import Key


@contextlib.contextmanager
def program_modes(random_key: Key) -> Iterator[None]:
    """Turns autograd and autocast off, since the graph already holds the gradients and the casts. An op that
    can only draw from PyTorch's generator draws from the call's key."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(drawing_from(random_key))
        yield

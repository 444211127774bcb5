"""Holds the one `Agreement` and `Handshake` of the process group, which calls on all of its meshes share."""

import threading
import warnings
import weakref
from typing import Any

import torch.distributed as dist

from funcpar.runtime.agreement import Agreement
from funcpar.runtime.connections import Connections
from funcpar.runtime.handshake import Handshake

_PATIENCE_SECONDS = 30.0
"""How long rank 0 waits for the others to make a call too, before it warns."""

_agreements: weakref.WeakKeyDictionary[dist.ProcessGroup, Agreement] = weakref.WeakKeyDictionary()
_handshakes: weakref.WeakKeyDictionary[dist.ProcessGroup, Handshake] = weakref.WeakKeyDictionary()


def world_agreement() -> Agreement:
    """Returns the agreement of the default process group.

    If that group takes no CPU tensors, the first call makes a gloo group. Whichever of funcpar's functions a
    rank calls, this comes first, so ranks that make different calls still meet here.
    """
    world = dist.group.WORLD
    assert world is not None
    if world not in _agreements:
        group: Any = world
        if "cpu:" not in dist.get_backend_config():
            from funcpar._torch.dtensor import world_timeout  # imports DTensor

            group = dist.new_group(timeout=world_timeout(), backend="gloo")
        _agreements[world] = Agreement(Connections(group))
    return _agreements[world]


def world_handshake() -> Handshake:
    """Returns the handshake of the default process group."""
    world = dist.group.WORLD
    assert world is not None
    if world not in _handshakes:
        _handshakes[world] = Handshake(world_agreement())
    return _handshakes[world]


def wait_for_all_ranks(activity: str, fix: str) -> None:
    """Starts a call that programs often make on rank 0 alone. Raises if another rank makes a different one.

    `if rank == 0: ...` is often followed by `dist.barrier()`, where the others hear nothing. Rank 0 cannot
    tell them from ranks that are only slow, whose call must not be lost. So it names the `fix` after a while,
    and goes on waiting until the process group's timeout.
    """
    if dist.get_world_size() == 1:
        return
    message = f"Rank 0 has waited {_PATIENCE_SECONDS:.0f} seconds for the other ranks. {fix}"
    reminder = threading.Timer(_PATIENCE_SECONDS, warnings.warn, [message])
    if dist.get_rank() == 0:
        reminder.start()
    try:
        world_agreement().pool(activity)
    finally:
        reminder.cancel()

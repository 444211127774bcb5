"""Holds the one `Agreement` and `Handshake` of the process group, which calls on all of its meshes share."""

import weakref
from typing import Any

import torch.distributed as dist

from funcpar.runtime.agreement import Agreement
from funcpar.runtime.connections import Connections
from funcpar.runtime.handshake import Handshake
from funcpar.runtime.long_waits import warning_of_long_wait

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
    """Starts a call that programs often make on rank 0 alone. Raises if the ranks' calls differ."""
    agreement = world_agreement()
    with warning_of_long_wait(agreement.connections, fix):
        agreement.pool(activity)

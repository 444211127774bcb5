"""The one agreement of a process group, which the calls on all of its meshes share."""

import weakref
from typing import Any

import torch.distributed as dist

from funcpar.runtime.agreement import Agreement
from funcpar.runtime.connections import Connections

_made: weakref.WeakKeyDictionary[dist.ProcessGroup, Agreement] = weakref.WeakKeyDictionary()


def world_agreement() -> Agreement:
    """If the world takes no CPU tensors, the first call makes a gloo group. That comes first in whichever
    call a rank makes, so ranks that make different calls still meet."""
    world = dist.group.WORLD
    assert world is not None
    if world not in _made:
        group: Any = world
        if "cpu:" not in dist.get_backend_config():
            from funcpar._torch.dtensor import world_timeout  # imports DTensor

            group = dist.new_group(timeout=world_timeout(), backend="gloo")
        _made[world] = Agreement(Connections(group))
    return _made[world]

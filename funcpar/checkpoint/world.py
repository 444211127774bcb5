"""Lets one piece of code save or load on all ranks, or in a process that is alone."""

import contextlib
import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from funcpar.runtime import wait_for_checks
from funcpar.runtime.matching_pieces import require_same_changes, require_same_tensors
from funcpar.runtime.world import world_agreement

T = TypeVar("T")


class World:
    """The ranks that take part in a save or a load.

    Args:
        activity: What every rank must be doing, such as "calling funcpar.save". Errors quote it.
        alone: Whether this process acts without the others, even if a process group is up.
    """

    def __init__(self, activity: str, alone: bool = False) -> None:
        self.size = dist.get_world_size() if dist.is_initialized() and not alone else 1
        self.rank = dist.get_rank() if self.size > 1 else 0
        self._activity = activity
        self._agreement = world_agreement() if self.size > 1 else None

    def whole_call(self) -> AbstractContextManager[None]:
        """Returns the block for the whole save or load. An error in it is raised on all ranks."""
        if self._agreement is None:
            return contextlib.nullcontext()
        return self._agreement.together(last_activity=None)

    def step(self) -> AbstractContextManager[None]:
        """Returns a block that no rank leaves before all have finished it. An error is raised on all."""
        if self._agreement is None:
            return contextlib.nullcontext()
        return self._agreement.together(self._activity)

    def share(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        return [value] if self._agreement is None else self._agreement.share(value)

    def gather_on_rank_0(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0. The others get an empty list, and unpickle nothing."""
        if self._agreement is None:
            return [value]
        pickles = self._agreement.share(pickle.dumps(value))
        return [pickle.loads(each) for each in pickles] if self.rank == 0 else []

    def check_pieces(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        """Raises unless the ranks' pieces of these named DTensors belong together."""
        wait_for_checks()  # Nothing that a GPU has computed after a failed check may be saved.
        if self._agreement is None:
            return
        # If an earlier step's plain tensors differed between the ranks, that must show before the save.
        self._agreement.gpu_checksums.wait()
        require_same_tensors(self._agreement, self._activity, "saves", tensors)
        require_same_changes(self._agreement, self._activity, tensors)

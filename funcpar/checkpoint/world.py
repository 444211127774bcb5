"""The ranks that take part in a save or a load: all of them, or this process alone."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from funcpar.runtime.origins import require_same, require_same_changes
from funcpar.runtime.world import world_agreement

T = TypeVar("T")


class World:
    """`activity`, such as "calling funcpar.save", is what every rank must be doing."""

    def __init__(self, activity: str, alone: bool = False) -> None:
        size = dist.get_world_size() if dist.is_initialized() and not alone else 1
        self.rank = dist.get_rank() if size > 1 else 0
        self._activity, self._agreement = activity, world_agreement() if size > 1 else None

    def call(self) -> AbstractContextManager[None]:
        """Goes around the whole save or load. An error in it is raised on all ranks."""
        return self._agreement.together(last_activity=None) if self._agreement else contextlib.nullcontext()

    def together(self) -> AbstractContextManager[None]:
        """No rank leaves the block before all have finished it, and an error in it is raised on all."""
        return self._agreement.together(self._activity) if self._agreement else contextlib.nullcontext()

    def share(self, value: T) -> list[T]:
        return [value] if self._agreement is None else self._agreement.share(value)

    def check_pieces(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        """Raises unless the ranks' pieces of these named DTensors belong together."""
        if self._agreement is not None:
            self._agreement.on_cards.wait()  # no verdict on an earlier step may come after the save
            require_same(self._agreement, self._activity, "saves", tensors)
            require_same_changes(self._agreement, self._activity, tensors)

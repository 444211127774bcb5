"""The ranks that take part in a save or a load: all of them, or this process alone."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch.distributed as dist

from funcpar.mesh import Mesh
from funcpar.runtime.distributed import real_ranks

T = TypeVar("T")


class World:
    def __init__(self, alone: bool = False) -> None:
        size = dist.get_world_size() if dist.is_initialized() and not alone else 1
        self.rank = dist.get_rank() if size > 1 else 0
        self._agreement = real_ranks(Mesh(ranks=size, device="cpu")).agreement if size > 1 else None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """No rank leaves the block before all have finished it, and an error in it is raised on all."""
        error = None
        try:
            yield
        except Exception as raised:
            if self._agreement is None:
                raise
            error = raised
        if self._agreement is not None:
            self._agreement.pool("saving or loading a checkpoint", error=error)

    def share(self, value: T) -> list[T]:
        return [value] if self._agreement is None else self._agreement.share(value)

"""Times operations on all of a mesh's ranks at once, since they may share caches and memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar.core.mesh import Mesh
from funcpar.runtime.communicator import communicator_of

_ROUNDS = 5


class ProbeSizes(NamedTuple):
    """The sizes of the timed operations. Each is large enough to outgrow the caches and the latencies."""

    matmul_side: int
    attention_length: int
    copy_bytes: int
    collective_bytes: int


_SIZES = {
    "cpu": ProbeSizes(1024, 512, 64 << 20, 16 << 20),
    "cuda": ProbeSizes(8192, 8192, 1 << 30, 256 << 20),
}


class Timer:
    """Gives every rank the same times, so that all take the same branches."""

    def __init__(self, mesh: Mesh) -> None:
        mesh.check_world()
        self.device, self.sizes = mesh.device, _SIZES[mesh.device.type]
        self._communicator = None if mesh.is_simulated else communicator_of(mesh)

    def share(self, value: Any) -> list[Any]:
        """Returns every real rank's value."""
        return [value] if self._communicator is None else self._communicator.agreement.share(value)

    def seconds(self, run: Callable[[], Any], repeats: int = 1) -> float:
        """Returns the median time of `run` on the slowest rank, after one round to warm up."""
        times = []
        self.share(None)  # so that all ranks start together
        for _ in range(1 + _ROUNDS):
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append((time.perf_counter() - start) / repeats)
        return max(self.share(statistics.median(times[1:])))

    def varied(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Makes a tensor of varied values, without random state. A GPU multiplies constants faster."""
        count = torch.Size(shape).numel()
        return torch.arange(count, dtype=torch.float32, device=self.device).sin_().to(dtype).view(shape)

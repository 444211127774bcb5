"""Describes one launch of a kernel as a value, chooses its tile, and runs it on a GPU."""

import copy
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.testing
from torch import Tensor

_TUNE_FROM = 2**20  # Below this many elements, the launch itself takes longer than any tile does.


class Tile(NamedTuple):
    """The block of a matrix that a program works on at a time. Kernels call it `TILE_ROWS` by `TILE_COLS`."""

    rows: int
    cols: int
    warps: int


@dataclass(frozen=True)
class KernelLaunch:
    """A kernel, its arguments by name, and the ways to tile it.

    `programs` gives the size of the grid, which is one-dimensional because the other dimensions end at
    65,535. `tiles` is the autotuning space, the default first. With more than one, the kernel must give the
    same bits for each, or replicas that tuned apart would drift, and it must be safe to run twice. `coarse`
    is a tile for the interpreter, whose time goes by the number of tiles and hardly by their size.
    """

    kernel: Any
    args: dict[str, Any]
    programs: Callable[[Tile], int]
    tiles: tuple[Tile, ...]
    coarse: Tile | None = None

    def keywords(self, tile: Tile) -> dict[str, Any]:
        """Returns all the keyword arguments of the kernel's call at this tile."""
        return {**self.args, "TILE_ROWS": tile.rows, "TILE_COLS": tile.cols, "num_warps": tile.warps}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: arg for name, arg in self.args.items() if isinstance(arg, Tensor)}


Runner = Callable[[KernelLaunch], None]
"""Does something with a launch: runs it on a GPU, interprets it, or only compiles it."""

_fastest: dict[Hashable, Tile] = {}
"""The tile that was measured to be fastest, for each kind of launch."""


class StartedLaunch(NamedTuple):
    """A launch that has begun, with the tile that was chosen and the kernel that Triton compiled for it."""

    launch: KernelLaunch
    tile: Tile
    compiled: Any

    def arguments(self) -> list[Any]:
        """Returns the kernel's arguments, in the order of its parameters."""
        keywords, parameters = self.launch.keywords(self.tile), self.launch.kernel.signature.parameters
        return [keywords.get(name, parameter.default) for name, parameter in parameters.items()]

    def call_again(self, stream: Any, arguments: list[Any]) -> tuple[Callable[..., None], list[Any]]:
        """Returns a function that starts this kernel again, with no hooks, and what to call it with.

        `stream` and `arguments` are only put in their places, so they may be placeholders.
        """
        compiled, launcher = self.compiled, self.compiled.run
        grid, no_hooks = (self.launch.programs(self.tile), 1, 1), (None, None, None)
        given = [*grid, stream, compiled.function, compiled.packed_metadata, *no_hooks, *arguments]
        extras = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")
        if any(getattr(compiled.metadata, name, None) for name in extras):
            return launcher, given
        # Without those, the launcher only rearranges its arguments for a C function, in an order that differs
        # between Triton's versions. A copy of it shows that order, and launches nothing.
        rearranged: list[Any] = []
        stand_in = copy.copy(launcher)
        stand_in.launch = lambda *args: rearranged.extend(args)
        stand_in(*given)
        return launcher.launch, rearranged


def run_on_gpu(launch: KernelLaunch) -> None:
    """Runs on the current stream of the tensors' device. The first large launch of a kind times its tiles."""
    start_on_gpu(launch)


def start_on_gpu(launch: KernelLaunch) -> StartedLaunch:
    """Runs the launch on a GPU, and returns what a caller needs in order to repeat it."""

    def start(tile: Tile) -> Any:
        return launch.kernel[(launch.programs(tile),)](**launch.keywords(tile))

    def milliseconds(tile: Tile) -> float:
        return triton.testing.do_bench(functools.partial(start, tile), warmup=2, rep=10, return_mode="median")

    first = next(arg for arg in launch.args.values() if isinstance(arg, Tensor))
    with torch.cuda.device(first.get_device()):
        # Timing waits for the device, which is an error while a CUDA graph is being captured.
        tile = choose_tile(launch, None if torch.cuda.is_current_stream_capturing() else milliseconds)
        return StartedLaunch(launch, tile, start(tile))


def choose_tile(launch: KernelLaunch, measure: Callable[[Tile], float] | None) -> Tile:
    """Returns the fastest tile, measured once for all launches of about this size, or else the default."""
    default = launch.tiles[0]
    size = launch.programs(default) * default.rows * default.cols
    if len(launch.tiles) == 1 or size < _TUNE_FROM:
        return default
    operands = tuple((name, tensor.dtype, tensor.device) for name, tensor in launch.tensors.items())
    constants = tuple(arg for name, arg in launch.args.items() if name.isupper())
    kind = launch.kernel.fn, launch.tiles, size.bit_length(), operands, constants
    if kind not in _fastest and measure:
        try:
            _fastest[kind] = min(launch.tiles, key=measure)
        except torch.OutOfMemoryError:  # Timing takes 256 MB to empty the L2 cache, which may not be free.
            _fastest[kind] = default
    return _fastest.get(kind, default)

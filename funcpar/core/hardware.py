"""Describes a device and the links between devices for the cost model, with presets for common ones."""

import difflib
import math
import os
from collections.abc import Callable
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any, ClassVar

import torch

from funcpar.core.files import PathLike, read_file, write_file
from funcpar.core.spec import listed
from funcpar.core.turns import without_turns
from funcpar.core.units import parse_bytes
from funcpar.errors import ArgumentError, FileError

_FILE_VERSION, _FILE_BYTES = 1, 1 << 20


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device's memory, speeds and links, in bytes, seconds and floating-point operations.

    Link bandwidths are per device and direction. `node_size` consecutive ranks share the faster link.
    """

    name: str
    memory: int
    flops_16: float
    flops_32: float
    flops_64: float
    memory_bandwidth: float
    launch: float
    """The seconds that each kernel takes beyond its arithmetic and its memory traffic."""
    node_size: int
    link_bandwidth: float
    link_latency: float
    network_bandwidth: float
    network_latency: float
    overlap: float = 0.0
    """The share of a collective's time during which the device can compute, from 0 to 1."""
    all_gather_speed: float = 1.0
    """An all-gather's bandwidth, as a multiple of the link's, which is that of an all-reduce."""
    reduce_scatter_speed: float = 1.0
    """The same for a reduce-scatter."""
    all_to_all_speed: float = 1.0
    """The same for an all-to-all."""
    source: str = ""
    """Where the figures come from."""

    measure: ClassVar[Callable[[Any], "Hardware"]]  # `api/supplied_methods.py` sets this

    def __post_init__(self) -> None:
        object.__setattr__(self, "memory", parse_bytes(self.memory, "Hardware's memory"))
        for field, value in vars(self).items():
            if field in ("name", "source"):
                if not isinstance(value, str):
                    raise ArgumentError(f"Hardware's {field} must be text, but it is {value!r}.")
            elif field == "overlap":
                if type(value) not in (int, float) or not 0 <= value <= 1:
                    raise ArgumentError(f"Hardware's overlap must be from 0 to 1, but it is {value!r}.")
            elif (
                type(value) not in (int, float)
                or not 0 < value < 1e30
                or (field == "node_size" and value % 1 != 0)
            ):
                kind = "whole number" if field == "node_size" else "number"
                raise ArgumentError(f"Hardware's {field} must be a positive {kind}, but it is {value!r}.")

    def save(self, path: PathLike) -> None:
        """Writes a hardware file, to edit or to pass as `Mesh(hardware=path)`."""
        write_file(path, "hardware", _FILE_VERSION, asdict(self), indent=2)

    @staticmethod
    def load(path: PathLike) -> "Hardware":
        """Reads a hardware file. If it names a preset as its `"base"`, it need only give what differs."""
        body = read_file(path, "hardware", _FILE_VERSION, _FILE_BYTES)
        names = [field.name for field in fields(Hardware)]
        if (base := body.pop("base", None)) is not None:
            if not isinstance(base, str) or base.lower() not in PRESETS:
                raise FileError(
                    f"The hardware file {path} has the base {base!r}. The presets are {listed(PRESETS)}."
                )
            body = asdict(PRESETS[base.lower()]) | {"source": ""} | body
        if (unknown := next((key for key in body if key not in names), None)) is not None:
            (near,) = difflib.get_close_matches(unknown.lower(), [*names, "base"], 1, 0)
            raise FileError(
                f"The hardware file {path} has the unknown field {unknown!r}. Did you mean {near!r}?"
            )
        if missing := [f.name for f in fields(Hardware) if f.name not in body and f.default is MISSING]:
            raise FileError(
                f'The hardware file {path} lacks {listed(missing)}. Give each, or a "base" such as "h100".'
            )
        try:
            return Hardware(**body)
        except ArgumentError as error:
            raise FileError(f"The hardware file {path} has a bad value. {error}") from None

    def op_time(self, flops: float, moved: float, dtype: torch.dtype) -> float:
        """Returns the seconds of one kernel that does `flops` operations and moves `moved` bytes."""
        peak = {4: self.flops_32, 8: self.flops_64, 16: self.flops_64}.get(dtype.itemsize, self.flops_16)
        return max(flops / peak, moved / self.memory_bandwidth) + self.launch

    def within_node(self, grid: tuple[int, ...], axes: tuple[int, ...]) -> bool:
        """Says whether collectives over these axes, of a mesh with the sizes `grid`, stay within a node."""
        grid = without_turns(grid)
        return math.prod(grid) <= self.node_size or self.node_size % math.prod(grid[min(axes) :]) == 0

    def link(self, grid: tuple[int, ...], axes: tuple[int, ...]) -> tuple[float, float]:
        """Returns the latency of a collective over `axes`, and the bandwidth that it gets."""
        hops = math.ceil(math.log2(math.prod(grid[axis] for axis in axes)))
        if self.within_node(grid, axes):
            return hops * self.link_latency, self.link_bandwidth
        return hops * self.network_latency, self.network_bandwidth

    def collective_time(
        self, sent: float, grid: tuple[int, ...], axes: tuple[int, ...], kind: str = "all_reduce"
    ) -> float:
        """Returns the seconds of a collective over `axes` in which each device sends `sent` bytes."""
        latency, bandwidth = self.link(grid, axes)
        return latency + sent / (bandwidth * getattr(self, f"{kind}_speed", 1.0))


def _gpu(
    name: str,
    *,
    gib: float,
    flops_16: float,
    flops_32_and_64: float,
    memory_bandwidth: float,
    link_bandwidth: float,
    network_bandwidth: float,
    source: str,
) -> Hardware:
    """Returns the preset for nodes of eight SXM cards with one network adapter each.

    `gib` is the memory that CUDA reports, which is less than the nominal. FLOPs are for dense matrices, and
    float32's are without TF32.
    """
    return Hardware(
        name=name,
        memory=int(gib * 2**30),
        flops_16=flops_16,
        flops_32=flops_32_and_64,
        flops_64=flops_32_and_64,
        memory_bandwidth=memory_bandwidth,
        launch=5e-6,
        node_size=8,
        link_bandwidth=link_bandwidth,
        link_latency=8e-6,
        network_bandwidth=network_bandwidth,
        network_latency=2e-5,
        overlap=0.8,
        source=f"Peak figures as listed at {source}. The network, launch, latencies and overlap are assumed.",
    )


def _host_memory() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 16 << 30


_HOPPER = {
    "flops_16": 989.4e12,
    "flops_32_and_64": 66.9e12,
    "link_bandwidth": 450e9,
    "network_bandwidth": 50e9,
}
_LISTS = "https://glennklockwood.com/garden/processors"
_H200_LIST = "https://acecloud.ai/blog/nvidia-b200-vs-h200-h100-a100"
PRESETS = {
    "cpu": Hardware(
        name="cpu",
        memory=_host_memory(),
        flops_16=7e10,
        flops_32=7e10,
        flops_64=3.5e10,
        memory_bandwidth=1.1e10,
        launch=4e-6,
        node_size=64,
        link_bandwidth=1.3e9,
        link_latency=4e-4,
        network_bandwidth=1e9,
        network_latency=5e-4,
        source="Rounded from one core of an AMD EPYC and gloo, with all of this host's memory. The network "
        "and 16-bit arithmetic, which some processors only emulate, are assumed.",
    ),
    "a100": _gpu(
        "a100",
        gib=79.1,
        flops_16=312e12,
        flops_32_and_64=19.5e12,
        memory_bandwidth=2.039e12,
        link_bandwidth=300e9,
        network_bandwidth=25e9,
        source=f"{_LISTS}/A100",
    ),
    "h100": _gpu("h100", gib=79.1, memory_bandwidth=3.35e12, **_HOPPER, source=f"{_LISTS}/h100"),
    "h200": _gpu(
        "h200", gib=139.7, memory_bandwidth=4.8e12, **_HOPPER, source=f"{_LISTS}/h100 and {_H200_LIST}"
    ),
}


def find_hardware(hardware: "str | PathLike | Hardware") -> Hardware:
    """Returns the hardware that a user means by a preset's name, a file's path or a `Hardware`."""
    if isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, str) and hardware.lower() in PRESETS:
        return PRESETS[hardware.lower()]
    if isinstance(hardware, os.PathLike) or (
        isinstance(hardware, str) and (hardware.lower().endswith(".json") or os.path.isfile(hardware))
    ):
        return Hardware.load(hardware)
    names = ", ".join(map(repr, PRESETS))
    raise ArgumentError(
        f"hardware={hardware!r} is unknown. Pass one of {names}, a hardware file's path, or a "
        "funcpar.Hardware."
    )


def is_gpu(hardware: Hardware) -> bool:
    """Says whether the figures are a GPU's. No field says so, but no CPU core reads memory this fast."""
    return hardware.memory_bandwidth >= 2e11


def default_hardware(device: torch.device) -> Hardware:
    """Returns the preset for a device.

    A GPU gets the preset whose name its own contains, or else the H100's, with the card's real memory.
    """
    if device.type != "cuda" or not torch.cuda.is_available():
        return PRESETS["h100" if device.type == "cuda" else "cpu"]
    card = torch.cuda.get_device_properties(device)
    preset = next((preset for name, preset in PRESETS.items() if name in card.name.lower()), PRESETS["h100"])
    return replace(preset, memory=card.total_memory)

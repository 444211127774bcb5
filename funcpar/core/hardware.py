"""Describes a device and the links between devices for the cost model, and reads its file."""

import difflib
import os
from collections.abc import Callable
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any, ClassVar

import torch

from funcpar.core.files import PathLike, read_versioned_file, write_file
from funcpar.core.presets import BASES_OF_VERSION_1, PRESET_FIGURES, Figures
from funcpar.core.spec import listed
from funcpar.core.units import parse_bytes
from funcpar.errors import ArgumentError, FileError

_FILE_VERSION, _FILE_BYTES = 2, 1 << 20
_BASES = ("fitted", "measured", "assumed")
_WHOLE_FIELDS = ("node_size", "adapters", "processors", "tile")
_FIELDS_THAT_MAY_BE_0 = (
    "host_time",
    "matmul_ramp",
    "attention_ramp",
    "attention_least_width",
    "ring_latency",
    "link_ramp",
)
_PRESETS_BY_CARD = {
    "a100": "a100",
    "h100": "h100",
    "h200": "h200",
    "b200": "b200",
    "l40": "l40s",
    "rtx": "workstation",
}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device's memory, speeds and links, in bytes, seconds and floating-point operations.

    Link bandwidths are per device and direction. `node_size` consecutive ranks share the faster link.
    The defaults describe a device that reaches its peaks.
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
    basis: str = "assumed"
    """`"fitted"` to published timings of this hardware, `"measured"` on it, or `"assumed"`."""
    host_time: float = 0.0
    """The seconds that the host takes to launch a kernel, while the device runs earlier ones."""
    flops_tf32: float | None = None
    """The peak of float32 matmuls and convolutions where PyTorch may use TF32, if the device has it."""
    sustained_speed: float = 1.0
    """The share of their speed that matmuls and attention keep in training, under the power limit."""
    memory_efficiency: float = 1.0
    """The share of `memory_bandwidth` that a long kernel reaches."""
    processors: int = 1
    """How many tiles are computed at once."""
    tile: int = 1
    """The side of the smallest tile of a matmul's result. A tile that is part empty takes as long."""
    matmul_efficiency: float = 1.0
    """The share of the peak that an endless matmul would reach."""
    matmul_ramp: float = 0.0
    """The time to start and finish a tile, as so much more of the summed dimension in 16 bits."""
    attention_efficiency: float = 1.0
    """The share of the peak that the best kernel's forward would reach on an endless sequence."""
    attention_ramp: float = 0.0
    """The time to start and finish a block of queries, as so many more keys."""
    attention_least_width: float = 0.0
    """A narrower head takes as long as one of this width, since the softmax then sets the pace."""
    attention_backward_speed: float = 1.0
    """Backward's operations per second, as a multiple of forward's."""
    portable_attention_speed: float = 1.0
    """The speed of PyTorch's flash and efficient kernels and of funcpar's, as a multiple of the best's."""
    link_efficiency: float = 1.0
    """The share of `link_bandwidth` that an endless all-reduce would reach, before it writes its result."""
    network_efficiency: float = 1.0
    """The same for `network_bandwidth`."""
    adapters: int = 1
    """How many of a node's devices can add up their `network_bandwidth` in one collective."""
    ring_latency: float = 0.0
    """The seconds for each step from rank to rank in a ring."""
    link_ramp: float = 0.0
    """A collective that would take so many seconds at full speed gets half that speed."""

    measure: ClassVar[Callable[[Any], "Hardware"]]  # `api/supplied_methods.py` sets this

    def __post_init__(self) -> None:
        object.__setattr__(self, "memory", parse_bytes(self.memory, "Hardware's memory"))
        for field, value in vars(self).items():
            _check_field(field, value)

    def save(self, path: PathLike) -> None:
        """Writes a hardware file, to edit or to pass as `Mesh(hardware=path)`."""
        write_file(path, "hardware", _FILE_VERSION, asdict(self), indent=2)

    @staticmethod
    def load(path: PathLike) -> "Hardware":
        """Reads a hardware file. If it names a preset as its `"base"`, it need only give what differs."""
        version, body = read_versioned_file(path, "hardware", _FILE_VERSION, _FILE_BYTES)
        names = [field.name for field in fields(Hardware)]
        if (base := body.pop("base", None)) is not None:
            body = _figures_of_base(base, version, path) | body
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
            return from_stored(body)
        except ArgumentError as error:
            raise FileError(f"The hardware file {path} has a bad value. {error}") from None


def _check_field(field: str, value: Any) -> None:
    is_number = type(value) in (int, float) and 0 <= value < 1e30
    if field in ("name", "source"):
        is_valid, expected = isinstance(value, str), "text"
    elif field == "basis":
        is_valid, expected = value in _BASES, "'fitted', 'measured' or 'assumed'"
    elif field == "overlap":
        is_valid, expected = is_number and value <= 1, "from 0 to 1"
    elif field.endswith("_efficiency") or field == "sustained_speed":
        is_valid, expected = is_number and 0 < value <= 1, "above 0 and at most 1"
    elif field in _WHOLE_FIELDS:
        is_valid, expected = is_number and value > 0 and value % 1 == 0, "a positive whole number"
    elif field in _FIELDS_THAT_MAY_BE_0:
        is_valid, expected = is_number, "a number of at least 0"
    else:
        is_valid, expected = is_number and value > 0, "a positive number"
    if not is_valid and not (field == "flops_tf32" and value is None):
        raise ArgumentError(f"Hardware's {field} must be {expected}, but it is {value!r}.")


def _figures_of_base(base: Any, version: int, path: PathLike) -> Figures:
    """Returns the figures that a file starts from. It changes some, so they count as assumed."""
    if not isinstance(base, str) or base.lower() not in PRESETS:
        raise FileError(f"The hardware file {path} has the base {base!r}. The presets are {listed(PRESETS)}.")
    figures = PRESET_FIGURES | BASES_OF_VERSION_1 if version == 1 else PRESET_FIGURES
    return figures[base.lower()] | {"name": base.lower(), "source": "", "basis": "assumed"}


def from_stored(figures: Figures) -> Hardware:
    """Returns the hardware in a file or a plan. Those of version 1 tell their basis only by their source."""
    was_measured = str(figures.get("source")).startswith("Measured on ")
    implied: Figures = {"basis": "measured" if was_measured else "assumed"}
    return Hardware(**implied | figures)


PRESETS = {name: Hardware(name=name, **figures) for name, figures in PRESET_FIGURES.items()}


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

    A GPU gets the preset of its family, or else the H100's, with the card's real memory.
    """
    if device.type != "cuda" or not torch.cuda.is_available():
        return PRESETS["h100" if device.type == "cuda" else "cpu"]
    card = torch.cuda.get_device_properties(device)
    card_name = card.name.lower()
    preset = PRESETS[next((name for part, name in _PRESETS_BY_CARD.items() if part in card_name), "h100")]
    is_the_fitted_card = "h100 80gb hbm3" in card_name  # the PCIe and NVL cards are slower
    return replace(
        preset,
        memory=card.total_memory,
        node_size=max(preset.node_size, torch.cuda.device_count()),
        basis="fitted" if is_the_fitted_card else "assumed",
    )

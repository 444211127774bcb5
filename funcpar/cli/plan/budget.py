"""Defines `Budget`, the command's result, and its JSON file. docs/budget.md describes the format."""

import dataclasses
from dataclasses import dataclass

from funcpar.core.files import PathLike, write_file

FILE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """What was planned, whatever the count of devices."""

    model: str
    """The model as the user named it."""
    architecture: str
    """The name of the model's class in transformers."""
    parameters: int
    """The count of all parameters, with any adapters."""
    trained_parameters: int
    lora_rank: int | None
    weights_dtype: str
    compute_dtype: str
    state_dtype: str
    optimizer: str = "AdamW"
    batch: int
    sequence: int
    hardware: str
    hardware_basis: str
    """Where the hardware's figures come from: "fitted", "measured" or "assumed"."""
    device_memory: int
    memory_limit: int | None
    """The limit that the user gave, if any."""


@dataclass(frozen=True, kw_only=True)
class Row:
    """The predictions for one count of devices. The fields that need a plan are None if nothing fits."""

    devices: int
    mesh: dict[str, int]
    fits: bool
    peak_memory: int
    """The bytes on the fullest device. If nothing fits, the smallest peak found."""
    peak_is_lower_bound: bool = False
    """Whether `peak_memory` counts only the step's arguments, because those alone do not fit."""
    memory_limit: int
    layout: str | None = None
    microbatches: int | None = None
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    tokens_per_second_per_device: float | None = None
    notes: tuple[str, ...] = ()
    """The plan's advice, and the planner's warnings."""


@dataclass(frozen=True)
class Budget:
    """One step's predictions on several counts of devices, from the smallest."""

    assumptions: Assumptions
    rows: tuple[Row, ...]

    def save(self, path: PathLike) -> None:
        write_file(path, "budget", FILE_VERSION, dataclasses.asdict(self), indent=2)

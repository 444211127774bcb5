"""Runs `funcpar plan` once, from checking its options to returning the exit code."""

import argparse
import contextlib
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from funcpar.api.many_meshes import CapturedCall, NoFit
from funcpar.cli.plan.budget import Assumptions, Budget, Row
from funcpar.cli.plan.layout_words import describe_layout
from funcpar.cli.plan.outputs import Outputs
from funcpar.cli.plan.precisions import PRECISIONS
from funcpar.cli.plan.step import capture_step
from funcpar.cli.plan.text import budget_text, nothing_fits
from funcpar.core.hardware import PRESETS, Hardware, find_hardware
from funcpar.core.mesh import Mesh
from funcpar.core.progress import report, showing_progress
from funcpar.core.units import parse_bytes
from funcpar.errors import ArgumentError, Error
from funcpar.planner import check_size


def plan(options: argparse.Namespace) -> int:
    """Runs the subcommand. Returns 0 if the step fits on any of the counts, and otherwise 1."""
    # All that can be checked at once comes before the import of transformers, which takes seconds.
    hardware = _hardware_named(options.hardware)
    meshes = _meshes(options.devices, hardware)
    limit = None if options.memory_limit is None else _memory_limit(options.memory_limit)
    outputs = Outputs(options.html, options.json, options.save, options.devices)
    _require("transformers", "This command", "pip install 'funcpar[hf]'")
    if options.lora:
        _require("peft", "--lora", "pip install peft")

    with showing_progress(options.model), _without_libraries_warnings():
        model = _load_model(options)
        shape = options.batch, options.sequence
        call = capture_step(model, PRECISIONS[options.dtype], shape, hardware, limit)
    rows = [_plan_row(call, mesh, options, outputs) for mesh in meshes]

    budget = Budget(_assumptions(options, model, hardware, limit), tuple(rows))
    print(budget_text(budget), flush=True)
    outputs.write_budget(budget)
    if any(row.fits for row in rows):
        return 0
    print(f"funcpar plan: {nothing_fits(budget)}", file=sys.stderr)
    return 1


def _hardware_named(name: str) -> Hardware:
    try:
        return find_hardware(name)
    except ArgumentError:  # its advice is for Python's callers
        raise ArgumentError(
            f"--hardware {name!r} is unknown: pass one of {', '.join(PRESETS)}, or a hardware file's path."
        ) from None


def _memory_limit(text: str) -> int:
    limit = parse_bytes(text, "--memory-limit")
    if text.strip().isdigit() and limit < 1 << 20:
        raise ArgumentError(f"--memory-limit {text} means {limit} bytes: add a unit, as in {limit}GiB.")
    return limit


def _meshes(counts: list[int], hardware: Hardware) -> list[Mesh]:
    # A cluster's job may set this in every shell. A mesh would then wait for the job's other ranks.
    os.environ.pop("RANK", None)
    meshes = [Mesh.auto(count, hardware=hardware) for count in counts]
    for mesh in meshes:
        check_size(mesh.grid)
    return meshes


def _require(package: str, user: str, remedy: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Error(f"{user} needs {package}, which is not installed: run `{remedy}`.")


@contextlib.contextmanager
def _without_libraries_warnings() -> Iterator[None]:
    """Hides what transformers, peft and the hub's client say about a model that will never run."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _load_model(options: argparse.Namespace) -> Any:
    report("importing transformers")
    from funcpar.cli.plan.config import read_config
    from funcpar.cli.plan.model import build_model, check_sequence

    report("reading the config")
    config = read_config(options.model)
    report("building the model")
    model = build_model(config, PRECISIONS[options.dtype], options.lora)
    check_sequence(model, options.sequence)
    return model


def _plan_row(call: CapturedCall, mesh: Mesh, options: argparse.Namespace, outputs: Outputs) -> Row:
    """Plans the step on one mesh. The plan is saved at once and then dropped, since it is large."""
    with showing_progress(f"planning for {mesh.size}"), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        found = call.plan(mesh)
    if isinstance(found, NoFit):
        return Row(
            devices=mesh.size,
            mesh=dict(mesh.shape),
            fits=False,
            peak_memory=found.peak,
            peak_is_lower_bound=found.is_lower_bound,
            memory_limit=found.memory_limit,
        )
    outputs.write_plan(mesh.size, found)
    tokens = options.batch * options.sequence
    notes = [found.advice, *(str(warning.message) for warning in warned)]
    if any("experts" in kernel for kernel in found.kernels):
        notes.append(PRECISIONS[options.dtype].note_on_experts)
    return Row(
        devices=mesh.size,
        mesh=dict(mesh.shape),
        fits=True,
        peak_memory=found.peak_memory,
        memory_limit=found.memory_limit,
        layout=describe_layout(found),
        microbatches=found.microbatches,
        step_seconds=found.time,
        tokens_per_second=tokens / found.time,
        tokens_per_second_per_device=tokens / found.time / mesh.size,
        notes=tuple(filter(None, notes)),
    )


def _assumptions(
    options: argparse.Namespace, model: torch.nn.Module, hardware: Hardware, limit: int | None
) -> Assumptions:
    precision = PRECISIONS[options.dtype]
    return Assumptions(
        model=options.model,
        architecture=type(model).__name__,
        parameters=sum(p.numel() for p in model.parameters()),
        trained_parameters=sum(p.numel() for p in model.parameters() if p.requires_grad),
        lora_rank=options.lora,
        weights_dtype=str(precision.weights).removeprefix("torch."),
        compute_dtype=str(precision.compute).removeprefix("torch."),
        state_dtype=str(precision.state).removeprefix("torch."),
        batch=options.batch,
        sequence=options.sequence,
        hardware=hardware.name,
        hardware_basis=hardware.basis,
        device_memory=hardware.memory,
        memory_limit=limit,
    )

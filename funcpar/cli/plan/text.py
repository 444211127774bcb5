"""Puts a `Budget` into words and table cells, and lays those out for a terminal. The page shows the same."""

import textwrap

from funcpar.cli.plan.budget import Assumptions, Budget, Row
from funcpar.core.units import scaled, show_bytes

HEADER = ("devices", "fits", "mesh", "memory", "tokens/s", "per device", "layout")
NUMBER_COLUMNS = ("devices", "tokens/s", "per device")
CAVEAT = "The figures are predictions, not measurements."
_NOTE_WIDTH = 110


def budget_text(budget: Budget) -> str:
    """Returns all that the command prints: what is assumed, the table, and any notes on its rows."""
    assumed = [f"  {subject:<9} {text}" for subject, text in assumed_facts(budget.assumptions).items()]
    notes = [textwrap.fill(note, _NOTE_WIDTH, subsequent_indent="  ") for note in notes_of(budget)]
    paragraphs = [[f"{title_of(budget)}. {CAVEAT}", *assumed], _table_lines(budget), notes]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def title_of(budget: Budget) -> str:
    assumed = budget.assumptions
    return f"Training {assumed.model} on {assumed.hardware} ({assumed.hardware_basis})"


def assumed_facts(assumed: Assumptions) -> dict[str, str]:
    """Returns the lines above the table, by their subjects."""
    model = f"{assumed.architecture}, {show_count(assumed.parameters)} parameters"
    weights = f"{assumed.weights_dtype} weights"
    if assumed.lora_rank:
        model += (
            f", of which LoRA of rank {assumed.lora_rank} trains {show_count(assumed.trained_parameters)}"
        )
        weights = f"frozen {assumed.compute_dtype} weights, {assumed.weights_dtype} adapters"
    if assumed.compute_dtype != assumed.weights_dtype:
        weights += f" under {assumed.compute_dtype} autocast"
    memory = show_bytes(assumed.device_memory)
    if assumed.memory_limit is None:
        limit = f"each device's {memory}, less any room that CUDA, NCCL and the allocator need"
    elif assumed.memory_limit > assumed.device_memory:
        limit = f"{show_bytes(assumed.memory_limit)}, which is more than a device's {memory}"
    else:
        limit = f"{show_bytes(assumed.memory_limit)} of each device's {memory}"
    step = f"{assumed.batch:,} x {assumed.sequence:,} tokens, {weights}"
    optimizer = f"{assumed.optimizer} with {assumed.state_dtype} state"
    return {"model": model, "step": f"{step}, {optimizer}", "limit": limit}


def cells_of(row: Row) -> tuple[str, ...]:
    """Returns a row's text for each column of `HEADER`."""
    mesh = " x ".join(map(str, row.mesh.values()))
    memory = f"{show_bytes(row.peak_memory)} of {show_bytes(row.memory_limit)}"
    if not row.fits:
        return f"{row.devices:,}", "no", mesh, memory, "-", "-", f"that is {_meaning_of_peak(row)}"
    speeds = f"{row.tokens_per_second:,.0f}", f"{row.tokens_per_second_per_device:,.0f}"
    return f"{row.devices:,}", "yes", mesh, memory, *speeds, row.layout or ""


def notes_of(budget: Budget) -> list[str]:
    """Returns the lines below the table. A note that several rows have stands once."""
    counts_by_note: dict[str, list[str]] = {}
    for row in budget.rows:
        for note in row.notes:
            counts_by_note.setdefault(note, []).append(str(row.devices))
    return [f"On {', '.join(counts)}: {note}" for note, counts in counts_by_note.items()]


def nothing_fits(budget: Budget) -> str:
    """Returns the sentence for a step that fits on none of the counts."""
    largest = budget.rows[-1]
    return (
        f"The step fits on none of these counts, and on {largest.devices} needs "
        f"{'over ' if largest.peak_is_lower_bound else ''}{show_bytes(largest.peak_memory)} where the limit "
        f"is {show_bytes(largest.memory_limit)}: try {_remedies(budget.assumptions, largest)}."
    )


def show_count(count: float) -> str:
    """Shows a large number briefly, as in `8.03B`."""
    return scaled(count, ["", "k", "M", "B", "T"], 1000).replace(" ", "")


def _meaning_of_peak(row: Row) -> str:
    return (
        "the weights, optimizer state and tokens alone"
        if row.peak_is_lower_bound
        else "the smallest peak found"
    )


def _remedies(assumed: Assumptions, row: Row) -> str:
    remedies = ["more --devices"]
    if not row.peak_is_lower_bound:
        remedies += ["a smaller --batch", "a shorter --sequence"]
    if assumed.state_dtype == "float32":
        remedies.append("--dtype bfloat16")
    if assumed.lora_rank is None:
        remedies.append("--lora")
    if assumed.memory_limit is not None and assumed.memory_limit < assumed.device_memory:
        remedies.append("a higher --memory-limit")
    return f"{', '.join(remedies)} or --hardware with more memory"


def _table_lines(budget: Budget) -> list[str]:
    table = [HEADER, *map(cells_of, budget.rows)]
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = []
    for cells in table:
        padded = [
            cell.rjust(width) if name in NUMBER_COLUMNS else cell.ljust(width)
            for name, cell, width in zip(HEADER, cells, widths)
        ]
        lines.append("  ".join(padded).rstrip())
    return lines

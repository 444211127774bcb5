"""Defines the command line of `funcpar plan`. Every run of `funcpar` imports this, so it must stay light."""

import argparse
import re
from typing import Any

from funcpar.cli.plan.precisions import PRECISIONS
from funcpar.core.hardware import PRESETS

_LARGEST_NUMBER = 1 << 24
"""It is beyond any real batch or sequence, and keeps their product within PyTorch's 64-bit sizes."""


def add_plan_command(commands: Any) -> None:
    """Adds the subcommand to the result of `ArgumentParser.add_subparsers`."""
    plan = commands.add_parser(
        "plan",
        help="predict whether a language model's training fits on so many devices, and how fast it is",
        description="Plans a whole AdamW training step of one of transformers' language models for each "
        "count of devices, and prints the predicted memory and speed. It needs no GPU, reads no weights and "
        "runs no remote code. It exits with 1 if the step fits on none of the counts.",
        epilog="example: funcpar plan openai-community/gpt2 --hardware h100 --devices 1,8,16 --batch 512 "
        "--sequence 1024",
    )
    plan.add_argument("model", metavar="MODEL", help="a hub name, a folder with a config.json, or that file")

    step = plan.add_argument_group("what to plan")
    step.add_argument(
        "--hardware", required=True, metavar="NAME", help=f"{', '.join(PRESETS)}, or a hardware file's path"
    )
    step.add_argument(
        "--devices", required=True, type=_counts, metavar="N,N,...", help="the counts of devices to compare"
    )
    step.add_argument(
        "--batch",
        required=True,
        type=_count,
        metavar="N",
        help="sequences in a step, on all devices together",
    )
    step.add_argument("--sequence", required=True, type=_count, metavar="N", help="tokens in a sequence")
    precisions = ", ".join(f"{name} ({precision.help})" for name, precision in PRECISIONS.items())
    step.add_argument(
        "--dtype",
        choices=PRECISIONS,
        default="bfloat16",
        metavar="NAME",
        help=f"{precisions} (default: %(default)s)",
    )
    step.add_argument(
        "--lora",
        type=_count,
        metavar="RANK",
        help="freeze the model, and train adapters of this rank on its linear layers; needs peft",
    )
    step.add_argument(
        "--memory-limit",
        metavar="SIZE",
        help="the most that tensors may take on a device, such as 60GiB (default: the device's memory, less "
        "room for CUDA, NCCL and the allocator's gaps)",
    )

    files = plan.add_argument_group("what to write")
    files.add_argument(
        "--html", metavar="PATH", help="a web page that plots speed and memory, with the table"
    )
    files.add_argument("--json", metavar="PATH", help="the table, with unrounded figures")
    files.add_argument(
        "--save",
        metavar="PATH",
        help="the plan, for funcpar.load_plan; with several counts, plan.json becomes plan-8.json and so on",
    )


def _count(text: str) -> int:
    try:
        count = int(text)
    except ValueError:
        count = 0
    if not 1 <= count <= _LARGEST_NUMBER:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 1 to {_LARGEST_NUMBER:,}")
    return count


def _counts(text: str) -> list[int]:
    """Reads counts with commas between them, and returns each once, from the smallest."""
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be whole numbers with commas between, as in 8,16,64")
    return sorted({_count(part) for part in text.split(",")})

"""Defines the `funcpar` command, which reads its arguments and runs a subcommand."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from funcpar.cli.check.command import check_in_time
from funcpar.cli.plan.arguments import add_plan_command
from funcpar.errors import Error


class _Parser(argparse.ArgumentParser):
    """Reports a wrong argument in one line, without the usage that argparse puts before it."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command. Returns 0 if all is well, 1 if a check failed or nothing fits, and 2 on an error."""
    parser = _Parser(prog="funcpar", description="Tools for funcpar.")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check",
        help="try this machine: kernels and sharded steps against eager PyTorch, then their speed",
        description="Runs every kernel and a few sharded training steps against eager PyTorch, times them, "
        "and measures the hardware. It ends within 8 minutes, and exits with 1 if a number is wrong or a "
        "check crashes or hangs. To try several GPUs: torchrun --nproc-per-node gpu -m funcpar check",
    )
    check.add_argument(
        "--out",
        metavar="FOLDER",
        default="funcpar-check",
        help="where the reports, the hardware file and the logs go (default: %(default)s)",
    )
    add_plan_command(commands)
    options = parser.parse_args(arguments)
    try:
        if options.command == "plan":
            from funcpar.cli.plan.command import plan  # only this subcommand pays for its imports

            return plan(options)
        return check_in_time(options.out)
    except Error as error:
        print(f"funcpar {options.command}: {error}", file=sys.stderr)
        return 2

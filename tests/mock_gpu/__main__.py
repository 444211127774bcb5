"""`python -m tests.mock_gpu [--no-values] [--or-skip] ARGS...` runs `python ARGS...` on the mock card.

With `--or-skip`, a machine that cannot build the card prints the reason, and that is no failure.
"""

import os
import sys

from tests.mock_gpu.build import Unavailable, environment


def main(args: list[str]) -> None:
    options = set()
    while args and args[0] in ("--no-values", "--or-skip"):
        options.add(args.pop(0))
    if not args:
        sys.exit(__doc__)
    try:
        variables = environment(values="--no-values" not in options)
    except Unavailable as reason:
        if "--or-skip" not in options:
            sys.exit(f"The mock card cannot be built: {reason}.")
        print(f"Skipped, because the mock card cannot be built: {reason}.")
        return
    os.execve(sys.executable, [sys.executable, *args], os.environ | variables)


main(sys.argv[1:])

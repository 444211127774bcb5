"""`python -m funcpar`, which is the same as the `funcpar` command."""

import sys

from funcpar.cli import main

if __name__ == "__main__":
    sys.exit(main())

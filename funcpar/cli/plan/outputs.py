"""`Outputs`: the files that the command was asked for, whose paths are checked before any planning."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from funcpar.cli.plan.budget import Budget
from funcpar.cli.plan.page import budget_page
from funcpar.core.files import as_path
from funcpar.errors import FileError
from funcpar.planner.plan import Plan


class Outputs:
    """Takes the values of `--html`, `--json` and `--save`, and raises unless each file can be written."""

    def __init__(self, html: str | None, json: str | None, save: str | None, counts: Sequence[int]) -> None:
        self._claimed: set[str] = set()
        self._page = None if html is None else self._claim("--html", html)
        self._table = None if json is None else self._claim("--json", json)
        self._plans: dict[int, Path] = {}
        if save is not None:
            path = _writable("--save", save)
            for count in counts:
                own_path = path.with_stem(f"{path.stem}-{count}") if len(counts) > 1 else path
                self._plans[count] = self._claim("--save", str(own_path))

    def write_plan(self, devices: int, plan: Plan) -> None:
        if path := self._plans.get(devices):
            plan.save(path)
            _announce(path)

    def write_budget(self, budget: Budget) -> None:
        if self._table:
            budget.save(self._table)
            _announce(self._table)
        if self._page:
            try:
                self._page.write_text(budget_page(budget), encoding="utf-8", errors="replace")
            except OSError as error:
                raise _cannot_write("--html", self._page, error.strerror) from error
            _announce(self._page)

    def _claim(self, option: str, name: str) -> Path:
        """Returns the path, which must be writable and no other option's."""
        path = _writable(option, name)
        if os.path.realpath(path) in self._claimed:
            raise _cannot_write(option, path, "another option writes that file")
        self._claimed.add(os.path.realpath(path))
        return path


def _writable(option: str, name: str) -> Path:
    """Returns the path if a file can be written there. It leaves nothing behind."""
    path = as_path(name)
    try:
        if name.endswith(os.sep) or (path.exists() and not path.is_file()):
            raise _cannot_write(option, path, "it is a folder or a device, not a file")
        if path.exists() and not os.access(path, os.W_OK):
            raise _cannot_write(option, path, "it is read-only")
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise _cannot_write(option, path, error.strerror) from error
    return path


def _cannot_write(option: str, path: Path, cause: str | None) -> FileError:
    return FileError(f"{option} cannot write {path} ({cause}): choose another path.")


def _announce(path: Path) -> None:
    print(f"Wrote {path}", file=sys.stderr)

"""Where in the data a checkpoint was saved, counted in samples so that it holds for any number of ranks."""

import math
from pathlib import Path
from typing import NamedTuple

from funcpar.core.files import read_file, write_file
from funcpar.errors import FileError

_FILE_NAME = "funcpar_position.json"
_KIND = "position"
_FILE_VERSION, _FILE_BYTES = 1, 1 << 16


class Position(NamedTuple):
    """How far training has come."""

    epoch: int
    samples: int
    """How many of this epoch's samples all ranks together have trained on."""
    samples_per_step: int
    ranks: int

    def save(self, checkpoint: Path) -> None:
        write_file(checkpoint / _FILE_NAME, _KIND, _FILE_VERSION, self._asdict(), indent=2)

    @staticmethod
    def load(checkpoint: Path) -> "Position | None":
        """Returns None for a checkpoint of transformers' own trainer."""
        path = checkpoint / _FILE_NAME
        if not path.exists():
            return None
        body = read_file(path, _KIND, _FILE_VERSION, _FILE_BYTES)
        if body.keys() != set(Position._fields) or any(type(x) is not int or x < 0 for x in body.values()):
            raise FileError(f"{path} is damaged. Resume from an earlier checkpoint.")
        return Position(**body)

    def steps_left(self, epochs: float, steps_per_epoch: int, samples_per_step: int) -> int:
        """How many steps of this size lead from here to the end of `epochs` epochs."""
        done = self.epoch * steps_per_epoch + self.samples // samples_per_step
        return max(math.ceil(epochs * steps_per_epoch) - done, 0)

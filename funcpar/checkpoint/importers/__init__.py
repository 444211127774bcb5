"""Opens the weights that other libraries wrote, so that `funcpar.load` reads them as it does a checkpoint.

To support another kind of file, subclass `reader.ExtentReader` for its bytes, write a function that arranges
its tensors under the names that `like` has, and add that function to `IMPORTERS`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from funcpar.checkpoint.importers.huggingface import open_pretrained
from funcpar.checkpoint.reader import SavedTree

IMPORTERS: list[Callable[[Path, Any], SavedTree | None]] = [open_pretrained]
"""The functions that open other libraries' files. Each takes an existing file or folder and `like`, and
returns None if it finds nothing of its kind."""

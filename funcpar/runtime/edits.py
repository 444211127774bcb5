"""Notices that the ranks have changed their pieces of a split parameter in different ways.

No rank can tell from the values, so each keeps a digest of the ops that have written to such pieces. The
ranks compare the digests in their next sharded call or save.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from funcpar._torch.wrappers import local_of
from funcpar.runtime.checksums import checksum
from funcpar.runtime.ranks import is_dtensor

_NOTE = "_funcpar_parameter"
"""On a piece's memory, so that it survives `.data` and `detach`."""


def watch_edits(parameter: Tensor, name: str) -> None:
    vars(local_of(parameter).untyped_storage())[_NOTE] = name


class Edits:
    """This rank's writes since they were last compared."""

    def __init__(self) -> None:
        self._digest = 0
        self._first_name = ""

    def note(self, op_name: str, written: Iterable[Tensor], values: Iterable[Any]) -> None:
        """`written` are split tensors, and `values` all the op's arguments."""
        names = (vars(local_of(x).untyped_storage()).get(_NOTE) for x in written)
        if (name := next(filter(None, names), None)) is None:
            return
        summary = op_name, name, *_summaries(values, reads_data=op_name == "copy_")
        self._digest = zlib.crc32(repr(summary).encode(), self._digest)
        self._first_name = self._first_name or name

    def report(self) -> tuple[int, str]:
        """The digest, and the first parameter that was changed."""
        return self._digest, self._first_name

    def forget(self) -> None:
        """Call it only once every rank has reported, or they would start anew at different points."""
        self._digest, self._first_name = 0, ""


def _summaries(values: Iterable[Any], reads_data: bool) -> Iterator[Any]:
    """Kernels may round apart, so only a tensor that is copied counts, and only a number's first digits."""
    for value in values:
        if isinstance(value, float | int):
            yield f"{value:.5g}"
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], Tensor):
            yield from _summaries(value, reads_data)
        elif reads_data and isinstance(value, Tensor) and not is_dtensor(value) and value.is_cpu:
            yield checksum(value.detach())

"""Notices that the ranks have changed their pieces of a split parameter in different ways.

The pieces' values differ anyway, so each rank keeps a digest of the ops that have written to them. The ranks
compare the digests in their next sharded call or save.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from funcpar._torch.wrappers import local_of
from funcpar.runtime.checksums import checksum
from funcpar.runtime.ranks import is_dtensor

_PARAMETER_NAME = "_funcpar_parameter"
"""The attribute that marks a watched parameter. It is on the storage, to survive `.data` and `detach`."""


def watch_edits(parameter: Tensor, name: str) -> None:
    """Has writes to this DTensor parameter count in the digest, under this name."""
    vars(local_of(parameter).untyped_storage())[_PARAMETER_NAME] = name


class EditDigest:
    """A digest of this rank's writes to split parameters since the ranks last compared theirs."""

    def __init__(self) -> None:
        self._digest = 0
        self._first_name = ""

    def record(self, op_name: str, written: Iterable[Tensor], arguments: Iterable[Any]) -> None:
        """Adds an op to the digest, if any of the split tensors that it has written is a parameter."""
        for tensor in written:
            if name := vars(local_of(tensor).untyped_storage()).get(_PARAMETER_NAME):
                summary = op_name, name, *_summaries(arguments, reads_tensors=op_name == "copy_")
                self._digest = zlib.crc32(repr(summary).encode(), self._digest)
                self._first_name = self._first_name or name
                return

    def report(self) -> tuple[int, str]:
        """Returns the digest, and the name of the first parameter that was changed."""
        return self._digest, self._first_name

    def forget(self) -> None:
        """Starts a new digest. Every rank must have reported, or they would start at different points."""
        self._digest = 0
        self._first_name = ""


def _summaries(arguments: Iterable[Any], reads_tensors: bool) -> Iterator[Any]:
    """Yields what must be equal on all ranks about an op's arguments.

    Ranks may round computed values differently. So only a number's first digits count, and a plain CPU tensor
    counts only if `reads_tensors`.
    """
    for value in arguments:
        if isinstance(value, float | int):
            yield f"{value:.5g}"
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], Tensor):
            yield from _summaries(value, reads_tensors)
        elif reads_tensors and isinstance(value, Tensor) and not is_dtensor(value) and value.is_cpu:
            yield checksum(value.detach())

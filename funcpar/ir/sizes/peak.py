"""Finds a timeline's peak memory at other sizes, in a time that hardly grows with the timeline's length."""

import math
from collections.abc import Iterable

import numpy as np

from funcpar.core.layout import local_shape
from funcpar.core.symbols import Expression
from funcpar.ir.schedule import Slot
from funcpar.ir.sizes.cuts import SplitDimension
from funcpar.ir.sizes.resized import Resized
from funcpar.ir.timeline import Timeline
from funcpar.rules.reshard import local_bytes

_Piece = tuple[SplitDimension, ...]
"""The symbolic dimensions of a tensor's piece. Its size is a fixed number times the product of theirs."""


class PeakAtAnySize:
    """Groups a timeline's allocations by the pieces whose sizes they follow, and keeps each group's bytes
    over time. A tensor grows as its piece does, and a temporary buffer as the most of those that it serves.

    Args:
        held: What the caller holds meanwhile, beside the timeline's own tensors.
    """

    def __init__(self, timeline: Timeline, held: Iterable[Slot] = ()) -> None:
        tasks, graph = timeline.tasks, timeline.tasks.graph
        grid, end = tasks.settings.grid, len(timeline.events)

        lengths: dict[SplitDimension, int] = {}

        def piece_in(slot: Slot) -> _Piece:
            meta = graph.values[slot.value]
            if meta.symbolic_shape is None:
                return ()
            shape = local_shape(meta.shape, slot.layout, grid)
            dims = zip(map(SplitDimension, meta.symbolic_shape, slot.layout.dims), shape)
            symbolic = [(dim, length) for dim, length in dims if isinstance(dim.size, Expression)]
            lengths.update(symbolic)
            return tuple(dim for dim, _ in symbolic)

        pieces = list(map(piece_in, tasks.slots))
        spans = [
            (frozenset(pieces[tensor] for tensor in each.tensors), each.size, each.first, each.last)
            for each in timeline.ledger.allocations
        ]
        for slot in held:
            size = local_bytes(graph.values[slot.value], slot.layout, grid)
            spans.append((frozenset([piece_in(slot)]), size, 0, end))

        self._groups = list(dict.fromkeys(group for group, *_ in spans))
        columns = {group: column for column, group in enumerate(self._groups)}
        changes = np.zeros((end + 2, len(columns)))
        for group, size, first, last in spans:
            changes[first, columns[group]] += size
            changes[last + 1, columns[group]] -= size
        starts = sorted({first for _, _, first, _ in spans})
        self._bytes = changes.cumsum(axis=0)[starts]
        """Each group's bytes, with a row for each time at which memory is allocated."""
        self._lengths = lengths
        self.searched = int(self._bytes.sum(axis=1).max(initial=0))
        """The peak at the sizes that the timeline was made for."""

    def at(self, resized: Resized) -> int:
        """Returns the most bytes in use on the fullest device."""
        growth = {dim: resized.length(dim) / max(length, 1) for dim, length in self._lengths.items()}
        factors = [max(math.prod(growth[dim] for dim in piece) for piece in group) for group in self._groups]
        return round((self._bytes @ np.array(factors)).max(initial=0))

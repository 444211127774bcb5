"""`SizeRange`: says for which values of its symbolic sizes a plan serves."""

import functools
from collections.abc import Iterable

from funcpar.core.symbols import SymbolValues
from funcpar.ir.schedule import SavedSchedule, Slot
from funcpar.ir.sizes import PeakAtAnySize, Resized, SymbolicSchedule
from funcpar.ir.timeline import Timeline

_MOST_GROWTH = 4
"""How many times larger than the searched ones a call's inputs may be. Beyond that, another layout is likely
to be quicker. A smaller call can lose no more than the time of the searched one, so there is no least."""
_MOST_SIZES = 512
"""For how many sizes a plan keeps what it has worked out."""


class SizeRange:
    """A plan serves the sizes at which its choices hold and its memory is within the limit."""

    def __init__(self, saved: SavedSchedule, timeline: Timeline) -> None:
        graph = timeline.tasks.graph
        self._limit = saved.memory_limit
        self._searched = saved.sizes
        schedule = SymbolicSchedule(
            saved.schedule, graph, timeline.tasks.settings.grid, SymbolValues(saved.sizes)
        )
        self._resized = functools.lru_cache(_MOST_SIZES)(lambda sizes: schedule.at(SymbolValues(sizes)))
        self._inputs = [meta for meta in graph.values[: graph.input_count] if meta.symbolic_shape]
        self.elements = sum(meta.numel for meta in self._inputs)
        """The number of elements in the inputs with symbolic sizes, at the sizes that were searched."""
        self._peaks: list[PeakAtAnySize] = []
        self._fits = functools.lru_cache(_MOST_SIZES)(self._is_within_limits)
        self.watch(timeline)

    def watch(self, timeline: Timeline, held: Iterable[Slot] = ()) -> None:
        """Holds one more of the plan's timelines to the limit, with what the caller holds while it runs."""
        if self._searched:
            self._peaks.append(PeakAtAnySize(timeline, held))
            self._fits.cache_clear()

    def serves(self, sizes: SymbolValues) -> bool:
        return sizes.sizes == self._searched or self._fits(sizes.sizes)

    def at(self, sizes: SymbolValues) -> Resized:
        """The plan at sizes that it serves."""
        resized = self._resized(sizes.sizes)
        assert resized
        return resized

    def peak_bytes(self, resized: Resized) -> int:
        """The most that the whole call holds on one device, for a plan with symbolic sizes."""
        return self._peaks[0].at(resized)

    def _is_within_limits(self, sizes: tuple[int, ...]) -> bool:
        resized = self._resized(sizes)
        if resized is None or sum(resized.meta(x).numel for x in self._inputs) > _MOST_GROWTH * self.elements:
            return False
        new_buffers = resized.new_buffer_bytes()
        return all(peak.at(resized) + new_buffers <= max(self._limit, peak.searched) for peak in self._peaks)

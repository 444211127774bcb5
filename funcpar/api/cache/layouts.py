"""Finds the layouts that a call's tensors arrive in."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcpar.api.arguments import Arguments
from funcpar.api.planning.planned import Planned
from funcpar.api.tracing.traced import CallInputs
from funcpar.core.layout import Layout
from funcpar.core.mesh import Mesh
from funcpar.runtime import is_dtensor


class IncomingLayouts:
    """On real ranks, a DTensor tells its own layout. A simulated mesh returns plain tensors, so this notes
    the layouts of its results, and a loop then gets the same plans on both."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._of_results = WeakIdKeyDictionary()

    def note_results(self, planned: Planned, results: Sequence[Tensor]) -> None:
        """Notes the layouts of those results of a simulated call that may come back as arguments."""
        if not self._mesh.is_simulated or self._mesh.size == 1:
            return
        for index in planned.query.results_like_inputs:
            position = planned.signature.results[index].position
            self._of_results[results[index]] = planned.plan.schedule.outputs[position].layout

    def noted_for(self, arguments: Arguments) -> list[Layout | None] | None:
        """The noted layout of each of the arguments' tensors, or None if nothing at all is noted."""
        if not self._of_results:
            return None
        return list(map(self._of_results.get, arguments.tensors))

    def of_call(self, call: CallInputs) -> list[Layout | None]:
        """The layout of each of a call's tensors, or None for one that the caller has whole."""
        layouts = [self._of_dtensor(x, "A tensor") if is_dtensor(x) else None for x in call.closed_over]
        for name, x in zip(call.arguments.tensor_names, call.arguments.tensors):
            if is_dtensor(x):
                layouts.append(self._of_dtensor(x, f"Argument '{name}'"))
            else:
                layouts.append(self._of_results.get(x) if x.ndim else None)
        return layouts

    def _of_dtensor(self, x: Any, subject: str) -> Layout | None:
        from funcpar.runtime.dtensors import layout_of  # imports DTensor

        return layout_of(x, self._mesh.grid, lambda: subject)

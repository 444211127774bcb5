"""`Plan`: how one captured function runs on one mesh."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from funcpar.core.files import PathLike, as_path
from funcpar.errors import FileError
from funcpar.ir.schedule import SavedSchedule, Schedule
from funcpar.ir.timeline import Timeline
from funcpar.report.page import framed, page
from funcpar.report.plan_file import read_plan, write_plan
from funcpar.report.summary import Collective, Summary
from funcpar.report.text import describe


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How one function runs on one mesh, for arguments of given shapes. `print` it."""

    _summary: Summary
    _recipe: SavedSchedule
    in_specs: tuple[Any, ...]
    """A `P` for every tensor, in the structure of the positional arguments."""
    out_specs: Any
    """A `P` for every tensor, in the structure of the result."""
    program: ExportedProgram | None = None
    """The graph that was planned. A plan from a file has none; `shard(..., plan=plan).plan(*args)` has."""
    _timeline: Timeline | None = None

    @property
    def _schedule(self) -> Schedule:
        return self._recipe.schedule

    @property
    def time(self) -> float:
        """Predicted seconds per call."""
        return self._summary.time

    @property
    def peak_memory(self) -> int:
        """Predicted bytes on the fullest device, the arguments included."""
        return self._summary.peak_memory

    @property
    def gap(self) -> float:
        """`(cost - lower bound) / cost` of the search; 0.0 proves the plan optimal for the cost model and the
        chosen recomputation, before overlap and bucketing."""
        return self._summary.gap

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """In program order. Small ones that share a bucket count as one."""
        return tuple(exchange.collective for exchange in self._summary.exchanges)

    @property
    def kernels(self) -> Mapping[str, int]:
        """The number of forward uses of each fused op."""
        return dict(self._summary.kernels)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """The ops that run replicated because no rule covers them."""
        return self._summary.fallbacks

    def save(self, path: PathLike) -> None:
        """Writes the plan as versioned JSON, for `load_plan`."""
        write_plan(path, self._summary, self._recipe, (self.in_specs, self.out_specs))

    def html(self, path: PathLike) -> None:
        """Writes one web page that shows the layouts, the timeline, the memory and each collective's cause.
        It needs no other file and no network. In a notebook, a plan shows itself as this page."""
        try:
            as_path(path).write_text(page(self._summary), encoding="utf-8")
        except FileError:
            raise
        except OSError as error:
            raise FileError(
                f"Cannot write the page {path}: {error.strerror}. Choose another path."
            ) from error

    def _repr_html_(self) -> str:
        return framed(self._summary)

    def __str__(self) -> str:
        return describe(self._summary)

    def __repr__(self) -> str:
        return f"<Plan for {self._summary.title}: {len(self.collectives)} collectives>"


def load_plan(path: PathLike) -> Plan:
    """A plan that `Plan.save` wrote. Pass it to `shard(..., plan=plan)` to skip the search."""
    summary, recipe, specs = read_plan(path)
    return Plan(summary, recipe, *specs)

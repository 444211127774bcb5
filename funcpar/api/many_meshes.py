"""`CapturedCall`: one call of a function, captured once and then planned for any number of meshes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from funcpar.api.arguments import positional_names
from funcpar.api.cache.cache import StageCache
from funcpar.api.function import UserFunction
from funcpar.api.options import checked_options
from funcpar.core.hardware import Hardware
from funcpar.core.mesh import Mesh
from funcpar.planner.least_memory import NoPlanFitsError
from funcpar.planner.plan import Plan


class NoFit(NamedTuple):
    """The answer for a mesh on which no plan fits, in bytes on one device."""

    peak: int
    """The smallest peak that the search found."""
    memory_limit: int
    is_lower_bound: bool = False
    """Whether the arguments alone exceed the limit. Then there was no search, and `peak` is their share."""


class CapturedCall:
    """A call that gets the same plans as from `shard(fn, mesh, **options).plan(*args)`, with one capture.

    Capture asks a mesh only which kind of device it plans for, so the trace serves every simulated mesh of
    this hardware. The function must not call a sharded one, which is tied to a mesh of its own.
    """

    def __init__(
        self, fn: Callable[..., Any], args: tuple[Any, ...], hardware: Hardware, **options: Any
    ) -> None:
        mesh = Mesh(devices=1, hardware=hardware, simulate=True)
        self._function = UserFunction(fn, mesh, checked_options(mesh, **options), positional_names(fn))
        self._traced, self._inputs = StageCache(self._function).trace(
            self._function.arguments(args, {}), will_run=False, on_all_ranks=False
        )

    def plan(self, mesh: Mesh) -> Plan | NoFit:
        """Searches for the call's plan on the mesh."""
        cache = StageCache(dataclasses.replace(self._function, mesh=mesh))
        query = cache.query(self._traced, self._inputs)
        limit = int(query.request.memory_limit)
        # The search for the least memory is the longest of all, so it is spared where it cannot succeed.
        share_of_arguments = self._argument_bytes() // mesh.size
        if share_of_arguments > (query.last_resort or query.request).memory_limit:
            return NoFit(share_of_arguments, limit, is_lower_bound=True)
        try:
            return cache.plan(query).plan
        except NoPlanFitsError as error:
            return NoFit(error.peak, limit)

    def _argument_bytes(self) -> int:
        values = self._traced.graph.values
        return sum(values[each.position].nbytes for each in self._traced.signature.arguments)

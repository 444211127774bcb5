"""Lowers a timeline to one rank's program: straight-line local ops and collectives, as a `torch.fx` graph."""

from torch import fx

from funcpar.lower.bindings import with_bindings
from funcpar.lower.compiled import compiled
from funcpar.lower.lists import with_lists
from funcpar.lower.prepared_calls import with_prepared_calls
from funcpar.lower.program import lower
from funcpar.lower.reshards import lower_route
from funcpar.lower.seeding import drawing_from
from funcpar.lower.size_table import SizeTable
from funcpar.lower.stretches import Stretch, stretches_of
from funcpar.lower.views import with_fewer_views

__all__ = [
    "SizeTable",
    "Stretch",
    "compiled",
    "drawing_from",
    "lower",
    "lower_route",
    "streamlined",
    "stretches_of",
]


def streamlined(program: fx.Graph) -> fx.Graph:
    """Makes a program that is not compiled cheaper for the host to run. It changes the program in place."""
    for rewrite in (with_lists, with_fewer_views, with_prepared_calls, with_bindings):
        program = rewrite(program)
    return program

"""Lowers a timeline to one rank's program: straight-line local ops and collectives, as a `torch.fx` graph."""

from funcpar.lower.bindings import with_bindings
from funcpar.lower.compiled import compiled
from funcpar.lower.lists import with_lists
from funcpar.lower.program import lower, lower_route
from funcpar.lower.seeding import drawing_from
from funcpar.lower.size_table import SizeTable

__all__ = ["SizeTable", "compiled", "drawing_from", "lower", "lower_route", "with_bindings", "with_lists"]

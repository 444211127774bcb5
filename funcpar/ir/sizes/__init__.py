"""Restates a graph with symbolic sizes, and a schedule that was searched at one size, for other sizes.

A deep model repeats its ops, so each distinct op and layout is restated once, whatever the graph's length.
`shapes.py` does so for the graph, and `resized.py` for the schedule, with the splits of `cuts.py`. `peak.py`
finds a timeline's memory at those sizes.
"""

from funcpar.ir.sizes.cuts import SplitDimension
from funcpar.ir.sizes.peak import PeakAtAnySize
from funcpar.ir.sizes.resized import Resized, SymbolicSchedule
from funcpar.ir.sizes.shapes import Shapes

__all__ = ["PeakAtAnySize", "Resized", "Shapes", "SplitDimension", "SymbolicSchedule"]

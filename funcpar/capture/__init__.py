"""Capture turns a function and example arguments into one functional graph of ATen ops.

Start at `capture` in `trace.py`, which lists the steps. `tracer.py` runs the function, and `state/` follows
the Python objects that it reads and writes.
"""

from funcpar.capture.captured import Backward, Captured
from funcpar.capture.symbolic import SymbolicDims
from funcpar.capture.tape_order import TapeOrder
from funcpar.capture.trace import capture
from funcpar.core.capturing import is_capturing

__all__ = ["Backward", "Captured", "SymbolicDims", "TapeOrder", "capture", "is_capturing"]

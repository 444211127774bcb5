"""Finds out from the tape that an attention mask is made of causality, padding, a window and documents.

Models write such masks out, with an entry for each query and key. `reader.py` follows the ops that made one,
and describes each value on the way by a small table (`tables.py`). The first tables come from comparisons of
queries with keys (`comparisons.py`, `bands.py`). A pointwise op is simply run on its operands' tables, so any
spelling of the same mask is understood, at any length.
"""

from funcpar.capture.fusions.masks.reader import Masks, SimpleMask

__all__ = ["Masks", "SimpleMask"]

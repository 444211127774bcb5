"""Runs parts of a graph in loops, each turn on a slice of one dimension, such as the batch.

A loop is an axis in time (`core/turns.py`). Its nodes keep the shapes of whole tensors, and stand in the
graph once. `slicing.py` finds what each op does along that axis, `placement.py` sorts the ops into loops and
the stretches between them, and `rewrite.py` writes the graph in that order, with the nodes of `edges.py`
through which values enter and leave a loop. `strategies.py` adds the mesh's axes to an op's choice in time.
`early_backward.py` first moves a part of a later backward pass into forward, where a loop needs that.
"""

from funcpar.ir.loops.rewrite import with_loops
from funcpar.ir.loops.slicing import Slicing

__all__ = ["Slicing", "with_loops"]

"""The Python state around a trace: what the function read of it, and what it wrote there.

`watch` follows the function as it runs, and `reached` keeps a snapshot of each object that it comes to. From
those, `guard` checks that a later call would read the same, and `writes` repeats what the trace changed.
"""

from funcpar.capture.state.arguments import subtrees_of
from funcpar.capture.state.guard import Guard, Mismatch, State
from funcpar.capture.state.watch import is_object, watching
from funcpar.capture.state.writes import Stored, Writes

__all__ = ["Guard", "Mismatch", "State", "Stored", "Writes", "is_object", "subtrees_of", "watching"]

"""The Python state around a trace: what the function read of it, and what it wrote there.

`watch` follows the function as it runs, and `reached` keeps a snapshot of each object that it comes to. From
those, `guard` checks that a later call would read the same, and `writes` repeats what the trace changed.
"""

from funcpar.capture.state.arguments import ArgumentCopies, subtrees_of
from funcpar.capture.state.guard import Guard, Mismatch, State
from funcpar.capture.state.kinds import is_constant
from funcpar.capture.state.watch import Watch, watching
from funcpar.capture.state.writes import Writes

__all__ = ["ArgumentCopies", "Guard", "Mismatch", "State", "Watch", "Writes", "is_constant", "subtrees_of", "watching"]

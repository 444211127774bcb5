"""The Python state around a trace: what the function read of it, and what it wrote there.

`listener` follows the function as it runs, and `reached` keeps a snapshot of each object that it comes to.
From those, `guard` checks that a later call would read the same, and `writes` repeats what the trace changed.
`watch` puts them together for one trace. `effects` recognises what neither can stand for, such as a clock.
"""

from funcpar.capture.state.arguments import ArgumentCopies, is_object, subtrees_of
from funcpar.capture.state.describe import Stored
from funcpar.capture.state.guard import Guard, Mismatch, State
from funcpar.capture.state.listener import without_listening
from funcpar.capture.state.marks import copy_marks
from funcpar.capture.state.watch import watching
from funcpar.capture.state.writes import CallWrites, Writes

__all__ = [
    "ArgumentCopies",
    "CallWrites",
    "Guard",
    "Mismatch",
    "State",
    "Stored",
    "Writes",
    "copy_marks",
    "is_object",
    "subtrees_of",
    "watching",
    "without_listening",
]

"""Has a matmul make only those rows of its result that the function keeps, as in `logits[:, :-1]`.

The slice moves before the matmul, and the zeros with which autograd pads its gradient are put in after the
gradient's matmuls. Then all the large values have the same rows, so that one loop can go from the matmul
through the loss and back. `groups.py` finds where that can be done, and `rewrite.py` does it.
"""

from funcpar.capture.kept_rows.rewrite import with_kept_rows

__all__ = ["with_kept_rows"]

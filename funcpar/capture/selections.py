"""Lets a trace select labels with a mask, as long as the result goes only to `ctc_loss`.

Such a result's length depends on data. But `ctc_loss` is told the lengths, and so can take it with padding.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from funcpar._torch.tracing import really
from funcpar.capture.explain import depends_on_data, error_at_current_lines
from funcpar.errors import CaptureError

_SUBJECT = "a boolean mask's selection"
SELECTS = (torch.masked_select, Tensor.masked_select, Tensor.__getitem__)


class Selection(Tensor):
    """Stands for the integers that a mask has selected. It is no traced tensor, and has no data."""

    padded: Tensor
    """The selected entries, followed by all the others."""
    count: Tensor
    refusal: CaptureError
    """The error for any use but as the targets of `ctc_loss`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise CaptureError(depends_on_data(_SUBJECT))  # The function has left it in Python state.


def as_selection(args: Any) -> Selection | None:
    """Returns the result of one of `SELECTS`, if it selects integers with a mask of their own shape."""
    if len(args) != 2:
        return None
    labels, mask = args
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != labels.shape:
        return None
    if labels.dtype not in (torch.int32, torch.int64):
        return None
    with really():
        selection = torch.empty(0, device="meta").as_subclass(Selection)
    selection.padded = labels.flatten()[mask.flatten().logical_not().byte().argsort(stable=True)]
    selection.count = mask.sum()
    selection.refusal = error_at_current_lines(depends_on_data(_SUBJECT))
    return selection

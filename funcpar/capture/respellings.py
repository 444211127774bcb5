"""The torch functions that capture calls in another way, since their own code cannot be traced for all
arguments. Each entry takes the call, and returns its result, or None to leave the call as it was written."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar._torch.checks import check_all
from funcpar._torch.tracing import in_transform
from funcpar._torch.transforms import batch_dims
from funcpar.capture.selections import SELECTS, as_selection
from funcpar.core.nested import map_tensors


def _with_long_classes(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's kernels take classes as bytes, but the formulas that trace them do not."""
    args, kwargs = map_tensors(lambda x: x.long() if x.dtype == torch.uint8 else x, (args, kwargs))
    return func(*args, **kwargs)


def _one_hot_by_comparing(func: Any, input: Any = None, num_classes: int = -1) -> Tensor | None:
    """Under `torch.func.grad`, PyTorch's own looks at the values. It is left the calls that it refuses."""
    if not in_transform() or not isinstance(input, Tensor) or input.dtype != torch.int64 or num_classes <= 0:
        return None
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


def _bincount_of_fixed_length(
    func: Any, input: Any = None, weights: Any = None, minlength: int = 0
) -> Tensor | None:
    """Takes `minlength` for the length, as a count of each expert's tokens means it, and checks that."""
    is_vector = isinstance(input, Tensor) and input.ndim == 1 and input.dtype in (torch.int32, torch.int64)
    if not is_vector or weights is not None or minlength <= 0 or batch_dims(input):
        return None
    is_in_range = (input >= 0) & (input < minlength)
    check_all(is_in_range, "Under shard, bincount takes values from 0 to minlength - 1. Raise minlength.")
    bins = torch.where(is_in_range, input, 0).long()
    return bins.new_zeros(minlength).scatter_add(0, bins, torch.ones_like(bins))


RESPELLINGS: dict[Any, Callable[..., Tensor | None]] = {
    F.cross_entropy: _with_long_classes,
    F.nll_loss: _with_long_classes,
    F.one_hot: _one_hot_by_comparing,
    torch.bincount: _bincount_of_fixed_length,
    Tensor.bincount: _bincount_of_fixed_length,
    **dict.fromkeys(SELECTS, lambda func, *args, **kwargs: as_selection(args)),
}

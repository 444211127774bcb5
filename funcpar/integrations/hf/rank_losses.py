"""Makes a model that runs on all ranks' rows at once return a loss for each rank.

DDP averages the ranks' losses. That is not the loss of the joined batch: a mean over labels differs when the
ranks have unequal counts, and a sum differs always.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LOSSES = (F.cross_entropy, F.nll_loss, F.mse_loss, F.l1_loss, F.binary_cross_entropy_with_logits)


class NotJoinableError(Exception):
    """The model's results on the joined batch cannot be told apart by rank. Users never see this."""


class LossForEachRank(TorchFunctionMode):
    """Within it, PyTorch's losses reduce each rank's rows separately, and so return a vector.

    The model's arithmetic on a loss then broadcasts. Any other reduction to one number would mix the ranks'
    rows, as a router's balancing loss does, and raises `NotJoinableError`.
    """

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LOSSES:
            arguments = inspect.signature(func).bind(*args, **kwargs)
            arguments.apply_defaults()
            if arguments.arguments["reduction"] != "none" and arguments.arguments.get("weight") is None:
                return self._loss_by_rank(func, arguments.arguments)
        result = func(*args, **kwargs)
        is_number = isinstance(result, Tensor) and result.ndim == 0 and result.is_floating_point()
        if is_number and any(isinstance(x, Tensor) and x.ndim for x in (*args, *kwargs.values())):
            raise NotJoinableError
        return result

    def _loss_by_rank(self, loss: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
        terms = loss(**arguments | {"reduction": "none"}).reshape(self._ranks, -1)
        target = arguments["target"]
        if arguments["reduction"] == "sum":
            return terms.sum(1)
        if "ignore_index" not in arguments or target.is_floating_point():
            return terms.mean(1)
        counts = (target != arguments["ignore_index"]).reshape(self._ranks, -1).sum(1)
        # As in PyTorch, a rank without labels has a loss of NaN, and gradients of zero.
        return torch.where(counts > 0, terms.sum(1) / counts.clamp(min=1), torch.nan)

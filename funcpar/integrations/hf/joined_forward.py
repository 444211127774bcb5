"""The forward that the trainer has captured: the model's own, which can also run on all ranks' rows."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.pytree import tree_leaves, tree_map_only
from funcpar.api.values import constrain
from funcpar.core.spec import P
from funcpar.integrations.hf.rank_losses import LossForEachRank, NotJoinableError
from funcpar.integrations.hf.token_scores import TOKEN_SCORES, TokenScores

_PER_TOKEN = {"hidden_states", "last_hidden_state", "encoder_last_hidden_state", "encoder_hidden_states"}
_PER_TOKEN |= {"decoder_hidden_states", "start_logits", "end_logits", *TOKEN_SCORES}
_KNOWN_RESULTS = {"loss", "logits", *_PER_TOKEN}
"""The results that have one row for each of the batch's, or in the case of the loss for each rank."""


def is_per_token(name: str, result: Tensor) -> bool:
    """Whether the second dimension of one of the known results counts tokens."""
    return name in _PER_TOKEN or (name == "logits" and result.ndim > 2)


class JoinableForward:
    """A model's `forward` with two more keywords. Without them it is unchanged, so users can still call it.

    With `joined_ranks`, the batch is that many ranks' rows, and the loss has an element for each rank. With
    `only_loss`, no other result is returned, so none is kept or sent. With both, backward starts from the
    sum of the ranks' losses, which is returned beside them. The planner may then add loops.

    It is no closure, because a deep copy of the model must get a `forward` of its own.
    """

    def __init__(self, forward: Callable[..., Any], head: TokenScores | None, axes: tuple[str, ...]) -> None:
        self._forward = forward
        self._head = head
        self._axes = axes
        self.__signature__ = inspect.signature(forward)
        self.__name__ = "forward"

    def __call__(
        self, *args: Any, joined_ranks: int | None = None, only_loss: bool = False, **kwargs: Any
    ) -> Any:
        with contextlib.nullcontext() if joined_ranks is None else LossForEachRank(joined_ranks):
            if self._head is not None and kwargs.pop("fused_lm_head", False):
                results = self._head(self._forward, joined_ranks, *args, **kwargs)
            else:
                results = self._forward(*args, **kwargs)
        if only_loss and isinstance(results, Mapping) and "loss" in results:
            results = {"loss": results["loss"]}
        if joined_ranks is None:
            return results
        _check_by_row(results)
        # `shard_module` gathers every result of a call that returns no scalar, and these must stay split.
        total = torch.zeros(())
        if only_loss and "loss" in results:
            total, results = results["loss"].sum(), {"loss": results["loss"].detach()}
        return tree_map_only(Tensor, lambda x: constrain(x, P(self._axes)), results), total


def _check_by_row(results: Any) -> None:
    if not isinstance(results, Mapping):
        raise NotJoinableError
    for name, result in results.items():
        tensors = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if any(name not in _KNOWN_RESULTS or x.ndim == 0 for x in tensors):
            raise NotJoinableError

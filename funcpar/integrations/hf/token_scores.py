"""Answers TRL's `model(..., fused_lm_head=True)` from the model's ordinary logits.

TRL's own head loops over tiles, and on a GPU first drops the ignored tokens, which gives a shape that depends
on data. Neither can be planned. Here the planner sees plain ops, and may split the logits as it likes.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcpar.errors import ArgumentError
from funcpar.integrations.hf.batches import IGNORED_LABEL, ITEM_COUNT

_FIELDS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "log_probs": lambda logits, log_total, labels: logits.gather(-1, labels[..., None])[..., 0] - log_total,
    "entropy": lambda logits, log_total, _: log_total - (_probabilities(logits, log_total) * logits).sum(-1),
    "log_sum_sq_probs": lambda logits, log_total, _: ((2 * logits).logsumexp(-1) - 2 * log_total).detach(),
    "mean_logits": lambda logits, log_total, _: logits.detach().mean(-1),
    "is_top1": lambda logits, log_total, labels: logits.argmax(-1) == labels,
}
"""Each score of a token, from its logits, the log of the sum of their exponentials, and its label."""
TOKEN_SCORES = frozenset({*_FIELDS, "label_mask"})


class TokenScores:
    """The head that TRL has put on a model, with the settings that TRL gave it."""

    def __init__(self, settings: dict[str, Any], model: Any) -> None:
        self._temperature = settings.get("temperature", 1.0)
        self._fields = sorted({"log_probs", *settings.get("outputs", _FIELDS)})
        self._result_type = settings["FusedCausalLMOutput"]
        self._router_weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        if settings.get("cast_lm_head_to_fp32"):
            raise ArgumentError("funcpar's Trainer cannot honour cast_lm_head_to_fp32. Leave it out.")

    @staticmethod
    def of(model: Any) -> "TokenScores | None":
        """The model's head, or None if TRL has not given it one. TRL keeps its settings in a closure."""
        if not inspect.ismethod(model.forward):
            return None
        variables = inspect.getclosurevars(model.forward)
        settings = {**variables.globals, **variables.nonlocals}
        return TokenScores(settings, model) if "FusedCausalLMOutput" in settings else None

    def __call__(self, forward: Callable[..., Any], ranks: int | None, /, *args: Any, **kwargs: Any) -> Any:
        """What TRL's head returns. If the rows are those of several `ranks`, there is a loss for each."""
        for name in ("support_ids", "score_ids"):
            if kwargs.pop(name, None) is not None:
                raise ArgumentError(f"funcpar's Trainer cannot pass {name} to TRL's head. Use TRL's trainer.")
        labels, shifted = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        item_count = kwargs.pop(ITEM_COUNT, None)
        router_weight = kwargs.pop("router_aux_loss_coef", None)
        outputs = forward(*args, **kwargs | {"use_cache": False, "return_dict": True})

        if shifted is None:
            # Shifting the labels, and cutting the last scores off, saves a copy of the logits. Prompt tuning
            # puts tokens of its own in front, which have no labels.
            virtual_tokens = outputs.logits.shape[1] - labels.shape[1]
            shifted = F.pad(labels, (virtual_tokens, 1), value=IGNORED_LABEL)[:, 1:]
            scores = {name: x[:, :-1] for name, x in self._scores(outputs.logits, shifted).items()}
        else:
            scores = self._scores(outputs.logits, shifted)

        def total(x: Tensor) -> Tensor:
            return x.sum() if ranks is None else x.sum(1).reshape(ranks, -1).sum(1)

        if item_count is None:
            item_count = total(scores["label_mask"]).clamp(min=1)
        loss = -total(scores["log_probs"]) / item_count
        router_loss = outputs.get("aux_loss")
        if router_loss is not None:
            loss = loss + (self._router_weight if router_weight is None else router_weight) * router_loss
        return self._result_type(loss=loss, aux_loss=router_loss, **scores)

    def _scores(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self._temperature != 1:
            logits = logits / self._temperature
        has_label = labels != IGNORED_LABEL
        operands = logits, logits.logsumexp(-1), labels.clamp(min=0)
        scores = {name: _FIELDS[name](*operands).masked_fill(~has_label, 0) for name in self._fields}
        return scores | {"label_mask": has_label}


def _probabilities(logits: Tensor, log_total: Tensor) -> Tensor:
    return (logits - log_total[..., None]).exp()

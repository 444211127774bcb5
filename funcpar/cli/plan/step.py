"""Makes a model's whole training step, with arguments on the meta device, and captures it."""

from typing import Any

import torch
from torch import Tensor

from funcpar.api.many_meshes import CapturedCall
from funcpar.cli.plan.causes import cause_of
from funcpar.cli.plan.precisions import Precision
from funcpar.core.hardware import Hardware
from funcpar.errors import CaptureError
from funcpar.optim import adamw

Weights = dict[str, Tensor]

TOKENS_NAME, STATE_NAME, WEIGHTS_NAMES = "tokens", "state", ("params", "frozen")
"""The names of the step's arguments, with which the names of a plan's tensors begin."""


def capture_step(
    model: Any, precision: Precision, shape: tuple[int, int], hardware: Hardware, memory_limit: int | None
) -> CapturedCall:
    """Captures the loss, the gradients and AdamW's update, for a batch of tokens of this shape."""
    optimizer = adamw(state_dtype=precision.state)
    has_autocast = precision.compute != precision.weights

    def loss_of(params: Weights, frozen: Weights, tokens: Tensor) -> Tensor:
        inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        with torch.autocast(tokens.device.type, precision.compute, enabled=has_autocast):
            return torch.func.functional_call(model, (params, frozen), (), inputs).loss

    def train_step(params: Weights, state: Any, frozen: Weights, tokens: Tensor) -> tuple[Any, ...]:
        grads, loss = torch.func.grad_and_value(loss_of)(params, frozen, tokens)
        return *optimizer.update(params, grads, state), loss

    params = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    frozen = {name: p.detach() for name, p in model.named_parameters() if not p.requires_grad}
    arguments = params, optimizer.init(params), frozen, torch.zeros(shape, dtype=torch.long, device="meta")
    try:
        return CapturedCall(train_step, arguments, hardware, memory_limit=memory_limit, donate_argnums=(0, 1))
    except Exception as error:  # the model's own code runs here, and may raise anything
        raise CaptureError(
            f"The step of {type(model).__name__} cannot be captured ({cause_of(error)}): check the config "
            "and the sizes, or plan it in Python with funcpar.shard to see the whole error."
        ) from error

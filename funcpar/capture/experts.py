"""Traces transformers' layers of experts as funcpar's ops, which have fixed shapes and can be split.

All those layers share one interface: a few attributes that describe the weights, the model's own gate, and a
choice among implementations that compute the same. The model's gate runs as it is written, between `project`
and `project_and_sum`. If `fusions/experts.py` knows that gate, it makes one op of the three.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from funcpar._torch.cuda_autocast import autocast_dtype
from funcpar.capture.devices import without_autocast
from funcpar.ops.experts.matmul import routed_matmul

_INTERFACE = "transformers.integrations.moe"
_WITHOUT_AUTOCAST = ("auto_experts_forward", "grouped_mm_experts_forward")
"""The implementations on PyTorch's grouped matmul, which keeps the weights' dtype under autocast."""


def choose_implementation(original: Callable[..., Any], interface: Any, name: Any, default: Any) -> Any:
    """Takes the place of `ExpertsInterface.get_interface`. An implementation of the user's own, or one for
    quantised weights, may compute anything, and is left as it is."""
    chosen = original(interface, name, default)
    module, function = getattr(chosen, "__module__", None) or "", getattr(chosen, "__name__", None)
    if module == _INTERFACE and function in _WITHOUT_AUTOCAST:
        return functools.partial(_forward, follows_autocast=False)
    is_batched = module == _INTERFACE and function == "batched_mm_experts_forward"
    if is_batched or (chosen is default and module.startswith("transformers.models.")):
        return functools.partial(_forward, follows_autocast=True)
    return chosen


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, follows_autocast: bool
) -> Tensor:
    ids, weights, transposed = top_k_index, top_k_weights, module.is_transposed
    up, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    dtype = up.dtype
    if follows_autocast and dtype != torch.float64:
        dtype = autocast_dtype() or dtype
    up_bias = down_bias = None
    if module.has_bias:
        up_bias = (module.gate_up_proj_bias if module.has_gate else module.up_proj_bias).to(dtype)
        down_bias = module.down_proj_bias.to(dtype)

    projected = project(hidden_states.to(dtype), ids, up.to(dtype), up_bias, transposed)
    hidden = (module._apply_gate(projected) if module.has_gate else module.act_fn(projected)).to(dtype)
    if getattr(module, "has_post_expert_norm", False):
        rows = project(hidden, ids, down.to(dtype), down_bias, transposed)
        y = _weighted_sum(module._apply_post_expert_norm(rows, ids.flatten()), weights)
    else:
        y = project_and_sum(hidden, ids, weights, down.to(dtype), transposed)
        if down_bias is not None:
            y = y + _weighted_biases(ids, weights, down_bias)
    return y.to(hidden_states.dtype)


def project(x: Tensor, ids: Tensor, matrices: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """Applies each chosen expert's linear layer, and returns a row for each choice of each token. `x` has
    such rows too, or one for each token."""
    if has_torch_function((x,)):
        return handle_torch_function(project, (x,), x, ids, matrices, bias, transposed)
    tokens, choices = ids.shape
    by_choice = x.unsqueeze(1) if x.shape[0] == tokens else x.unflatten(0, (tokens, choices))
    rows = routed_matmul(by_choice, ids, matrices, transposed)
    if bias is not None:
        rows = rows + routed_matmul(x.new_ones((tokens, 1, 1)), ids, bias.unsqueeze(2))
    return rows.flatten(0, 1)


def project_and_sum(
    hidden: Tensor, ids: Tensor, weights: Tensor, matrices: Tensor, transposed: bool
) -> Tensor:
    """Applies each chosen expert's matrix to its row of `hidden`, and sums each token's weighted results."""
    if has_torch_function((hidden,)):
        return handle_torch_function(project_and_sum, (hidden,), hidden, ids, weights, matrices, transposed)
    # The weights go on before the matmul. Its result is then not kept for backward, and may be a partial sum.
    weighted = (hidden.unflatten(0, ids.shape) * weights.unsqueeze(2)).to(hidden.dtype)
    return routed_matmul(weighted, ids, matrices, transposed).sum(1, dtype=hidden.dtype)


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows.unflatten(0, weights.shape) * weights.unsqueeze(2)).sum(1).to(rows.dtype)


def _weighted_biases(ids: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Sums the weighted biases of each token's experts, as a matmul over all experts."""
    is_chosen = ids.unsqueeze(2) == torch.arange(biases.shape[0], device=ids.device)
    with without_autocast():
        return torch.where(is_chosen, weights.unsqueeze(2), 0).sum(1).to(biases.dtype) @ biases

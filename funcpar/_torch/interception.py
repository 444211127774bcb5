"""Looks into calls that a torch function mode cannot see by itself, and at gradient hooks."""

import functools
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy

from funcpar._torch.autograd import earlier_nodes
from funcpar._torch.wrappers import FORM_HOOK

StopRecomputation = torch.utils.checkpoint._StopRecomputationError
"""The exception that ends a checkpoint's second run of its function. It has no public name."""


def is_from_checkpoint(error: BaseException) -> bool:
    """Returns whether the error was raised within `torch.utils.checkpoint`."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_filename == torch.utils.checkpoint.__file__ for frame, _ in frames)


ATTENTION_KERNELS = (
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
)
"""The ops that `scaled_dot_product_attention` becomes on a GPU."""


def policy_saves(mode: Any, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    """Returns whether a selective checkpoint keeps an op's result. `mode` is its context for forward."""
    if op in torch.utils.checkpoint.SAC_IGNORED_OPS:
        return False
    context = torch.utils.checkpoint.SelectiveCheckpointContext(is_recompute=False)
    context.op_output = result  # The constructor of PyTorch 2.11 does not take it.
    policy = mode.policy_fn(context, op, *args, **kwargs)
    return policy in (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


@functools.cache
def seen_into(function: Any) -> Callable[..., Any]:
    """Copies one of PyTorch's Python functions, without the first step in which it hands itself to a mode.

    The mode then sees the calls inside it. `torch.overrides.redispatch_function` is missing from 2.11.
    """
    asks_for_mode = ("has_torch_function", "has_torch_function_variadic")
    namespace = function.__globals__ | dict.fromkeys(asks_for_mode, lambda *tensors: False)
    return types.FunctionType(function.__code__, namespace, function.__name__, function.__defaults__)


class EncoderCall(NamedTuple):
    """The arguments of a running `nn.TransformerEncoder.forward`."""

    encoder: nn.TransformerEncoder
    src: Tensor
    mask: Tensor | None
    padding: Tensor | None


def calling_encoder() -> EncoderCall | None:
    """Returns the call of `nn.TransformerEncoder` that is running the current layer, or None if none is.

    No hook sees a direct call of `forward`, so this reads its frame. It counts frames, so only the
    replacement for `Patch.ENCODER_LAYER_CALL` may call it.
    """
    caller = sys._getframe(3)  # Between it and this frame are the patch's wrapper and the replacement.
    if caller.f_code is not nn.TransformerEncoder.forward.__code__:
        return None
    variables = caller.f_locals
    return EncoderCall(
        variables["self"], variables["src"], variables["mask"], variables["src_key_padding_mask"]
    )


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Returns whether the tensor has a gradient hook other than the one that funcpar puts on split ones."""
    if any(key != FORM_HOOK for key in tensor._backward_hooks or ()):
        return True
    return bool(tensor._post_accumulate_grad_hooks)


def has_outside_autograd(tensors: list[Tensor]) -> bool:
    """Returns whether one of the tensors has a gradient hook, or was computed from another of them."""
    if any(map(has_gradient_hooks, tensors)):
        return True
    tensor_ids = {id(tensor) for tensor in tensors}
    grad_fns = {tensor.grad_fn for tensor in tensors if tensor.grad_fn}
    for node in earlier_nodes(grad_fns):
        if node in grad_fns or id(getattr(node, "variable", None)) in tensor_ids:
            return True
    return False


def function_modes() -> tuple[Any, ...]:
    """Returns the class of each active `TorchFunctionMode`, with its device if it is a `torch.device`'s."""
    modes = torch.overrides._get_current_function_mode_stack()
    return tuple((type(mode), getattr(mode, "device", None)) for mode in modes)

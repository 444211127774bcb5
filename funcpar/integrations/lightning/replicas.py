"""Keeps the ranks' copies of whole parameters and buffers alike, as DDP does."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from funcpar.runtime.world import world_agreement

_AVERAGING = "averaging gradients"


def take_rank_0s(tensors: Iterable[Tensor]) -> None:
    """Overwrites each tensor with rank 0's."""
    world_agreement().pool("taking rank 0's parameters and buffers")
    for tensor in tensors:
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, 0)
        if not tensor.is_contiguous():
            tensor.detach().copy_(dense)


def average_gradients(parameters: Mapping[str, Tensor], reduce_dtype: torch.dtype | None) -> None:
    """Gives each parameter the mean of the ranks' gradients. One that no rank has used keeps having none."""
    facts = [("used", name) for name, parameter in parameters.items() if parameter.grad is not None]
    used = world_agreement().pool(_AVERAGING, facts).get("used", ())
    for name, parameter in parameters.items():
        if name in used:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = mean_over_ranks(gradient, reduce_dtype)


def mean_over_ranks(gradient: Tensor, reduce_dtype: torch.dtype | None) -> Tensor:
    """Returns the mean as a new tensor. The ranks must just have agreed on which gradient this is."""
    term = gradient.to(reduce_dtype or gradient.dtype) / dist.get_world_size()
    dist.all_reduce(term)
    return term.to(gradient.dtype)

"""Runs a sharded module on each rank's arguments in turn, and hands each rank its own result.

Of a user's code nothing is known, so the ranks' batches cannot be joined: a row may depend on the other rows,
or on the length to which it is padded. In a turn all ranks work on one rank's arguments, just as they are.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from funcpar._torch.modules import holding
from funcpar._torch.pytree import tree_leaves, tree_map_only
from funcpar.api.values import from_local, gather
from funcpar.api.warning import warn_at_callers_line
from funcpar.capture.trace import is_static_result
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P
from funcpar.errors import RankError
from funcpar.integrations.own_results import own_result
from funcpar.runtime.world import world_agreement

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of one call."""

_RANKS_THAT_MAY_TAKE_TURNS = 2
"""Up to this many ranks, taking turns costs too little to warn of."""


class RankCalls(NamedTuple):
    """The calls that the ranks make of one module."""

    own: Call
    outlines: list[Call]
    """Each rank's call, with meta tensors."""


def share_calls(call: Call, is_willing: bool = True) -> RankCalls | None:
    """Tells the ranks of each other's calls. It gives None if any is unwilling, or they cannot take turns."""
    can_be_sent = all(isinstance(x, Tensor) or is_static_result(x) for x in tree_leaves(call))
    outline = tree_map_only(Tensor, _without_data, call) if is_willing and can_be_sent else None
    outlines: list[Any] = world_agreement().share(outline)
    if any(each is None for each in outlines):
        return None
    kinds = {tuple((x.dtype, x.requires_grad) for x in _tensors_of(each)) for each in outlines}
    return RankCalls(call, outlines) if len(kinds) == 1 else None


def run_in_turns(module: nn.Module, calls: RankCalls, mesh: Mesh) -> Any:
    """Returns what the module's plain `forward` would return for this rank's call."""
    if mesh.size > _RANKS_THAT_MAY_TAKE_TURNS:
        warn_at_callers_line(
            f"The {mesh.size} ranks' batches cannot be joined without the risk of changing the numbers of a "
            f"{type(module).__name__}, so they run one after another, which is slow. See docs/lightning.md."
        )
    all_calls = _calls_with_data(calls, mesh)
    results: list[Any] = [None] * mesh.size
    for rank in reversed(range(mesh.size)):  # Rank 0 comes last, since DDP keeps only its changes to buffers.
        args, kwargs = all_calls[rank]
        with _on_copies_of_buffers(module) if rank else contextlib.nullcontext():
            results[rank] = module.forward(*args, **kwargs)

    tensors_by_rank = list(map(_tensors_of, results))
    if len({len(tensors) for tensors in tensors_by_rank}) > 1:
        raise RankError(f"A {type(module).__name__} returns another number of tensors on each rank.")
    own_tensors = [own_result(by_rank, mesh) for by_rank in zip(*tensors_by_rank)]
    return _with_tensors(results[dist.get_rank()], own_tensors)


def _calls_with_data(calls: RankCalls, mesh: Mesh) -> list[Call]:
    """Sends each rank's tensors to all. Their gradients come back to their own rank."""
    flat = [_ScaleGradient.apply(x.flatten(), mesh.size) for x in _tensors_of(calls.own)]
    joined = gather(from_local(flat, mesh, P(mesh.axis_names)))
    tensors_by_rank: list[list[Tensor]] = [[] for _ in calls.outlines]
    for whole, likes in zip(joined, zip(*map(_tensors_of, calls.outlines)), strict=True):
        pieces = whole.split([like.numel() for like in likes])
        for tensors, piece, like in zip(tensors_by_rank, pieces, likes):
            tensors.append(piece.view(like.shape))
    return [_with_tensors(outline, tensors) for outline, tensors in zip(calls.outlines, tensors_by_rank)]


class _ScaleGradient(torch.autograd.Function):
    """Undoes, for a module's arguments, the division by which its parameters get the ranks' mean."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * ctx.factor, None


def _on_copies_of_buffers(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    replacements: dict[int, Tensor] = {id(parameter): parameter for parameter in module.parameters()}
    replacements |= {id(buffer): buffer.clone() for buffer in module.buffers()}
    return holding(module, replacements)


def _without_data(x: Tensor) -> Tensor:
    requires_grad = x.requires_grad and torch.is_grad_enabled()
    return torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=requires_grad)


def _tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """Returns the tree with these tensors in place of its own."""
    remaining = iter(tensors)
    return tree_map_only(Tensor, lambda _: next(remaining), tree)

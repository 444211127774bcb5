"""Runs a sharded module on each rank's arguments in turn, and hands each rank its own result.

That serves where the ranks' batches cannot be joined, since a row may depend on the other rows, or on the
length to which it is padded. In a turn all ranks work on one rank's arguments, just as they are.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from funcpar._torch.modules import holding
from funcpar._torch.pytree import tree_leaves, tree_map_only
from funcpar.api.warning import warn_at_callers_line
from funcpar.core.mesh import Mesh
from funcpar.errors import RankError
from funcpar.integrations.own_results import own_result

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of one call."""

_RANKS_THAT_MAY_TAKE_TURNS = 2
"""Up to this many ranks, taking turns costs too little to warn of."""


def run_in_turns(module: nn.Module, calls: Sequence[Call], mesh: Mesh, page: str) -> Any:
    """Returns what the module's plain `forward` would return for this rank's call, given every rank's.

    `page` is the page of the manual to which the warning points.
    """
    name = type(module).__name__
    if mesh.size > _RANKS_THAT_MAY_TAKE_TURNS:
        warn_at_callers_line(
            f"The {mesh.size} ranks' batches cannot be joined without the risk of changing the numbers of a "
            f"{name}, so they run one after another, which is slow. {page} lists the causes."
        )
    results: list[Any] = [None] * mesh.size
    for rank in reversed(range(mesh.size)):  # Rank 0 comes last, since DDP keeps only its changes to buffers.
        args, kwargs = calls[rank]
        with _on_copies_of_buffers(module) if rank else contextlib.nullcontext():
            results[rank] = module.forward(*args, **kwargs)

    tensors_by_rank = list(map(tensors_of, results))
    if len({len(tensors) for tensors in tensors_by_rank}) > 1:
        raise RankError(
            f"A {name} returns another number of tensors on each rank. Give all batches the same keys."
        )
    own_tensors = [own_result(by_rank, mesh) for by_rank in zip(*tensors_by_rank)]
    return with_tensors(results[dist.get_rank()], own_tensors)


def _on_copies_of_buffers(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    replacements: dict[int, Tensor] = {id(parameter): parameter for parameter in module.parameters()}
    replacements |= {id(buffer): buffer.clone() for buffer in module.buffers()}
    return holding(module, replacements)


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """Returns the tree with these tensors in place of its own."""
    remaining = iter(tensors)
    return tree_map_only(Tensor, lambda _: next(remaining), tree)

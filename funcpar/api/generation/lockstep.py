"""Keeps the ranks' copies of transformers' loop alike: their prompts, their draws and when they stop."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from funcpar.core.mesh import Mesh
from funcpar.errors import RankError
from funcpar.runtime import is_dtensor, together
from funcpar.runtime.checksums import checksum
from funcpar.runtime.generators import default_generator, using_rank_0s_states
from funcpar.runtime.world import wait_for_all_ranks, world_agreement

_ACTIVITY = "calling generate, which must not be under `if rank == 0`"
_FIX = "Call generate on every rank, not under `if rank == 0`: each rank holds a part of the model."


@contextlib.contextmanager
def generating_together(mesh: Mesh) -> Iterator[None]:
    """Encloses a call of `generate`. All ranks draw rank 0's random numbers, and share any error."""
    if mesh.is_simulated:
        yield
        return
    mesh.check_world()
    with together(mesh):
        wait_for_all_ranks(_ACTIVITY, _FIX)
        devices = dict.fromkeys([torch.device("cpu"), mesh.device])
        with using_rank_0s_states(list(map(default_generator, devices)), world_agreement(), _ACTIVITY):
            yield


def require_same_prompts(arguments: dict[str, Any], mesh: Mesh) -> None:
    """Raises on every rank unless all pass the same tensors to `generate`."""
    if mesh.is_simulated:
        return
    own = {
        name: (tuple(x.shape), checksum(x))
        for name, x in arguments.items()
        if isinstance(x, Tensor) and not is_dtensor(x)
    }
    agreement = world_agreement()
    if len(agreement.pool(_ACTIVITY, [("prompts", frozenset(own.items()))])["prompts"]) == 1:
        return
    rank_0s, *others = agreement.share(own)
    for rank, its in enumerate(others, 1):
        for name in sorted(rank_0s.keys() | its.keys()):
            if rank_0s.get(name) != its.get(name):
                agreement.end(
                    RankError(
                        f"Ranks 0 and {rank} pass different '{name}' to generate(), but all ranks decode one "
                        "batch together. Pass the same prompts on every rank. Or pad each rank's own on the "
                        "left to one length, and join them with funcpar.from_local(batch, mesh, spec)."
                    )
                )


class SharedStop(StoppingCriteriaList):
    """The loop's stopping criteria, such that a sequence ends on all ranks if it ends on any.

    Some criteria differ between ranks by nature, such as `max_time`. The loop asks after each new token, so
    this is also where the ranks compare their tokens, and where it shows how many steps may follow.
    """

    def __init__(self, criteria: StoppingCriteriaList, mesh: Mesh) -> None:
        super().__init__(criteria)
        self._mesh = mesh
        self.length: int | None = None
        """How many tokens the sequences had when the loop last asked. None until the prompt has been read."""

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        self.length = input_ids.shape[1]
        is_done = super().__call__(input_ids, scores, **kwargs)
        if self._mesh.is_simulated or self._mesh.size == 1:
            return is_done
        done_here, newest_tokens = torch.stack([is_done, input_ids[:, -1]]).tolist()
        agreement = world_agreement()
        facts = [("done", tuple(done_here)), ("tokens", tuple(newest_tokens))]
        pooled = agreement.pool("deciding whether generate stops", facts)
        if len(pooled["tokens"]) > 1:
            agreement.end(
                RankError(
                    "The ranks picked different tokens in generate(). Give every rank the same options and "
                    "logits processors, and let those draw only from PyTorch's default generators."
                )
            )
        if len(pooled["done"]) == 1:
            return is_done
        return torch.tensor([any(votes) for votes in zip(*pooled["done"])], device=is_done.device)

"""Tells whether the pieces that the ranks hold belong to one tensor.

Shapes and layouts do not say so: two layers' weights have the same. So results, parameters and gradients
carry a note of where they came from, which is the same on every rank. A tensor without one, such as the sum
of two others, matches any.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from funcpar._torch.wrappers import local_of
from funcpar.errors import RankError
from funcpar.runtime.agreement import Agreement
from funcpar.runtime.ranks import dtensor_type

_NOTE = "_funcpar_origin"


def mark_results(results: Sequence[Tensor], call: int) -> None:
    """Notes on each DTensor which call made it."""
    dtensor = dtensor_type()
    assert dtensor is not None
    for at, x in enumerate(results):
        if isinstance(x, dtensor):
            vars(x)[_NOTE] = call, at


def mark_memory(piece: Tensor, origin: str) -> None:
    """Notes the origin on a piece's memory, so that it survives `detach` and `state_dict`. Memory that has
    two origins keeps neither, since another rank may have copied where this one did not."""
    notes = vars(piece.untyped_storage())
    notes[_NOTE] = origin if notes.get(_NOTE, origin) == origin else None


def _origins(x: Tensor) -> tuple[str | None, str | None]:
    """The notes on the tensor, and on its memory."""
    made = vars(x).get(_NOTE)
    piece = local_of(x)
    memory = vars(piece.untyped_storage()).get(_NOTE) if type(piece) is Tensor else None
    return made and f"result {made[1]} of call {made[0]}", memory


def _described(name: str, x: Any) -> str:
    return f"{name} as {x.dtype}{list(x.shape)} in {x.placements} on a mesh {tuple(x.device_mesh.shape)}"


def require_same(
    agreement: Agreement, activity: str, verb: str, tensors: Sequence[tuple[str, Tensor]]
) -> None:
    """Raises on every rank unless all are in this activity, with pieces of the same named DTensors."""
    mine = [(_described(name, x), *_origins(x)) for name, x in tensors]
    digest = hashlib.sha256(repr(mine).encode()).digest()
    if len(agreement.pool(activity, [("tensors", digest)])["tensors"]) == 1:
        return
    nothing = ("no more tensors", None, None)
    for each_ranks in itertools.zip_longest(*agreement.share(mine), fillvalue=nothing):
        for aspect in zip(*each_ranks):
            known = [(rank, text) for rank, text in enumerate(aspect) if text is not None]
            if other := next((each for each in known if each[1] != known[0][1]), None):
                agreement.end(
                    RankError(
                        f"Rank {known[0][0]} {verb} {known[0][1]}, but rank {other[0]} {verb} {other[1]}. "
                        "The pieces would not make one tensor. Give every rank the same tensors, in the same "
                        "order."
                    )
                )

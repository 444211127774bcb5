"""Checks that the pieces that the ranks hold belong to one tensor, before they are gathered or saved.

The ranks compare each tensor's shape and layout, and the notes that `origins.py` has put on it. A tensor
without a note, such as the sum of two others, matches any.
"""

import hashlib
import itertools
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from funcpar._torch.memory import version_of
from funcpar._torch.wrappers import local_of
from funcpar.errors import RankError
from funcpar.runtime.agreement import HANDLING_INTERRUPT, Agreement

STORAGE_ORIGIN = "_funcpar_origin"
"""The attribute of a piece's storage that says where the piece came from."""

NamedTensors = Sequence[tuple[str, Tensor]]


class _PieceIdentity(NamedTuple):
    """Says, in words for an error, which tensor a rank's piece is of. A field that is None matches any."""

    description: str
    result_of: str | None = None
    storage_origin: str | None = None


def _identify(name: str, tensor: Any) -> _PieceIdentity:
    grid = tuple(tensor.device_mesh.shape)
    description = f"{name} as {tensor.dtype}{list(tensor.shape)} in {tensor.placements} on a mesh {grid}"
    result_of = None
    if made_by := getattr(tensor, "_made_by", None):
        call, position = made_by
        result_of = f"result {position} of call {call}"
    piece = local_of(tensor)
    storage_origin = vars(piece.untyped_storage()).get(STORAGE_ORIGIN) if type(piece) is Tensor else None
    return _PieceIdentity(description, result_of, storage_origin)


def require_same_tensors(agreement: Agreement, activity: str, verb: str, tensors: NamedTensors) -> None:
    """Raises on every rank unless all are in this activity, with pieces of the same DTensors.

    `verb` says what a rank does with the tensors, such as "saves".
    """
    identities = [_identify(name, tensor) for name, tensor in tensors]
    digest = hashlib.sha256(repr(identities).encode()).digest()
    if len(agreement.pool(activity, [("tensors", digest)])["tensors"]) == 1:
        return
    absent = _PieceIdentity("no more tensors")
    for identity_by_rank in itertools.zip_longest(*agreement.share(identities), fillvalue=absent):
        for field_by_rank in zip(*identity_by_rank):
            known = {rank: text for rank, text in enumerate(field_by_rank) if text is not None}
            if len(set(known.values())) > 1:
                first = min(known)
                other = min(rank for rank in known if known[rank] != known[first])
                agreement.end(
                    RankError(
                        f"Rank {first} {verb} {known[first]}, but rank {other} {verb} {known[other]}. The "
                        "pieces would not make one tensor. Give every rank the same tensors, in the same "
                        "order."
                    )
                )


def require_same_changes(agreement: Agreement, activity: str, tensors: NamedTensors) -> None:
    """Raises on every rank if the ranks have not changed their pieces alike.

    They may have edited split parameters in different ways, or a Ctrl-C may have stopped them at different
    points of a change to these DTensors.
    """
    versions = tuple(0 if tensor.is_inference() else version_of(tensor) for _, tensor in tensors)
    stopped_in_step = bool(tensors) and agreement.is_handling_interrupt and _was_optimizer_interrupted()
    facts = [
        ("versions", hash(versions)),
        ("in a step", stopped_in_step),
        ("edits", agreement.edits.report()),
    ]
    pooled = agreement.pool(activity, facts)
    if HANDLING_INTERRUPT in pooled and (len(pooled["versions"]) > 1 or True in pooled["in a step"]):
        agreement.edits.forget()
        agreement.end(
            RankError(
                "The Ctrl-C came while the ranks were changing their pieces in place, as an optimizer's step "
                "does, so the pieces may be of different steps. Nothing was saved, and an earlier checkpoint "
                "is unchanged. Let a signal handler set a flag instead, and save between steps."
            )
        )
    require_same_edits(agreement, pooled["edits"])


def require_same_edits(agreement: Agreement, reports: set[tuple[int, str]]) -> None:
    """Raises on every rank if the ranks have edited their pieces of split parameters in different ways.

    `reports` are the distinct values of the ranks' `agreement.edits.report()`.
    """
    agreement.edits.forget()
    if len(reports) > 1:
        agreement.end(
            RankError(
                "Since the last call, the ranks' changes to their pieces of split parameters differ, "
                f"from '{max(name for _, name in reports)}' on. Make the same edits and optimizer steps "
                "on every rank, with the same values."
            )
        )


def _was_optimizer_interrupted() -> bool:
    """Returns whether the exception that is being handled arose within an optimizer's step.

    The tensors' versions may not show it, since a `_foreach` op that was cut short has counted no change.
    """
    for frame, _ in traceback.walk_tb(sys.exc_info()[2]):
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), Optimizer):
            return True
    return False

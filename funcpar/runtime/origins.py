"""Tells whether the pieces that the ranks hold belong to one tensor.

Shapes and layouts do not say so: two layers' weights have the same. So results, parameters and gradients
carry a note of where they came from, which is the same on every rank. A tensor without one, such as the sum
of two others, matches any.
"""

import hashlib
import itertools
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from funcpar._torch.memory import version_of
from funcpar._torch.wrappers import local_of
from funcpar.errors import RankError
from funcpar.runtime.agreement import Agreement
from funcpar.runtime.edits import watch_edits
from funcpar.runtime.ranks import is_dtensor

_NOTE = "_funcpar_origin"


def mark_results(results: Sequence[Tensor], call: int) -> None:
    """Notes on each split tensor which call made it."""
    from funcpar.runtime.split.tensor import SplitTensor  # imports DTensor

    for at, x in enumerate(results):
        if isinstance(x, SplitTensor):
            x._made_by = call, at


def mark_memory(piece: Tensor, origin: str) -> None:
    """Notes the origin on a piece's memory, so that it survives `detach` and `state_dict`. Memory that has
    two origins keeps neither, since another rank may have copied where this one did not."""
    notes = vars(piece.untyped_storage())
    notes[_NOTE] = origin if notes.get(_NOTE, origin) == origin else None


def mark_parameters(module: nn.Module) -> None:
    for name, x in module.named_parameters():
        if is_dtensor(x):
            mark_memory(local_of(x), f"the parameter '{name}'")
            watch_edits(x, name)


def _origins(x: Tensor) -> tuple[str | None, str | None]:
    """The notes on the tensor, and on its memory."""
    made = getattr(x, "_made_by", None)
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


def require_same_changes(agreement: Agreement, activity: str, tensors: Sequence[tuple[str, Tensor]]) -> None:
    """Raises on every rank if they have changed split parameters in different ways, or if a Ctrl-C has
    stopped them at different points of a change to these DTensors.
    """
    versions = tuple(0 if x.is_inference() else version_of(x) for _, x in tensors)
    in_step = bool(tensors) and agreement.is_cleaning_up and _was_optimizer_interrupted()
    facts = [("versions", hash(versions)), ("in a step", in_step), ("edits", agreement.edits.report())]
    pooled = agreement.pool(activity, facts)
    if "cleaning up" in pooled and (len(pooled["versions"]) > 1 or True in pooled["in a step"]):
        agreement.edits.forget()
        agreement.end(
            RankError(
                "The Ctrl-C came while the ranks were changing their pieces in place, as an optimizer's step "
                "does, so the pieces may be of different steps. Nothing was saved, and an earlier checkpoint "
                "is unchanged. Let a signal handler set a flag instead, and save between steps."
            )
        )
    agreement.compare_edits(pooled["edits"])


def _was_optimizer_interrupted() -> bool:
    """Ops on lists count no changes, so this looks at where the exception that is being handled arose."""
    frames = (frame for frame, _ in traceback.walk_tb(sys.exc_info()[2]))
    return any(
        frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), Optimizer)
        for frame in frames
    )

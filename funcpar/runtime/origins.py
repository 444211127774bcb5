"""Notes on results, parameters and gradients where they came from, in words that are the same on every rank.

Shapes and layouts do not show whether the ranks' pieces belong to one tensor: two layers' weights have the
same. `matching_pieces.py` compares these notes before pieces are joined.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from funcpar._torch.wrappers import local_of
from funcpar.runtime.edits import watch_edits
from funcpar.runtime.matching_pieces import STORAGE_ORIGIN
from funcpar.runtime.ranks import is_dtensor


def mark_results(results: Sequence[Tensor], call: int) -> None:
    """Notes on each split tensor which call made it, and which of the results it is."""
    from funcpar.runtime.split.tensor import SplitTensor  # imports DTensor

    for position, result in enumerate(results):
        if isinstance(result, SplitTensor):
            result._made_by = call, position


def mark_memory(piece: Tensor, origin: str) -> None:
    """Notes an origin on a piece's storage, so that it survives `detach` and `state_dict`.

    A storage that gets two origins keeps neither, since another rank may have copied where this one did not.
    """
    attributes = vars(piece.untyped_storage())
    has_other_origin = attributes.get(STORAGE_ORIGIN, origin) != origin
    attributes[STORAGE_ORIGIN] = None if has_other_origin else origin


def mark_parameters(module: nn.Module) -> None:
    """Notes each DTensor parameter's name on its storage, and starts to watch the writes to it."""
    for name, parameter in module.named_parameters():
        if is_dtensor(parameter):
            mark_memory(local_of(parameter), f"the parameter '{name}'")
            watch_edits(parameter, name)

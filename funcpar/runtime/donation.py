"""Takes a donated argument's memory, and leaves behind a tensor that refuses every use.

An argument whose memory something else can see, such as a view or a module's parameter, is copied and left
as it was. So no value that the caller can still reach ever changes.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from funcpar._torch.memory import is_sole_owner, make_dataless
from funcpar._torch.wrappers import is_local_private, local_of, replace_local
from funcpar.errors import ArgumentError
from funcpar.runtime.ranks import dtensor_type, is_dtensor

ADVICE = (
    "was donated to a sharded function, which reused its memory. Use the function's result in its place, "
    "or leave that argument out of donate_argnums."
)
"""The end of the message for the use of a donated tensor. The tensor's name goes before it."""


class Donated(Tensor):
    """The class that a plain tensor gets once it is donated. Every use of it raises."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(f"This tensor {ADVICE}")

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return "<donated tensor>"


@functools.cache
def _donated_piece() -> Tensor:
    """Returns the tensor that every donated DTensor holds in place of its piece."""
    return make_dataless(Donated)


def was_donated(x: Tensor) -> bool:
    return type(local_of(x) if is_dtensor(x) else x) is Donated


def takeable(inputs: Sequence[Tensor], donated: Sequence[int]) -> list[int]:
    """Returns those of the positions in `donated` whose memory nothing else sees, not even another input."""
    if donated and len(set(map(id, inputs))) < len(inputs):
        uses = Counter(map(id, inputs))
        donated = [position for position in donated if uses[id(inputs[position])] == 1]
    dtensor_types = dtensor_type() or ()
    positions = []
    for position in donated:
        tensor = inputs[position]
        if tensor.requires_grad:
            continue
        if isinstance(tensor, dtensor_types):
            is_private = is_local_private(tensor) and is_sole_owner(local_of(tensor))
        else:
            is_private = is_sole_owner(tensor)
        if is_private:
            positions.append(position)
    return positions


def take(inputs: Sequence[Tensor], taken: Sequence[int]) -> None:
    """Makes the inputs at these positions let go of their memory, and refuse any further use.

    The caller must hold other tensors on the memory that it wants to keep.
    """
    donated_piece = _donated_piece()
    empty = functools.cache(lambda dtype, device: torch.empty(0, dtype=dtype, device=device))
    for position in taken:
        tensor = inputs[position]
        if type(tensor) is Tensor:
            tensor.data = empty(tensor.dtype, tensor.device)
            tensor.__class__ = Donated
        else:
            replace_local(tensor, donated_piece)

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


class Donated(Tensor):
    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(f"This tensor {ADVICE}")

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return "<donated tensor>"


@functools.cache
def _gone() -> Tensor:
    return make_dataless(Donated)


def was_donated(x: Tensor) -> bool:
    return type(local_of(x) if is_dtensor(x) else x) is Donated


def takeable(inputs: Sequence[Tensor], donated: Sequence[int]) -> list[int]:
    """The positions of the donated inputs whose memory nothing else sees, not even another input."""
    if donated and len(set(map(id, inputs))) < len(inputs):
        uses = Counter(map(id, inputs))
        donated = [at for at in donated if uses[id(inputs[at])] == 1]
    dtensor = dtensor_type() or ()
    return [
        at
        for at in donated
        if not (x := inputs[at]).requires_grad
        and (
            is_local_private(x) and is_sole_owner(local_of(x)) if isinstance(x, dtensor) else is_sole_owner(x)
        )
    ]


def take(inputs: Sequence[Tensor], taken: Sequence[int]) -> None:
    """The caller must hold other tensors on the memory that it wants."""
    gone = _gone()
    empty = functools.cache(lambda dtype, device: torch.empty(0, dtype=dtype, device=device))
    for at in taken:
        if type(x := inputs[at]) is Tensor:
            x.data = empty(x.dtype, x.device)
            x.__class__ = Donated
        else:
            replace_local(x, gone)

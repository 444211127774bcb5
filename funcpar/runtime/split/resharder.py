"""Gets the operands of an op outside a sharded call into the layouts that the op needs."""

import itertools
from collections.abc import Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of
from funcpar.core.layout import Layout, Piece, replicated
from funcpar.core.meta import Meta
from funcpar.runtime.communicator import Communicator, communicator_on
from funcpar.runtime.matching_pieces import require_same_tensors
from funcpar.runtime.split.info import DTensorInfo, info_of, is_split

_MAX_COMPARED_OPERANDS = 8
"""The ranks compare only this many of an op's operands, since a `_foreach` op may have thousands."""


class Resharder:
    """Reshards the operands of one op.

    Before the first collective, the ranks check that all run this op on pieces of the same tensors. So a rank
    that got here alone causes an error on all, and no hang. `action` names the op in that error.
    """

    def __init__(self, action: object, operands: Sequence[Tensor] = ()) -> None:
        self._action = action
        self._operands = operands
        self._has_agreed = False

    def agree(self, info: DTensorInfo) -> Communicator:
        """Checks, the first time, that all ranks are here. Returns the communicator of the tensor's mesh."""
        communicator = communicator_on(info.mesh)
        if not self._has_agreed:
            compared = itertools.islice(filter(is_split, self._operands), _MAX_COMPARED_OPERANDS)
            named = [("a tensor", operand) for operand in compared]
            activity = f"running {self._action} on a split tensor"
            require_same_tensors(communicator.agreement, activity, "reads", named)
            self._has_agreed = True
        return communicator

    def piece(self, x: Tensor, wanted: Piece) -> Tensor:
        """Returns this piece of a plain tensor or a DTensor, as a view if that is possible."""
        if not isinstance(x, DTensor):
            return wanted.take(x)
        info, local = info_of(x), local_of(x)
        current = info.piece
        if current == wanted:
            return local
        if is_within(wanted, current):
            pairs = zip(wanted.layout.dims, current.layout.dims)
            remaining_splits = tuple(() if is_done else splits for splits, is_done in pairs)
            return wanted._replace(layout=Layout(remaining_splits)).take(local)
        if current.grid != wanted.grid:
            return wanted.take(self.whole(x))
        return self.reshard(local, info, current.layout, wanted.layout)

    def whole(self, x: Tensor) -> Tensor:
        """Returns the whole value as a plain tensor. It is a copy only if `x` is split."""
        if not isinstance(x, DTensor):
            return x
        info = info_of(x)
        if not info.is_split:
            return local_of(x)
        return self.reshard(local_of(x), info, info.piece.layout, replicated(x.ndim))

    def reshard(self, local: Tensor, info: DTensorInfo, source: Layout, target: Layout) -> Tensor:
        """Turns this rank's piece in `source`, of the tensor that `info` describes, into that in `target`."""
        if local.is_meta:
            return local.new_empty(info.piece._replace(layout=target).shape, dtype=info.dtype)
        meta = Meta(info.piece.whole, info.dtype, local.device)
        if local.is_conj() or local.is_neg():  # collectives move bytes, and would lose these flags
            local = local.clone()
        reshard = self.agree(info).reshard(meta, source, target)
        return reshard(local)


def is_within(inner: Piece, outer: Piece) -> bool:
    """Returns whether every rank can cut its `inner` piece from its `outer` one, with no communication."""
    if outer.layout.is_replicated:
        return True
    if inner.grid != outer.grid:
        return False
    pairs = zip(inner.layout.dims, outer.layout.dims)
    return all(outer_splits in ((), inner_splits) for inner_splits, outer_splits in pairs)


def whole_value(x: Tensor, action: str) -> Tensor:
    """Gathers one tensor, outside autograd. `action` names the cause in errors."""
    return Resharder(action, [x]).whole(x)

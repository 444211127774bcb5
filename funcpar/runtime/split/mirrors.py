"""Keeps a view that had to be gathered, such as `w[5]` of split rows, one with the tensor that it views."""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of, stored_local
from funcpar._torch.subclass import viewing
from funcpar.core.layout import replicated
from funcpar.runtime.split.forms import Form, Mover, overwrite

MIRROR = "_funcpar_mirror"
"""The attribute in which a view keeps the mirror that it shows."""


class _Writes:
    """Counts the writes to one piece's memory. PyTorch's versions miss those made through `.data`."""

    count = 0


_watched: weakref.WeakValueDictionary[torch.UntypedStorage, _Writes] = weakref.WeakValueDictionary()
_mirrors: weakref.WeakValueDictionary[tuple[int, Form], "Mirror"] = weakref.WeakValueDictionary()
"""By the identity of the piece, which the mirror keeps alive."""


class Mirror:
    """A whole copy of a split tensor, with its strides. Views that need a gather are views of `whole`."""

    def __init__(self, piece: Tensor, form: Form) -> None:
        self._piece, self._form = piece, form
        self._writes = _watched.setdefault(piece.untyped_storage(), _Writes())
        self._seen = -1
        self.whole = piece.new_empty_strided(form.piece.whole, form.strides)

    @property
    def is_stale(self) -> bool:
        return self._seen != self._writes.count

    def gather(self, mover: Mover) -> None:
        layouts = self._form.piece.layout, replicated(self.whole.ndim)
        with viewing(self.whole):
            overwrite(self.whole, mover.reshard(self._piece, self._form, *layouts))
        self._seen = self._writes.count

    def write_back(self, views: list[Tensor]) -> None:
        """Passes a write to these views of `whole` on to the split tensor."""
        if self.is_stale:  # the same op also wrote to the split tensor by another way
            written = [view.clone() for view in views]
            self.gather(Mover("a write to a view"))
            for view, value in zip(views, written):
                overwrite(view, value)
        overwrite(self._piece, self._form.piece.take(self.whole))
        self._writes.count += 1
        self._seen = self._writes.count


def gathered_mirror(piece: Tensor, form: Form, mover: Mover) -> Mirror:
    """Views of one tensor share a mirror. It is gathered anew, since another rank may have freed its own."""
    if (mirror := _mirrors.get((id(piece), form))) is None:
        mirror = _mirrors[id(piece), form] = Mirror(piece, form)
    mirror.gather(mover)
    return mirror


def mirror_of(x: Tensor) -> Mirror | None:
    return vars(x).get(MIRROR)


def note_writes(written: Iterable[Tensor]) -> None:
    """Must follow every write to the piece of a DTensor."""
    if not _watched:
        return
    views = defaultdict(list)
    for x in written:
        if mirror := mirror_of(x):
            views[mirror].append(stored_local.__get__(x))
        elif isinstance(x, DTensor) and (writes := _watched.get(local_of(x).untyped_storage())):
            writes.count += 1
    for mirror, its_views in views.items():
        mirror.write_back(its_views)


def refreshed_local(x: Tensor) -> Tensor:
    if (mirror := mirror_of(x)) and mirror.is_stale:
        mirror.gather(Mover("a view"))
    return stored_local.__get__(x)

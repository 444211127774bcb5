"""Keeps a view that had to be gathered, such as `w[5]` of split rows, consistent with its base tensor.

Such a view is really a view of a *mirror*: a whole copy of the split tensor on each rank. A write to the view
is passed on to the piece, and a write to the piece makes the mirror stale, so that it is gathered again.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from funcpar._torch.dtensor import local_of, stored_local
from funcpar._torch.subclass import replace_contents, viewing
from funcpar.core.layout import replicated
from funcpar.runtime.split.info import DTensorInfo
from funcpar.runtime.split.resharder import Resharder
from funcpar.runtime.split.strides import overwrite

MIRROR = "_funcpar_mirror"
"""The attribute in which a view keeps the mirror that it shows."""


class _WriteCounter:
    """Counts the writes to one piece's storage. PyTorch's versions miss those made through `.data`."""

    count = 0


_write_counters: weakref.WeakValueDictionary[torch.UntypedStorage, _WriteCounter] = (
    weakref.WeakValueDictionary()
)
"""The write counter of each storage of which a mirror exists."""
_mirrors: weakref.WeakValueDictionary[tuple[int, DTensorInfo], "Mirror"] = weakref.WeakValueDictionary()
"""The mirrors that exist, by the `id` of the piece, which each keeps alive, and by the tensor's metadata."""


class Mirror:
    """A whole copy of a split tensor, with its strides. Views that need a gather are views of `whole`."""

    def __init__(self, piece: Tensor, info: DTensorInfo) -> None:
        self._piece = piece
        self._info = info
        self._writes = _write_counters.setdefault(piece.untyped_storage(), _WriteCounter())
        self._writes_seen = -1
        self.whole = piece.new_empty_strided(info.piece.whole, info.strides)

    @property
    def is_stale(self) -> bool:
        return self._writes_seen != self._writes.count

    def gather(self, resharder: Resharder) -> None:
        """Brings `whole` up to date. Every rank must call this."""
        source, target = self._info.piece.layout, replicated(self.whole.ndim)
        with viewing(self.whole):
            overwrite(self.whole, resharder.reshard(self._piece, self._info, source, target))
        self._writes_seen = self._writes.count

    def write_back(self, views: list[Tensor]) -> None:
        """Passes a write to these views of `whole` on to the split tensor."""
        if self.is_stale:  # the same op also wrote to the split tensor by another way
            written = [view.clone() for view in views]
            self.gather(Resharder("a write to a view"))
            for view, value in zip(views, written):
                overwrite(view, value)
        overwrite(self._piece, self._info.piece.take(self.whole))
        self._writes.count += 1
        self._writes_seen = self._writes.count


def gathered_mirror(piece: Tensor, info: DTensorInfo, resharder: Resharder) -> Mirror:
    """Returns the mirror of a split tensor, which all of its views share.

    It is gathered even if it is up to date, since another rank may have freed its own.
    """
    key = id(piece), info
    mirror = _mirrors.get(key)
    if mirror is None:
        mirror = Mirror(piece, info)
        _mirrors[key] = mirror
    mirror.gather(resharder)
    return mirror


def mirror_of(x: Tensor) -> Mirror | None:
    """Returns the mirror of which `x` is a view, if it is one."""
    return vars(x).get(MIRROR)


def note_writes(written: Iterable[Tensor]) -> None:
    """Keeps mirrors and pieces consistent. It must follow every write to the local tensor of a DTensor."""
    if not _write_counters:
        return
    views_by_mirror = defaultdict(list)
    for x in written:
        if mirror := mirror_of(x):
            views_by_mirror[mirror].append(stored_local.__get__(x))
        elif isinstance(x, DTensor) and (counter := _write_counters.get(local_of(x).untyped_storage())):
            counter.count += 1
    for mirror, views in views_by_mirror.items():
        mirror.write_back(views)


def refreshed_local(x: Tensor) -> Tensor:
    """Returns the local tensor of a view of a mirror, and first gathers that again if it is stale."""
    mirror = mirror_of(x)
    if mirror and mirror.is_stale:
        mirror.gather(Resharder("a view"))
    return stored_local.__get__(x)


def rebind(x: Tensor, value: Tensor) -> None:
    """Gives the DTensor `x` the memory, the layout and the mirror of `value`. Autograd does not see this."""
    replace_contents(x, value)
    x.__class__ = type(value)
    vars(x).pop(MIRROR, None)
    if mirror := mirror_of(value):
        vars(x)[MIRROR] = mirror

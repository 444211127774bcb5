"""Notices a program that counts on `w.data = plain` to make the two share memory, though `w` is split."""

import warnings
import weakref

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from funcpar._torch.memory import version_of

_last_sources = WeakIdKeyDictionary()
"""For a split tensor whose data was last set to a plain one, that one's storage, and its own version then."""


def note_data_source(x: Tensor, plain: Tensor | None) -> None:
    """Notes that the data of `x` is set to a piece of `plain`, or else to a tensor whose memory it shares.

    It warns if `plain` is assigned again after `x` has changed. On one device it would have changed too.
    """
    source, version = _last_sources.pop(x, (None, None))
    if plain is None or x.is_inference():
        return
    storage = plain.untyped_storage()
    if source is not None and source() is storage and version != version_of(x):
        warnings.warn(
            "A split tensor's .data is set to the same plain tensor again. On one device the two would have "
            "shared memory, so that the changes since, such as training, would stay. Here they are undone. "
            "If that is meant, write w.data.copy_(plain).",
            stacklevel=3,
        )
    _last_sources[x] = weakref.ref(storage), version_of(x)

"""Keeps a key-value cache between two steps of generating.

transformers' loop goes on using its own `Cache` object, whose layers are replaced by `HeldLayer`s.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from funcpar.api.generation.steps import LENGTH_DIM, CacheTensors, LayerTensors, tensors_of
from funcpar.errors import ArgumentError, CaptureError

# Older releases of transformers have no class for a layer that stores nothing.
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, getattr(cache_utils, "DummyLayer", DynamicLayer))


class HeldLayer(DynamicLayer):
    """Takes the place of one layer of a cache, and its tensors. Those may have room after `length`."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        self.window: int | None = getattr(original, "sliding_window", None)
        self.length = 0
        self.order: Tensor | None = None
        """The rows that beam search has picked. The next step moves them, within its plan."""
        self.is_initialized = True
        self.keys: Any = None
        self.values: Any = None
        if original.keys is not None:
            self.length = original.get_seq_length()
            # A sliding window has dropped its first positions. Padding also copies, so that a step may take
            # the memory without harm to anyone who holds the original tensors.
            padding = (0, 0, self.length - original.keys.shape[LENGTH_DIM], 0)
            self.keys, self.values = F.pad(original.keys, padding), F.pad(original.values, padding)
            original.keys = original.values = None

    def apply(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replaces the keys, and then the values, with `function` of them."""
        if self.keys is not None:
            self.keys = function(self.keys)
            self.values = function(self.values)

    def trim(self) -> None:
        """Drops the room after `length`."""
        if self.keys is not None and self.keys.shape[LENGTH_DIM] > self.length:
            self.apply(lambda x: x[..., : self.length, :])

    def released(self) -> Any:
        """The original layer, with the contents that it would have on one device."""
        layer, order = self.original, self.order
        if self.keys is None:
            return layer
        self.trim()
        if order is not None:
            self.apply(lambda x: x.index_select(0, order.to(x.device)))
        if self.window is not None:
            layer.cumulative_length = self.length
            if not getattr(layer, "record_past", False):
                first_kept = max(self.length - self.window + 1, 0)
                self.apply(lambda x: x[..., first_kept:, :])
        layer.lazy_initialization(self.keys, self.values)
        layer.keys, layer.values = self.keys, self.values
        return layer

    # The rest is what transformers' loop calls.

    def get_seq_length(self) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.order = beam_idx if self.order is None else self.order[beam_idx]

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:  # older releases pass the length to keep
            self.length = min(self.length, tokens_to_remove)
        else:
            self.length = max(self.length + int(tokens_to_remove), 0)

    def activate_past_recording(self, **kwargs: Any) -> None:
        if hasattr(self.original, "activate_past_recording"):
            self.original.activate_past_recording(**kwargs)

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CaptureError(
            "This cache belongs to a call of generate() on a sharded module, which is still running or has "
            "failed. Use a new cache, or pass use_cache=False to generate()."
        )

    batch_repeat_interleave = batch_select_indices = reset = update


class HeldCache:
    """The `HeldLayer`s of one cache. The first one that is made for a cache puts them in."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._parts = _parts_of(cache)
        for part in self._parts:
            _check_is_plain(part)
        for part in self._parts:
            part.layers[:] = [
                each if isinstance(each, HeldLayer) else HeldLayer(each) for each in part.layers
            ]

    @property
    def layers(self) -> list[list[HeldLayer]]:
        """The layers, arranged like `CacheTensors`."""
        return [part.layers for part in self._parts]

    @property
    def filled_layers(self) -> list[HeldLayer]:
        """The layers of self-attention that hold tensors."""
        return [layer for layer in self.layers[0] if layer.keys is not None]

    @property
    def tensors(self) -> CacheTensors:
        return [[tensors_of(layer) for layer in layers] for layers in self.layers]

    @property
    def order(self) -> Tensor | None:
        """The order into which the next step must bring the rows."""
        return next((layer.order for layer in self.filled_layers), None)

    def store(self, tensors: CacheTensors, length: int | None = None) -> None:
        """Takes the tensors that a step has returned.

        Args:
            length: How many positions of self-attention are filled, if not all are.
        """
        for layers, part_tensors in zip(self.layers, tensors, strict=True):
            # A cache that was made without a config gets its layers as the model uses them.
            layers += [HeldLayer(DynamicLayer()) for _ in part_tensors[len(layers) :]]
            for layer, layer_tensors in zip(layers, part_tensors, strict=True):
                _store(layer, layer_tensors)
        if length is not None:
            for layer in self.filled_layers:
                layer.length = length


def release(cache: Cache) -> None:
    """Gives a cache its own layers back, so that it serves outside `generate`."""
    for part in _parts_of(cache):
        part.layers[:] = [each.released() if isinstance(each, HeldLayer) else each for each in part.layers]
    if isinstance(cache, EncoderDecoderCache):
        for index, layer in enumerate(cache.cross_attention_cache.layers):
            cache.is_updated[index] = layer.keys is not None


def _store(layer: HeldLayer, tensors: LayerTensors) -> None:
    layer.order = None
    if tensors is not None:
        layer.keys, layer.values = tensors
        layer.length = layer.keys.shape[LENGTH_DIM]


def _parts_of(cache: Cache) -> list[Any]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _check_is_plain(cache: Cache) -> None:
    if type(cache) is not DynamicCache or cache.offloading:
        kind = f"an offloaded {type(cache).__name__}" if cache.offloading else f"a {type(cache).__name__}"
        raise ArgumentError(
            f"generate() on a sharded module cannot use {kind}: it keeps the cache on the mesh, at a fixed "
            "size. Pass a DynamicCache or no cache, and leave cache_implementation unset. If this is the "
            "model's own kind of cache, pass use_cache=False."
        )
    for layer in cache.layers:
        if type(layer) not in (HeldLayer, *_PLAIN_LAYERS):
            raise ArgumentError(
                f"generate() on a sharded module can only cache attention's keys and values, but this "
                f"model's cache has a {type(layer).__name__}. Pass use_cache=False."
            )

"""The functions that are captured for generating. They take and return the key-value cache as tensors.

Sizes reach them only as their arguments' shapes, so a graph does not depend on how far decoding has come.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from funcpar.api.generation_caches import withholding_caches
from funcpar.api.module_function import ModuleSharding
from funcpar.core.spec import P

LENGTH_DIM = -2
"""The dimension of keys and values that counts positions."""

LayerTensors = tuple[Tensor, Tensor] | None
"""One layer's keys and values, or None if it has stored none."""
CacheTensors = list[list[LayerTensors]]
"""The layers of self-attention, and in an encoder-decoder also those of cross-attention."""


class ModelCall(NamedTuple):
    """The arguments of one call of the model, without its cache."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cache_keyword: str
    """The name under which the model takes the cache."""


class Steps:
    """The sharded functions that stand for one model's `forward`. Their results are replicated, except for
    the cache, which is donated and keeps whatever layout the plan gives it."""

    def __init__(self, forward: Callable[..., Any], sharding: ModuleSharding) -> None:
        forward = withholding_caches(forward)

        def without_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return forward(*args, **kwargs)

        def appending(cache: CacheTensors, order: Tensor | None, call: ModelCall) -> tuple[Any, CacheTensors]:
            return run([_growing_cache(layers) for layers in _reordered(cache, order)], call)

        def in_place(
            cache: CacheTensors, order: Tensor | None, call: ModelCall, position: Tensor
        ) -> tuple[Any, CacheTensors]:
            own_layers, *cross_layers = _reordered(cache, order)
            return run([_fixed_cache(own_layers, position), *map(_growing_cache, cross_layers)], call)

        def run(parts: list[Cache], call: ModelCall) -> tuple[Any, CacheTensors]:
            cache = parts[0] if len(parts) == 1 else EncoderDecoderCache(*parts)
            result = forward(*call.args, **call.kwargs, **{call.cache_keyword: cache})
            return result, [[tensors_of(layer) for layer in part.layers] for part in parts]

        self.without_cache = sharding.shard_function(without_cache, out_specs=P())
        self.appending = sharding.shard_function(appending, out_specs=(P(), None), donate_argnums=[0])
        """Joins the new keys and values to the old, as transformers does. This is for the prompt."""
        self.in_place = sharding.shard_function(in_place, out_specs=(P(), None), donate_argnums=[0])
        """Writes the new keys and values at `position` into tensors that have room for them."""


def tensors_of(layer: Any) -> LayerTensors:
    """The keys and values in one layer of a cache."""
    return None if layer.keys is None else (layer.keys, layer.values)


def _reordered(cache: CacheTensors, order: Tensor | None) -> CacheTensors:
    """The cache with its rows in the order that beam search has asked for, if it has."""
    if order is None:
        return cache

    def reordered(layer: LayerTensors) -> LayerTensors:
        return None if layer is None else (layer[0].index_select(0, order), layer[1].index_select(0, order))

    return [[reordered(layer) for layer in layers] for layers in cache]


def _growing_cache(layers: list[LayerTensors]) -> Cache:
    cache = DynamicCache()
    for tensors in layers:
        layer = DynamicLayer()
        if tensors is not None:
            layer.lazy_initialization(*tensors)
            layer.keys, layer.values = tensors
        cache.layers.append(layer)
    return cache


def _fixed_cache(layers: list[LayerTensors], position: Tensor) -> Cache:
    capacity = next(tensors[0].shape[LENGTH_DIM] for tensors in layers if tensors is not None)
    return Cache(layers=[_FixedLayer(tensors, position, capacity) for tensors in layers])


class _FixedLayer(DynamicLayer):
    """A layer whose tensors keep their size, and whose length so far is a tensor.

    transformers' `StaticLayer` counts a sliding window's length in Python, which would take a capture for
    each step. This one keeps every position, and leaves the window to the mask.
    """

    is_compileable = True

    def __init__(self, tensors: LayerTensors, length: Tensor, capacity: int) -> None:
        super().__init__()
        self.keys: Any
        self.values: Any
        self.keys, self.values = tensors or (None, None)
        self.is_initialized = True
        self._length = length
        self._capacity = capacity

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        count = keys.shape[LENGTH_DIM]
        positions = self._length + torch.arange(count, device=keys.device)
        self._length = self._length + count
        self.keys = self.keys.index_copy(LENGTH_DIM, positions, keys.to(self.keys.dtype))
        self.values = self.values.index_copy(LENGTH_DIM, positions, values.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._length

    def get_max_length(self) -> int:
        return self._capacity

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._capacity, 0

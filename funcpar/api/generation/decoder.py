"""Stands in for a model's `forward` while it generates: runs each call as a sharded step."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache

from funcpar._torch.pytree import tree_map_only
from funcpar.api.generation.held import HeldCache
from funcpar.api.generation.lockstep import SharedStop
from funcpar.api.generation.steps import LENGTH_DIM, CacheTensors, ModelCall, Steps
from funcpar.api.values import gather
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P, resolve
from funcpar.core.withheld import Withheld
from funcpar.runtime.world import world_agreement

_ROOM = 1024
"""The cache gets room for this many more positions at a time, or as many as it has if those are more.
Attention reads the empty ones too, and a limit such as `max_length` is often far beyond the real end."""


class Decoder:
    """Runs the model's calls within one call of `generate`."""

    def __init__(self, model: Any, steps: Steps, mesh: Mesh) -> None:
        self._model = model
        self._steps = steps
        self._mesh = mesh
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._mask_keyword = f"{prefix}attention_mask"
        self._token_keywords = [f"{prefix}input_ids", f"{prefix}inputs_embeds"]
        self._takes_mask = self._mask_keyword in inspect.signature(model.forward).parameters
        self._cache_keyword: str | None = None
        self.stop: SharedStop | None = None
        """The loop's stopping criteria, once it has made them."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cache = self._take_cache(kwargs)
        if cache is None:
            return gather(self._steps.without_cache(args, kwargs))
        assert self._cache_keyword
        held, call = HeldCache(cache), ModelCall(args, kwargs, self._cache_keyword)
        mask = self._mask(held, call)
        if mask is not None and self._may_write_in_place():
            result = self._step_in_place(held, call, mask)
        else:
            result = self._step_appending(held, call if mask is None else self._with_mask(call, mask))
        return tree_map_only(Withheld, lambda _: cache, gather(result))

    def _take_cache(self, kwargs: dict[str, Any]) -> Cache | None:
        """Removes the cache from a call's keywords. Its name depends on transformers' release."""
        for keyword, value in kwargs.items():
            if isinstance(value, Cache):
                self._cache_keyword = keyword
                return kwargs.pop(keyword)
        # The model would make a cache itself, as for the second prompt of classifier-free guidance.
        if self._cache_keyword and kwargs.get("use_cache") and not self._model.config.is_encoder_decoder:
            kwargs.pop(self._cache_keyword, None)
            return DynamicCache(config=self._model.config)
        return None

    def _mask(self, held: HeldCache, call: ModelCall) -> Tensor | None:
        """Which of the cached and the new positions the step may attend to, as `[batch, length]`.

        None if the cache is empty, or if no such mask describes the call.
        """
        layers = held.filled_layers
        candidates = [*map(call.kwargs.get, self._token_keywords), *call.args[:1]]
        tokens = next((x for x in candidates if x is not None), None)
        if tokens is None or not self._takes_mask or len({layer.length for layer in layers}) != 1:
            return None
        cached = layers[0].length
        shape = (tokens.shape[0], cached + tokens.shape[1])
        mask = call.kwargs.get(self._mask_keyword)
        if mask is None:
            mask = torch.ones(shape, dtype=torch.long, device=tokens.device)
        if not isinstance(mask, Tensor) or mask.shape != shape:
            return None

        # On one device the cache forgets what has left the window, even if the model's own mask does not.
        # Chunked attention is left alone, since it counts its chunks from the mask's first 1.
        window, *other_windows = {layer.window for layer in layers}
        is_chunked = getattr(self._model.config.get_text_config(decoder=True), "attention_chunk_size", None)
        if window and cached >= window and not (other_windows or is_chunked):
            mask = mask.clone()
            mask[:, : cached - window + 1] = 0
        return mask

    def _with_mask(self, call: ModelCall, mask: Tensor) -> ModelCall:
        return call._replace(kwargs=call.kwargs | {self._mask_keyword: mask})

    def _may_write_in_place(self) -> bool:
        """Whether the prompt has been read, and the model gives the same with a cache that has empty room.

        A model that does not says so with transformers' flag for static caches. GPT-Neo, for one, takes its
        position from the length of the keys.
        """
        has_read_prompt = self.stop is not None and self.stop.length is not None
        return has_read_prompt and getattr(self._model, "_can_compile_fullgraph", False)

    def _step_appending(self, held: HeldCache, call: ModelCall) -> Any:
        for layer in held.filled_layers:
            layer.trim()
        result, tensors = self._steps.appending(held.tensors, held.order, call)
        held.store(tensors)
        return result

    def _step_in_place(self, held: HeldCache, call: ModelCall, mask: Tensor) -> Any:
        first_layer, needed = held.filled_layers[0], mask.shape[1]
        capacity = first_layer.keys.shape[LENGTH_DIM]
        is_full = capacity < needed
        if is_full:
            capacity = needed + self._room_after(needed)
        call = self._with_mask(call, F.pad(mask, (0, capacity - needed)))
        other_arguments = held.order, call, torch.tensor(first_layer.length, device="cpu")
        if is_full:
            self._enlarge(held, capacity, other_arguments)
        result, tensors = self._steps.in_place(held.tensors, *other_arguments)
        held.store(tensors, needed)
        return result

    def _room_after(self, length: int) -> int:
        """How many positions to keep free for the steps after this one."""
        stop, most = self.stop, max(_ROOM, length)
        assert stop is not None and stop.length is not None
        if stop.max_length is None:
            return most
        # The last token is never passed to the model, and the newest is being passed now.
        return min(max(stop.max_length - stop.length - 1, 0), most)

    def _enlarge(self, held: HeldCache, capacity: int, other_arguments: tuple[Any, ...]) -> None:
        """Pads self-attention's tensors to `capacity`, and moves all into the layouts that the step's plan
        wants. It goes tensor by tensor, so that the cache is never held twice."""

        def padded(x: Tensor) -> Tensor:
            return F.pad(x, (0, 0, 0, capacity - x.shape[LENGTH_DIM])).contiguous()

        if self._mesh.is_simulated:
            for layer in held.filled_layers:
                layer.apply(padded)
            return

        shapes: CacheTensors = tree_map_only(Tensor, _without_data, held.tensors)
        shapes[0] = tree_map_only(Tensor, padded, shapes[0])
        specs, *_ = self._steps.in_place.planned_specs(shapes, *other_arguments)
        for layers, layers_specs in zip(held.layers, specs):
            for layer, layer_specs in zip(layers, layers_specs):
                if layer.keys is None:
                    continue
                if layers is held.layers[0]:
                    layer.apply(padded)
                key_spec, value_spec = layer_specs
                layer.keys = _laid_out(layer.keys, key_spec, self._mesh)
                layer.values = _laid_out(layer.values, value_spec, self._mesh)


def _without_data(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _laid_out(x: Any, spec: P, mesh: Mesh) -> Tensor:
    """A DTensor in the layout that `spec` gives. Every rank must call this."""
    from funcpar.runtime.redistribute import distributed_as  # imports DTensor

    layout = resolve(spec, tuple(x.shape), mesh.axis_names, mesh.grid, "The cache's spec").layout
    world_agreement().check_in()  # an exchange must come before any collective
    return distributed_as(x, layout, x.device_mesh)

"""Decides whether the ranks' batches can run as one, with the numbers that each would give alone."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from funcpar._torch.modules import HOOK_TABLES

IGNORED_LABEL = -100
ITEM_COUNT = "num_items_in_batch"
"""The one argument that is a number for the whole batch, and so becomes a vector with one for each rank."""

_PADS = {
    "input_ids": 0,
    "attention_mask": 0,
    "token_type_ids": 0,
    "position_ids": 0,
    "decoder_input_ids": 0,
    "decoder_attention_mask": 0,
    "labels": IGNORED_LABEL,
    "shift_labels": IGNORED_LABEL,
}
"""The arguments that have a value for each token, and what a padding token has."""
_UNAFFECTED_BY_PADDING = {ITEM_COUNT, "use_cache", "return_dict", "output_hidden_states", "fused_lm_head"}
_BOUNDARIES = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
_UNPACKED = ("eager", "sdpa")
"""The implementations of attention that take a mask, and not the boundaries of packed sequences."""
_SOURCES_OF_HARMLESS_HOOKS = ("transformers.modeling_utils", "transformers.utils.", "peft.")
"""The hooks of these modules collect results or set flags. NEFTune's, whose noise goes by the padded length,
is not among them."""


class BatchSummary(NamedTuple):
    """What the other ranks must know of one rank's call of the model."""

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]
    settings: dict[str, int | float | str]
    """The arguments that are numbers or strings."""
    has_other_arguments: bool
    """Whether any is positional, a container, or another object."""
    is_padded_on_left: bool
    """Whether a mask hides a row's first token. A query that sees no key may attend to all alike, so its
    result, which predicts the first real token, would change with more padding."""
    has_users_hooks: bool

    @property
    def kind(self) -> Hashable:
        """Equal for batches that differ only in their sizes."""
        tensors = frozenset((name, len(shape), self.dtypes[name]) for name, shape in self.shapes.items())
        return tensors, frozenset(self.settings.items()), self.has_other_arguments


def without_unread(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the boundaries of packed sequences, if the model finds those from `position_ids`.

    They differ in size and value from batch to batch, so each batch would be captured again.
    """
    if "position_ids" not in kwargs or not isinstance(model, transformers.PreTrainedModel):
        return kwargs
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    is_recurrent = getattr(model, "_is_stateful", False)
    has_only_attention = layers <= {"full_attention", "sliding_attention"} and not is_recurrent
    if has_only_attention and _is_transformers_own(model) and model.config._attn_implementation in _UNPACKED:
        return {name: x for name, x in kwargs.items() if name not in _BOUNDARIES}
    return kwargs


def summarise(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BatchSummary:
    tensors = {name: x for name, x in kwargs.items() if isinstance(x, Tensor)}
    settings = {name: x for name, x in kwargs.items() if isinstance(x, int | float | str)}
    given = [x for x in kwargs.values() if x is not None]
    masks = [x for name, x in tensors.items() if name.endswith("attention_mask")]
    return BatchSummary(
        shapes={name: tuple(x.shape) for name, x in tensors.items()},
        dtypes={name: x.dtype for name, x in tensors.items()},
        settings=settings,
        has_other_arguments=bool(args) or len(tensors) + len(settings) < len(given),
        is_padded_on_left=any(x.ndim == 2 and not x[:, :1].all() for x in masks),
        has_users_hooks=has_users_hooks(model),
    )


def has_users_hooks(model: nn.Module) -> bool:
    """Whether a hook within the model would see the joined batch in place of its rank's."""
    inner = [each for each in model.modules() if each is not model]
    hooks = [hook for each in inner for table in HOOK_TABLES for hook in vars(each)[table].values()]
    sources = [getattr(hook, "__module__", "") for hook in hooks if callable(hook)]
    return not all(source.startswith(_SOURCES_OF_HARMLESS_HOOKS) for source in sources)


def pads_to_join(model: Any, batches: Sequence[BatchSummary]) -> dict[str, int] | None:
    """The `pad` with which `from_local` joins these batches, or None if they must run one by one.

    `model` is the transformers model itself, without PEFT's wrapper.
    """
    first = batches[0]
    if first.has_other_arguments or any(
        batch.kind != first.kind or batch.has_users_hooks for batch in batches
    ):
        return None
    by_row = [name for name in first.shapes if name != ITEM_COUNT]
    row_counts = {batch.shapes[name][:1] for batch in batches for name in by_row}
    if len(row_counts) != 1 or row_counts == {()}:
        return None
    modules = list(model.modules())
    if not _is_transformers_own(model) or _trains_batch_norm(modules):  # one row may affect another
        return None

    pads = dict(_PADS)
    if "input_ids" in first.shapes and not model.can_generate():
        # A classifier may find the end of each row by this token, and take only one row without it.
        pad_token = getattr(model.config.get_text_config(), "pad_token_id", None)
        if pad_token is None or pad_token < 0:
            return None
        pads["input_ids"] = pad_token

    ragged = [name for name in by_row if len({batch.shapes[name] for batch in batches}) > 1]
    if not ragged:
        return {}
    if any(batch.is_padded_on_left for batch in batches):
        return None
    are_tokens = all(name in pads and len(first.shapes[name]) == 2 for name in ragged)
    all_are_known = {*first.shapes, *first.settings} <= pads.keys() | _UNAFFECTED_BY_PADDING
    if are_tokens and all_are_known and _ignores_padding(model, modules, first.shapes, ragged):
        return {name: pads[name] for name in ragged}
    return None


def _ignores_padding(
    model: Any, modules: list[nn.Module], given: Collection[str], ragged: Collection[str]
) -> bool:
    """Whether more padding on the right of the `ragged` arguments is known to change none of the results.

    That takes a model whose tokens meet only in attention, under transformers' shared code for masks. Others
    may pool, convolve or Fourier-transform the padding too, or read the last position.
    """
    if not (model._supports_attention_backend or model._supports_sdpa):
        return False
    are_causal = [module.is_causal for module in modules if hasattr(module, "is_causal")]
    if model.config.is_encoder_decoder:
        # Without inputs of its own, the decoder gets the encoder's, shifted in a way that padding changes.
        has_targets = "labels" in given or "decoder_input_ids" in given
        if not (model.can_generate() and has_targets and any(are_causal)):
            return False
    elif are_causal and all(are_causal):
        return getattr(model.config.get_text_config(), "is_causal", True)
    has_convolutions = any(isinstance(module, nn.Conv1d) for module in modules)
    return not has_convolutions and ("attention_mask" in ragged or "input_ids" not in ragged)


def _is_transformers_own(model: nn.Module) -> bool:
    return type(model).forward.__module__.startswith("transformers.")


def _trains_batch_norm(modules: list[nn.Module]) -> bool:
    norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return any(isinstance(module, norms) and module.training for module in modules)


def tokens_added(name: str, batches: Sequence[BatchSummary], rank: int, has_decoder: bool) -> int:
    """How many tokens of padding the joined batch has put behind this rank's, in the result `name`.

    `has_decoder` says whether the model has an encoder and a decoder, each with a length of its own.
    """
    is_decoders = has_decoder and not name.startswith("encoder_")
    sources = ["decoder_input_ids", "labels", "input_ids"] if is_decoders else ["input_ids"]
    shapes = batches[rank].shapes
    for source in sources:
        if len(shapes.get(source, ())) == 2:
            return max(batch.shapes[source][1] for batch in batches) - shapes[source][1]
    return 0

"""Builds the language model that a config describes, on the meta device and ready to train."""

import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from funcpar.cli.plan.causes import cause_of
from funcpar.cli.plan.precisions import Precision
from funcpar.errors import ArgumentError

_MOST_RESERVED_POSITIONS = 2
"""Some tables of positions, such as OPT's and BART's, have so many rows more than the config says."""


def build_model(config: Any, precision: Precision, lora_rank: int | None) -> Any:
    """Returns the model. With a rank it has LoRA's adapters, and only those require gradients."""
    auto_class, config = _language_model_of(config)
    try:
        with torch.device("meta"):
            # A config may name an implementation that is code on the hub. None picks transformers' own.
            model = auto_class.from_config(
                config,
                dtype=precision.compute if lora_rank else precision.weights,
                trust_remote_code=False,
                attn_implementation=None,
                experts_implementation=None,
            )
            if lora_rank:
                _add_adapters(model, lora_rank, precision.weights)
    except Exception as error:  # a model's constructor may raise anything at a size that it cannot use
        raise ArgumentError(
            f"This {config.model_type} model cannot be built ({cause_of(error)}): check its config."
        ) from error
    return model.train()


def check_sequence(model: Any, sequence: int) -> None:
    """Raises if the model has learned a vector for each position, and has too few for the sequence."""
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions is None:
        return
    vocabulary_size = model.get_input_embeddings().weight.shape[0]
    for table in model.modules():
        if not isinstance(table, nn.Embedding) or table.num_embeddings == vocabulary_size:
            continue
        if not 0 <= table.num_embeddings - positions <= _MOST_RESERVED_POSITIONS:
            continue
        # RoBERTa counts its positions from the row after that of the padding.
        first_row = 0 if table.padding_idx is None else table.padding_idx + 1
        most = min(positions, table.num_embeddings - first_row)
        if sequence > most:
            raise ArgumentError(
                f"--sequence is {sequence}, but the model has learned only {most} positions: pass at most "
                f"{most}."
            )


def _language_model_of(config: Any) -> tuple[Any, Any]:
    """Returns the auto class that builds the model, and the config for it. Of a multimodal model, that is
    the text model's config if transformers can build that alone."""
    for each in filter(None, [getattr(config, "text_config", None), config]):
        kind = type(each)
        if getattr(each, "is_encoder_decoder", False):
            if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
                return transformers.AutoModelForSeq2SeqLM, each
        elif kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(each, "is_decoder", False):
            return transformers.AutoModelForMaskedLM, each
        elif kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM, each
    if hasattr(config, "text_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText, config
    raise ArgumentError(
        f"A {config.model_type} model is no causal, masked or sequence-to-sequence language model: name one "
        "that is, or plan this one in Python with funcpar.shard."
    )


def _add_adapters(model: Any, rank: int, dtype: torch.dtype) -> None:
    """Freezes the model, and gives each linear layer but the head an adapter with weights of this dtype."""
    import peft  # only --lora needs it

    # peft's "all-linear" would also take in the stacked weights of experts, which are no layers of their own.
    linear_layers = [
        re.escape(name)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    ]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules="|".join(linear_layers)), model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)

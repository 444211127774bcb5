"""Defines the small models that `funcpar check` trains. Each takes one batch, and returns its loss."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcpar.api.values import constrain
from funcpar.core.spec import P

BATCH = P(("data", "model"))
"""The spec that splits the batch over the whole mesh."""


@dataclass(frozen=True)
class DecoderSize:
    """The sizes of a `Decoder`. With fewer `key_heads` than `heads`, its attention has grouped heads."""

    layers: int = 1
    width: int = 64
    heads: int = 4
    key_heads: int = 4
    vocabulary: int = 101
    length: int = 17


class Decoder(nn.Module):
    """A GPT-like language model, in plain PyTorch.

    If `pinned`, its activations move between three layouts, so that a step needs all four collectives:
    split by batch between layers, by heads in attention, and by features inside the MLP.
    """

    def __init__(self, size: DecoderSize, dropout: float = 0.0, pinned: bool = False) -> None:
        super().__init__()
        self.size = size
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Parameter(torch.randn(size.length, size.width))
        self.blocks = nn.ModuleList(_DecoderBlock(size, dropout, pinned) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x)
        return _cross_entropy(self.head(self.norm(x)).flatten(0, 1), tokens[:, 1:].flatten())

    def batch(self, rows: int) -> Tensor:
        return torch.randint(self.size.vocabulary, (rows, self.size.length + 1))


class _DecoderBlock(nn.Module):
    """One layer of a `Decoder`: causal attention and an MLP, each with a norm and a residual sum."""

    def __init__(self, size: DecoderSize, dropout: float, pinned: bool) -> None:
        super().__init__()
        self.dropout, self.pinned = dropout, pinned
        self.head_width, self.grouped = size.width // size.heads, size.key_heads < size.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(size.width), nn.LayerNorm(size.width)
        self.query = nn.Linear(size.width, size.width)
        # A key's bias has a gradient of zero, and rounding noise cannot be compared.
        self.key = nn.Linear(size.width, size.key_heads * self.head_width, bias=False)
        self.value = nn.Linear(size.width, size.key_heads * self.head_width)
        self.mix = nn.Linear(size.width, size.width)
        self.up, self.down = nn.Linear(size.width, 4 * size.width), nn.Linear(4 * size.width, size.width)

    def forward(self, x: Tensor) -> Tensor:
        p = self.dropout if self.training else 0.0
        normed = self._pin(self.attention_norm(x), BATCH)
        q, k, v = (self._heads(layer(normed)) for layer in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True, enable_gqa=self.grouped)
        mixed = self._pin(mixed.transpose(1, 2).flatten(2), BATCH)
        x = self._pin(x + F.dropout(self.mix(mixed), p), BATCH)
        normed = self._pin(self.mlp_norm(x), P("data"))
        hidden = self._pin(F.gelu(self.up(normed), approximate="tanh"), P("data", None, "model"))
        return self._pin(x + F.dropout(self.down(hidden), p), BATCH)

    def _heads(self, x: Tensor) -> Tensor:
        heads = self._pin(x, BATCH).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
        return self._pin(heads, P("data", "model"))

    def _pin(self, x: Tensor, spec: P) -> Tensor:
        return constrain(x, spec) if self.pinned else x


class ResidualNet(nn.Module):
    """One block of a ResNet in `channels_last`, trained to give back its input.

    Its batch statistics span the ranks.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(2))
        self.first_norm, self.second_norm = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        x = F.relu(self.first_norm(constrain(self.first(images), BATCH)))
        x = F.relu(self.second_norm(constrain(self.second(x), BATCH)) + images)
        return F.mse_loss(x, images)

    def batch(self, rows: int) -> Tensor:
        return torch.randn(rows, 8, 5, 7).contiguous(memory_format=torch.channels_last)


class TransformersModel(nn.Module):
    """One of transformers' language models, made from a small config with random weights."""

    def __init__(self, model_type: str, vocabulary: int = 101, length: int = 17, **settings: Any) -> None:
        import transformers

        super().__init__()
        self._vocabulary, self._length = vocabulary, length
        tokens = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.AutoConfig.for_model(model_type, **tokens, **settings)
        self.model = transformers.AutoModelForCausalLM.from_config(config).train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def batch(self, rows: int) -> Tensor:
        return torch.randint(self._vocabulary, (rows, self._length))


class PaddedModel(TransformersModel):
    """One of transformers' models on batches in which the token 0 is padding, at either end of a row."""

    def forward(self, tokens: Tensor) -> Tensor:
        is_token = tokens != 0
        # A token that follows padding would be predicted by a query that may see no key.
        labels = tokens.masked_fill(~(is_token & is_token.roll(1, 1)), -100)
        return self.model(tokens, attention_mask=is_token, labels=labels, use_cache=False).loss

    def batch(self, rows: int) -> Tensor:
        tokens = super().batch(rows)
        tokens[0, :3] = tokens[1, -4:] = 0
        return tokens


def gpt2(dropout: float = 0.0) -> TransformersModel:
    dropouts: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return TransformersModel("gpt2", n_layer=1, n_embd=64, n_head=2, n_positions=32, **dropouts)


def llama(kind: type[TransformersModel] = TransformersModel) -> TransformersModel:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return kind("llama", num_hidden_layers=1, hidden_size=64, intermediate_size=96, **heads)


def llama_of_size(size: DecoderSize) -> TransformersModel:
    """Returns a Llama whose MLP is four times its width, and whose embedding is its head, as in Llama 3.2."""
    return TransformersModel(
        "llama",
        size.vocabulary,
        size.length,
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        intermediate_size=4 * size.width,
        num_attention_heads=size.heads,
        num_key_value_heads=size.key_heads,
        tie_word_embeddings=True,
    )


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), target)

"""Attention's masks and heads, spelled in many ways, and what to look for in the graph that results."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import funcpar


def positions(pad):
    keys = torch.arange(pad.shape[-1], device=pad.device)
    return keys[:, None], keys


def ones(pad):
    return pad.new_ones(pad.shape[-1], pad.shape[-1])


def compared(pad):
    queries, keys = positions(pad)
    return keys <= queries


def filled_in_place(pad):
    return torch.zeros_like(ones(pad), dtype=torch.float32).masked_fill_(ones(pad).triu(1), -math.inf)


def lowest_number(pad):
    return (1.0 - ones(pad).tril().float())[None, None] * torch.finfo(torch.float32).min


def window(pad, width):
    queries, keys = positions(pad)
    return (queries >= keys) & (keys > queries - width)


def documents(pad, length):
    queries, keys = positions(pad)
    return compared(pad) & (queries // length == keys // length)


def documents_by_sample(pad, shifts):
    """Each sample's positions are shifted, and a document ends at the position that equals the length."""
    samples, (queries, keys) = torch.arange(len(pad), device=pad.device), positions(pad)
    shifted = keys.expand(len(pad), -1) + shifts(samples)
    document = (shifted == pad.shape[-1]).cumsum(1).view(-1).view(len(pad), -1)
    samples = samples[:, None, None, None]
    return compared(pad) & (document[samples, queries] == document[samples, keys])


def numbered(pad):
    """A document starts at each position that is padding."""
    return (~pad).cumsum(-1)


def same(numbers):
    return (numbers[:, :, None] == numbers[:, None, :]).unsqueeze(1)


def by_positions(pad, width=100, step=1, join=torch.logical_and):
    """As transformers packs: by positions, which here jump both forwards and back."""
    places = (torch.arange(pad.shape[-1], device=pad.device) + numbered(pad)) % 7
    keys, queries = places[:, None, None, :], places[:, None, :, None]
    numbers = (places.diff(prepend=places[:, :1] - 1) != step).cumsum(-1)
    in_document = numbers[:, None, :, None] == numbers[:, None, None, :]
    return join((keys <= queries) & (keys > queries - width), in_document)


def added(pad):
    hidden = torch.zeros_like(pad, dtype=torch.float32).masked_fill(~pad, -math.inf)
    return filled_in_place(pad) + hidden.view(len(pad), 1, 1, -1)


# Each takes `pad`, which is True where a key is not padding.
CAUSAL = {
    "compared": compared,
    "triangle": lambda pad: ones(pad).tril(),
    "negated": lambda pad: ~ones(pad).triu(1).expand(len(pad), 1, -1, -1),
    "filled_in_place": filled_in_place,
    "lowest_number": lowest_number,
    "nn_transformers": lambda pad: nn.Transformer.generate_square_subsequent_mask(pad.shape[-1], pad.device),
    "wide_window": lambda pad: window(pad, pad.shape[-1]),
    "one_document": lambda pad: documents(pad, pad.shape[-1]),
    "one_document_in_each_sample": lambda pad: documents_by_sample(pad, lambda samples: 0),
}
PADDED = {
    "padded": lambda pad: compared(pad) & pad[:, None, None],
    "padded_by_adding": added,
    "padded_by_negating": lambda pad: ~(ones(pad).triu(1) | (pad == 0)[:, None, None]),
}
BANDED = {
    "window": lambda pad: window(pad, pad.shape[-1] - 1),
    "window_by_distance": lambda pad: ((distance := torch.sub(*positions(pad))) >= 0) & (distance < 4),
    "window_of_triangles": lambda pad: ones(pad).tril().triu(-2),
    "window_added": lambda pad: filled_in_place(pad).masked_fill(ones(pad).tril(-3), -math.inf)[None, None],
    "window_with_padding": lambda pad: window(pad, 2) & pad[:, None, None],
    "documents": lambda pad: documents(pad, 4),
    "documents_in_later_samples": lambda pad: documents_by_sample(pad, lambda samples: samples[:, None]),
    "documents_in_all_samples": lambda pad: documents_by_sample(pad, lambda samples: 2),
    "documents_by_positions": by_positions,
    "a_window_by_positions": lambda pad: by_positions(pad, width=2),
    "documents_from_data": lambda pad: compared(pad) & same(numbered(pad)),
    "documents_in_a_window": lambda pad: ~(~window(pad, 3) | ~same(numbered(pad) - 1)) & pad[:, None, None],
}
NEAR_MISSES = {
    "a_window_on_both_sides": lambda pad: torch.sub(*positions(pad)).abs() < 3,
    "a_window_and_all_the_future": lambda pad: ones(pad).triu(-2),
    "two_windows": lambda pad: window(pad, 2) | (window(pad, 6) & ~window(pad, 4)),
    "a_window_or_a_document": lambda pad: window(pad, 3) | documents(pad, 4),
    "a_window_and_the_first_key": lambda pad: window(pad, 3) | (positions(pad)[1] == 0),
    "a_window_that_grows": lambda pad: compared(pad) & (2 * positions(pad)[1] >= positions(pad)[0]),
    "positions_in_other_steps": lambda pad: by_positions(pad, step=2),
    "positions_across_documents": lambda pad: by_positions(pad, join=lambda earlier, _: earlier),
    "positions_or_documents": lambda pad: by_positions(pad, join=torch.logical_or) & compared(pad),
    "documents_on_both_sides": lambda pad: same(numbered(pad)),
    "documents_in_turns": lambda pad: compared(pad) & same(positions(pad)[1][None] % 3),
    "documents_in_any_order": lambda pad: compared(pad) & same(pad.long()),
    "documents_counted_down_too": lambda pad: compared(pad) & same((2 * pad.long() - 1).cumsum(1)),
    "documents_counted_over_samples": lambda pad: compared(pad) & same(pad.cumsum(0)),
    "other_documents": lambda pad: (
        compared(pad) & (numbered(pad)[:, None, :, None] == pad.cumsum(1)[:, None, None])
    ),
    "strictly": lambda pad: ones(pad).tril(-1),
    "one_ahead": lambda pad: ones(pad).tril(1),
    "transposed": lambda pad: compared(pad).mT,
    "prefix": lambda pad: compared(pad) | ~pad[:, None, None],
    "padded_queries": lambda pad: compared(pad) & pad[:, None, :, None],
    "only_discouraged": lambda pad: ones(pad).triu(1) * -2.0,
    "padded_finitely": lambda pad: ~(compared(pad) & pad[:, None, None]) * torch.finfo(torch.float32).min,
    "positions_from_data": lambda pad: pad.cumsum(1)[:, None, None] <= pad.cumsum(1)[:, None, :, None],
}


def operands(length=11, dtype=torch.float32, device="cpu"):
    """Queries have twice the keys' heads. One sequence is padded on the left, and one on the right."""
    q, k, v = (torch.randn(3, heads, length, 16).to(device, dtype) for heads in (4, 2, 2))
    pad = torch.ones(3, length, dtype=torch.bool)
    pad[0, :2] = pad[1, -3:] = False
    return q, k, v, pad.to(device)


def with_gradients(make_mask, dropout_p=0.0):
    """Attention as transformers writes it while it is traced."""

    def repeated(x):
        return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(len(x), -1, *x.shape[2:])

    def loss(q, k, v, pad):
        mask = make_mask(pad)
        if mask.is_floating_point() and q.dtype != mask.dtype:
            mask = mask.to(q.dtype)
        out = F.scaled_dot_product_attention(q, repeated(k), v.repeat_interleave(2, 1), mask, dropout_p)
        return out.sin().sum(), out

    return torch.func.grad(loss, (0, 1, 2), has_aux=True)


def attention_calls(plan: funcpar.Plan):
    calls = (node.call for node in plan.timeline.tasks.graph.nodes)
    return [call for call in calls if "attention" in call.op.name()]


def has_square(plan: funcpar.Plan, length):
    """Whether any value has an entry for each query and key."""
    return any(meta.shape[-2:] == (length, length) for meta in plan.timeline.tasks.graph.values)

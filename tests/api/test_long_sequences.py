"""Attention is split along the sequence, with eager's numbers."""

import pytest
import torch
from torch.testing import assert_close

import funcpar
from funcpar import Mesh
from tests.captures import counting
from tests.long_sequences import (
    KINDS,
    along_the_sequence,
    check_decoder,
    decoder_step,
    one_sequence,
    query_splits,
    slow_mesh,
)
from tests.ranks import run_on_ranks


@pytest.mark.parametrize("kind", KINDS)
def test_on_two_axes_at_a_length_that_does_not_divide(kind):
    check_decoder(kind, slow_mesh(a=2, b=2), 131, torch.float64)


def on_real_ranks(ranks):
    for kind, dtype in zip(KINDS, (torch.bfloat16, torch.float32, torch.bfloat16, torch.float32)):
        check_decoder(kind, slow_mesh(a=ranks), 800, dtype)


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_real_ranks(ranks):
    run_on_ranks(ranks, on_real_ranks, ranks)


@pytest.mark.parametrize("kind", ["causal", "padded"])
def test_each_rank_gets_stripes_and_only_keys_and_values_are_gathered(kind):
    plan = check_decoder(kind, slow_mesh(a=2), 4096, torch.float32, heads=2)
    assert [split.outer for splits in query_splits(plan) for split in splits] == [16, 16]
    assert "1 split along the sequence over a in 16 stripes\n" in str(plan)
    large = [each for each in plan.collectives if each.bytes >= 4096 * 8 * 4]
    keys_and_values = 2 * 4096 * 8 * 4
    for kind in "all_gather", "reduce_scatter", "all_reduce":
        assert sum(each.bytes for each in large if each.kind == kind) <= 1.5 * keys_and_values, str(plan)
    assert {each.kind for each in large} in ({"all_gather", "reduce_scatter"}, {"all_gather", "all_reduce"})


def test_dropouts_masks_are_those_of_one_device():
    step, params = decoder_step("causal", torch.float32, attention_dropout=0.3)
    batch, found = one_sequence("causal", 70), []
    for ranks in 1, 2:
        torch.manual_seed(1)
        sharded = along_the_sequence(step, slow_mesh(a=ranks))
        found.append(sharded(params, batch))
    assert_close(*found)
    assert all(query_splits(sharded.plan(params, batch)))


@pytest.mark.parametrize("kind", ["causal", "packed"])
def test_one_plan_serves_many_lengths(kind):
    step, params = decoder_step(kind, torch.float32)
    sharded = along_the_sequence(step, slow_mesh(a=3))
    with counting() as counts:
        for length in 70, 81, 65, 97:
            batch = one_sequence(kind, length)
            assert_close(sharded(params, batch), step(params, batch))
    assert counts.captures.call_count == counts.searches.call_count == 2
    assert all(query_splits(sharded.plan(params, batch)))


def test_the_search_mixes_it_with_heads_where_those_are_too_few():
    def attend(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).sum()

    q = torch.empty(1, 2, 1 << 19, 64, dtype=torch.bfloat16, device="meta")
    plans = [
        funcpar.shard(torch.func.grad(attend, (0, 1, 2)), mesh).plan(q, q, q)
        for mesh in (Mesh(a=1, hardware="h100"), Mesh(a=2, b=4, hardware="h100"))
    ]
    assert 6.5 < plans[0].time / plans[1].time < 8
    assert [len(splits) for splits in query_splits(plans[1])] == [1, 1]

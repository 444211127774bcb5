"""Checkpointed layers against PyTorch's caching allocator."""

import copy

import pytest
import torch
import transformers

from funcpar import Mesh, shard_module
from tests.mock_gpu.values import without_values


def peak_of_a_step(model, batch):
    for _ in range(2):  # the first step captures, and makes the libraries' workspaces
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(**batch).loss.backward()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
def test_gradient_checkpointing_needs_no_more_than_in_eager():
    config = transformers.GPT2Config(vocab_size=256, n_embd=256, n_layer=4, n_head=4)
    with without_values():
        plain = transformers.GPT2LMHeadModel(config).to("cuda", torch.bfloat16).train()
        plain.gradient_checkpointing_enable()
        tokens = torch.zeros(16, 1024, dtype=torch.int64, device="cuda")
        batch = {"input_ids": tokens, "labels": tokens}
        sharded = shard_module(copy.deepcopy(plain), Mesh(data=1, device="cuda"), (), batch)
        assert peak_of_a_step(sharded, batch) <= peak_of_a_step(plain, batch)

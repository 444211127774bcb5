"""Padded batches of changing sizes on CUDA, where attention pads its bias and the fused ops are kernels."""

import copy
import random

import torch
from torch.testing import assert_close

from funcpar import Mesh, shard_module
from tests.api.test_sizes import assert_same_step, padded, tiny
from tests.layouts import eager_to_split


def on_gpu(batch, length):
    return {name: x.cuda() for name, x in padded(batch, length).items()}


def test_aligned_and_other_lengths_share_a_capture_and_give_eagers_numbers(counts):
    plain = tiny("llama", hidden_size=32).cuda()
    mesh = Mesh(a=2, hardware=eager_to_split(random.Random(0)))
    model = shard_module(copy.deepcopy(plain), mesh, (), on_gpu(2, 4))
    for size in (4, 7), (3, 8), (2, 17):
        assert_same_step(model, plain, on_gpu(*size), rtol=1e-3, atol=1e-4)
    assert counts.captures.call_count == 2


def test_kernels_with_dropout_give_the_cpus_numbers_at_a_later_size():
    plain, results = tiny("gpt2").train(), []
    last = padded(3, 9)
    for device, earlier_sizes in ("cuda", [(2, 4), (4, 6)]), ("cpu", [(3, 9)]):
        first, *others = [{k: x.to(device) for k, x in padded(*size).items()} for size in earlier_sizes]
        model = shard_module(copy.deepcopy(plain).to(device), Mesh(a=2, device=device), (), first)
        for batch in others:
            model.forward.warmup(**batch)
        torch.manual_seed(1)
        loss = model(**{name: x.to(device) for name, x in last.items()}).loss
        loss.backward()
        results.append([loss.cpu(), *(p.grad.cpu() for p in model.parameters())])
    assert_close(*results, rtol=1e-3, atol=1e-4)

"""`generate` and a module's other methods on real ranks, against the plain model's. One launch runs all."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, from_local, gather
from tests.api.generation.models import PROMPTS, assert_alike, cached_tensors, decoder, generate, sharded_copy
from tests.ranks import run_on_ranks


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).eval()


def samples_between_training_steps(model, plain):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)]
    for _ in range(2):
        for each, optimizer in zip((model, plain), optimizers):
            each(input_ids=PROMPTS, labels=PROMPTS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_alike(generate(model), generate(plain))


def draws_as_rank_0(model, plain, rank):
    torch.manual_seed(0)
    expected, state_after = generate(plain, do_sample=True), torch.get_rng_state()
    own_state = torch.manual_seed(rank).get_state()
    assert_alike(generate(model, do_sample=True), expected)
    assert torch.equal(torch.get_rng_state(), own_state if rank else state_after)


def stays_in_step(model, plain, mesh, rank):
    expected = generate(plain).sequences
    assert generate(model, max_time=0.0 if rank else 1e6).sequences.tolist() == expected[:, :6].tolist()

    own_prompts = PROMPTS.chunk(2)[rank]
    assert torch.equal(generate(model, from_local(own_prompts, mesh, P("a"))).sequences, expected)
    for prompts in own_prompts, PROMPTS[:, rank:]:
        with pytest.raises(funcpar.Error, match=r"0 and 1 pass different 'attention_mask'.*from_local"):
            generate(model, prompts)
    with pytest.raises(funcpar.Error, match="picked different tokens"):
        generate(model, sequence_bias=[[[10 + rank], 1e3]])
    with pytest.raises(funcpar.Error, match="must not be under `if rank == 0`"):
        model(input_ids=PROMPTS, labels=PROMPTS) if rank else generate(model)

    def fail_on_rank_1(tokens, scores):
        return scores * (1 / (1 - rank))

    with pytest.raises((ZeroDivisionError, funcpar.Error), match="division by zero"):
        generate(model, logits_processor=[fail_on_rank_1])
    assert torch.equal(generate(model).sequences, expected)


def other_methods_work(model, plain):
    def use(model):
        model.requires_grad_()
        hidden = model.model(PROMPTS[1:2]).last_hidden_state + model.get_input_embeddings()(PROMPTS[1:2])
        model.lm_head(hidden).square().mean().backward()
        torch.manual_seed(0)
        model.resize_token_embeddings(53, mean_resizing=False)
        return hidden, model.lm_head(hidden), model.model.norm.weight.grad

    assert_close(gather(use(model)), use(plain), rtol=1e-3, atol=1e-3)


def holds_the_cache_once(model):
    addresses = []

    def note_addresses(module, args, result):
        (layer,) = result.past_key_values.layers
        addresses.append((layer.keys.to_local().data_ptr(), layer.values.to_local().data_ptr()))

    with model.get_base_model().register_forward_hook(note_addresses):
        ours = generate(model)
    assert len(addresses) == 6 and len(set(addresses[1:])) == 1
    assert [x.numel() / x.to_local().numel() for x in cached_tensors(ours)] == [2, 2]


def everything():
    mesh, rank = Mesh(a=2), dist.get_rank()
    # The heads are wide, so that the plan splits the cache.
    plain = with_lora(decoder("llama", head_dim=1024, initializer_range=0.05))
    model = sharded_copy(plain, mesh, trains=True)
    samples_between_training_steps(model, plain)
    holds_the_cache_once(model)
    draws_as_rank_0(model, plain, rank)
    stays_in_step(model, plain, mesh, rank)
    with model.disable_adapter(), plain.disable_adapter():
        assert_alike(generate(model, max_new_tokens=1), generate(plain, max_new_tokens=1))
    model, plain = model.merge_and_unload(), plain.merge_and_unload()
    assert_alike(generate(model, num_beams=2), generate(plain, num_beams=2))
    other_methods_work(model, plain)


def test_on_two_ranks():
    run_on_ranks(2, everything)

"""`generate` on a simulated mesh, against the plain model's."""

import copy

import pytest
import torch
import transformers

import funcpar
from funcpar import Mesh
from tests.api.generation.models import PROMPTS, assert_alike, decoder, generate, sharded_copy, t5

MESH = Mesh(a=2)


def test_64_tokens_take_two_captures_and_later_calls_none(counts):
    plain = decoder("gpt2")
    model = sharded_copy(plain, MESH)
    before = counts.captures.call_count
    expected = generate(plain, max_new_tokens=64)
    assert_alike(generate(model, max_new_tokens=64), expected)

    options = {"max_new_tokens": 64, "eos_token_id": expected.sequences[:, 8].tolist()}
    assert_alike(generate(model, cache_implementation="static", **options), generate(plain, **options))
    assert counts.captures.call_count - before == 2


def test_a_sliding_window_and_a_cache_that_grows_and_goes_on(monkeypatch):
    """Llama's own mask ignores this option, so only its cache keeps to the window."""
    monkeypatch.setattr("funcpar.api.generation.decoder._ROOM", 1)
    plain = decoder("llama", sliding_window=4)
    results = []
    for model in sharded_copy(plain, MESH), plain:
        first = generate(model, max_new_tokens=9)
        longer = torch.cat([first.sequences, PROMPTS[:, -2:]], 1)
        results.append(generate(model, longer, cache=first.past_key_values, max_new_tokens=1))
    assert_alike(*results)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: decoder("gemma2", sliding_window=4, num_hidden_layers=2), {}),
        # It takes its position from the keys' length, so a cache with empty room would give other logits.
        (lambda: decoder("gpt_neo", attention_types=[[["local"], 1]], window_size=3), {"max_new_tokens": 2}),
        (t5, {"num_beams": 3, "num_return_sequences": 2}),
    ],
    ids=["gemma2", "gpt_neo", "t5_with_beams"],
)
def test_other_kinds_of_model(make, options):
    plain = make()
    assert_alike(generate(sharded_copy(plain, MESH), **options), generate(plain, **options))


def test_an_assistants_wrong_guesses_are_dropped_from_the_cache():
    plain, assistant = decoder("gpt2"), decoder("gpt2", initializer_range=0.2)
    assistant.generation_config.update(num_assistant_tokens=1, assistant_confidence_threshold=0.0)
    ours = generate(sharded_copy(plain, MESH), PROMPTS[1:2], assistant_model=assistant)
    assert_alike(ours, generate(plain, PROMPTS[1:2]))


def test_forward_fills_a_cache_that_the_caller_has_made():
    plain, logits = decoder("gpt2"), []
    for model in sharded_copy(plain, MESH), plain:
        cache = transformers.DynamicCache()
        with torch.no_grad():
            logits.append([model(tokens, cache=cache).logits for tokens in PROMPTS.split(4, dim=1)])
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3)


def test_a_copy_uses_its_own_weights_and_what_cannot_work_is_refused():
    plain = decoder("gpt2")
    model = sharded_copy(plain, MESH)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_alike(generate(twin, max_new_tokens=1), generate(plain, max_new_tokens=1))

    attributes = dict(vars(model))
    for options, message in [
        ({"cache": transformers.StaticCache(plain.config, 16)}, "StaticCache.*Pass a DynamicCache"),
        ({"cache": transformers.DynamicCache(config=transformers.MambaConfig())}, "use_cache=False"),
        ({"cache_implementation": "paged"}, "Leave cache_implementation unset"),
    ]:
        with pytest.raises(funcpar.Error, match=message):
            generate(model, **options)
    with pytest.raises(funcpar.Error, match="cannot be called inside"):
        funcpar.shard(model.generate, MESH)(PROMPTS)
    assert vars(model) == attributes

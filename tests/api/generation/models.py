"""Tiny language models whose tokens depend on all that the cache holds, and a left-padded batch for them."""

import copy

import torch
import transformers
from torch.testing import assert_close

from funcpar import P, gather, shard_module

PROMPTS = torch.tensor([[0, 0, 14, 10, 33], [7, 21, 3, 45, 9], [0, 0, 0, 28, 5], [40, 2, 19, 19, 31]])
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": False,
    "initializer_range": 0.3,
}


def decoder(kind, **options):
    torch.manual_seed(0)
    sizes = {name: value for name, value in SIZES.items() if kind != "gpt_neo" or name != "head_dim"}
    config = transformers.AutoConfig.for_model(kind, **TOKENS | sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=0, initializer_factor=3.0)
    return transformers.T5ForConditionalGeneration(config).eval()


def sharded_copy(plain, mesh, trains=False):
    """A copy with every matrix split. Unless it `trains`, no backward pass is planned, which saves time."""
    specs = {name: P(mesh.axis_names) for name, x in plain.named_parameters() if x.ndim == 2}
    with torch.set_grad_enabled(trains):
        batch = {"input_ids": PROMPTS, "labels": PROMPTS}
        return shard_module(copy.deepcopy(plain), mesh, (), batch, param_specs=specs)


def generate(model, prompts=PROMPTS, **options):
    prompts = prompts.to(model.device)
    defaults = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(input_ids=prompts, attention_mask=prompts != 0, **defaults | options)


def cached_tensors(result):
    """The keys and values of all layers of the cache that `generate` has returned."""
    return [x for layer in result.past_key_values for x in layer if x is not None and x.ndim]


def assert_alike(ours, theirs):
    """Compares two results of `generate`: the tokens, each step's logits, and the cache."""
    assert type(ours.sequences) is torch.Tensor and ours.sequences.tolist() == theirs.sequences.tolist()
    assert_close(ours.logits, theirs.logits, rtol=1e-3, atol=1e-3)
    assert_close(gather(cached_tensors(ours)), cached_tensors(theirs), rtol=1e-3, atol=1e-3)
    assert ours.past_key_values.get_seq_length() == theirs.past_key_values.get_seq_length()

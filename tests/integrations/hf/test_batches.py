"""Ragged batches are joined exactly where more padding leaves a plain model's results as they are."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.neftune import neftune_post_forward_hook

from funcpar.integrations.hf.batches import pads_to_join, summarise
from tests.integrations.hf.runs import SIZES, VOCABULARY, llama

ENCODER_DECODER = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": VOCABULARY}
MODELS = {
    "BertForSequenceClassification": SIZES,
    "BertLMHeadModel": SIZES,  # Without `is_decoder`, it also sees later tokens.
    "GPT2LMHeadModel": SIZES,
    "LlamaForSequenceClassification": SIZES,
    "FNetForMaskedLM": SIZES,
    "ConvBertForTokenClassification": SIZES | {"embedding_size": 16},
    "XLNetForSequenceClassification": {"d_model": 16, "n_head": 2, "n_layer": 1, "vocab_size": VOCABULARY},
    "MBartForConditionalGeneration": ENCODER_DECODER,
}


def batch_of(tokens, padding, has_mask, pad_token=0):
    batch = {"input_ids": F.pad(tokens, (0, padding), value=pad_token)}
    return batch | {"attention_mask": F.pad(torch.ones_like(tokens), (0, padding))} if has_mask else batch


def pads_for(model, tokens, has_mask):
    batches = [batch_of(tokens, padding, has_mask) for padding in (0, 3)]
    return pads_to_join(model, [summarise(model, (), batch) for batch in batches])


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_batches_are_joined_if_padding_changes_nothing(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name])).eval()
    tokens = torch.randint(6, VOCABULARY, (2, 5))
    for has_mask in True, False:
        alone, padded = (model(**batch_of(tokens, padding, has_mask)).logits for padding in (0, 3))
        is_unchanged = torch.allclose(alone, padded[:, : alone.shape[1]], atol=1e-5)
        assert (pads_for(model, tokens, has_mask) is not None) == is_unchanged


@pytest.mark.parametrize("hook", [lambda module, args, x: x - x.mean(1, True), neftune_post_forward_hook])
def test_a_hook_gets_its_own_ranks_batch(hook):
    model, tokens = llama(), torch.ones(2, 5, dtype=torch.long)
    model.enable_input_require_grads()
    assert pads_for(model, tokens, has_mask=True)
    model.get_input_embeddings().register_forward_hook(hook)
    assert pads_for(model, tokens, has_mask=True) is None

"""`flex_attention` is captured and split. On a CPU PyTorch's has no backward pass, so that is written out."""

import copy

import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.testing import assert_close

import funcpar
from funcpar import P
from tests.attention import attention_calls, has_square
from tests.long_sequences import SIZES, slow_mesh

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:.*_compile flag")
MESH, LENGTH = slow_mesh(a=2, b=2), 11
SPECS = (P("a", "b"),) * 3 + (None,)


def operands():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, LENGTH, 16) for heads in (4, 2, 2))
    return q, k, v, torch.rand(2, LENGTH) < 0.3


def causal(b, h, q, k):
    return q >= k


def packed(starts):
    documents = starts.cumsum(-1)
    return lambda b, h, q, k: (q >= k) & (documents[b, q] == documents[b, k])


MASKS = {
    "causal": lambda starts: causal,
    "window": lambda starts: lambda b, h, q, k: (q >= k) & (q - k < 3),
    "packed": packed,
    "by head, with blind queries": lambda starts: lambda b, h, q, k: starts[b][k] & (q > k + h),
}


def with_slopes(score, b, h, q, k):
    return (score / 2).tanh() + (h + 1) * (k - q) / 8


def written_out(q, k, v, mask_mod, score_mod):
    indices = torch.cartesian_prod(*map(torch.arange, (2, 4, LENGTH, LENGTH)))
    scores = q @ k.repeat_interleave(2, 1).mT / 4
    if score_mod:
        scores = score_mod(scores, *indices.T.view(4, *scores.shape))
    is_visible = torch.stack([mask_mod(*each) for each in indices]).view(scores.shape)
    weights = scores.exp() * is_visible
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-20) @ v.repeat_interleave(2, 1)


@pytest.mark.parametrize("score_mod", [None, with_slopes])
@pytest.mark.parametrize("name", MASKS)
def test_results_and_gradients(name, score_mod):
    def attend(q, k, v, starts):
        block_mask = create_block_mask(MASKS[name](starts), 2, 4, LENGTH, LENGTH, q.device)
        return flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True)

    def gradients_of(function):
        return torch.func.grad(
            lambda *args: ((out := function(*args)).sin().sum(), out), (0, 1, 2), has_aux=True
        )

    args, sharded = operands(), funcpar.shard(gradients_of(attend), MESH, in_specs=SPECS)
    expected = gradients_of(lambda q, k, v, starts: written_out(q, k, v, MASKS[name](starts), score_mod))(
        *args
    )
    assert_close(sharded(*args), expected)
    plan = sharded.plan(*args)
    assert not plan.fallbacks and all(each.bytes < args[1].nbytes / 4 for each in plan.collectives)
    assert has_square(plan, LENGTH) == (score_mod is not None or name.startswith("by head"))


def test_a_compiled_call_with_a_mask_from_outside_gives_pytorchs_results():
    q, k, v, starts = operands()
    block_mask = create_block_mask(MASKS["by head, with blind queries"](starts), 2, 4, LENGTH, LENGTH, "cpu")
    options = {"scale": 0.3, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    compiled = torch.compile(flex_attention)
    sharded = funcpar.shard(lambda *args: compiled(*args[:3], with_slopes, args[3], **options), MESH)
    expected = flex_attention(q, k, v, with_slopes, block_mask, **options)
    assert_close(sharded(q, k, v, block_mask), expected)


def test_a_score_mod_that_works_in_place_is_obeyed():
    q, *_ = operands()
    sharded = funcpar.shard(lambda q: flex_attention(q, q, q, lambda score, b, h, q, k: score.add_(k)), MESH)
    assert_close(sharded(q), flex_attention(q, q, q, lambda score, b, h, q, k: score + k))


def test_a_mask_that_does_not_fit_or_has_only_blocks_is_refused():
    q, *_ = operands()
    for block_mask, message in [
        (create_block_mask(causal, None, None, 12, 12, "cpu"), "Make one for these lengths"),
        (
            BlockMask.from_kv_blocks(
                torch.ones(1, 1, 1).int(), torch.zeros(1, 1, 1, 1).int(), BLOCK_SIZE=LENGTH
            ),
            "no mask_mod",
        ),
    ]:
        with pytest.raises(Exception, match=message):
            funcpar.shard(lambda q, mask: flex_attention(q, q, q, block_mask=mask), MESH)(q, block_mask)


def test_a_transformers_model_that_asks_for_it_gets_a_causal_kernel():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_attention_heads=2))
    flexible, tokens = copy.deepcopy(model), torch.randint(32, (2, LENGTH))
    flexible.set_attn_implementation("flex_attention")
    funcpar.shard_module(flexible, MESH, (tokens,), {"labels": tokens})
    losses = [each(tokens, labels=tokens).loss for each in (flexible, model)]
    assert_close(
        *(torch.autograd.grad(loss, each.parameters()) for loss, each in zip(losses, (flexible, model)))
    )
    assert [call.is_causal for call in attention_calls(flexible.forward.plan())] == [True, True]

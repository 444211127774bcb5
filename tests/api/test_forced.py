"""What capture turns on or off must not change numbers."""

import copy

import pytest
import torch
from torch import nn
from torch.compiler import is_compiling
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcpar
from funcpar import Mesh, shard, shard_module
from tests.ranks import run_on_ranks

MESH = Mesh(a=2)
TOKENS = torch.arange(12).view(2, 6)


def decoder(kind="llama", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.5)
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **kwargs):
        return self.model(**kwargs)


@pytest.mark.parametrize("make", [decoder, lambda: Wrapper(decoder(attn_implementation="eager"))])
def test_positions_that_restart_give_eagers_loss_with_and_without_a_cache(make):
    batch = {"input_ids": TOKENS, "labels": TOKENS, "position_ids": torch.arange(6).repeat(2, 1) % 3}
    plain = make()
    model, losses = shard_module(copy.deepcopy(plain), MESH, (), batch), []
    for option in {}, {"use_cache": False}, {"use_cache": True}:
        ours, theirs = model(**batch, **option), plain(**batch, **option)
        assert ours.keys() == theirs.keys()
        assert_close(ours.loss, theirs.loss)
        (ours.loss + theirs.loss).backward()
        assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)), rtol=1e-3, atol=1e-4)
        losses.append(theirs.loss)
    assert not torch.isclose(*losses[:2])

    cache = list(ours.values())[-1]
    for use in len, list, lambda cache: cache.get_seq_length(), lambda cache: cache[0]:
        with pytest.raises(funcpar.Error, match="cannot return its DynamicCache"):
            use(cache)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_a_cache_costs_nothing(kind):
    model = shard_module(decoder(kind), MESH, (TOKENS,), {"labels": TOKENS})
    usual, without = model.forward.plan(), model.forward.plan(TOKENS, labels=TOKENS, use_cache=False)
    assert usual.saved_schedule.fingerprint == without.saved_schedule.fingerprint


def test_a_modules_own_option_keeps_its_default():
    class Model(nn.Linear):
        def forward(self, x, use_cache=True):
            return super().forward(x) * (2 if use_cache else 1)

    plain, x = Model(4, 4), torch.randn(2, 4)
    assert_close(shard_module(copy.deepcopy(plain), MESH, (x,))(x), plain(x))


def test_the_users_code_is_not_told_that_it_is_compiled():
    def fn(x):
        return x * (2 if torch.compiler.is_compiling() else 3) + (5 if is_compiling() else 7)

    code = is_compiling.__code__
    assert_close(shard(fn, MESH)(torch.ones(2)), fn(torch.ones(2)))
    assert is_compiling.__code__ is code and not is_compiling()


def test_a_check_of_data_that_is_skipped_when_compiling_is_skipped():
    def fn(x):
        if not is_compiling() and x.isnan().any():
            raise ValueError
        return x + 1

    assert_close(shard(fn, MESH)(torch.ones(2)), fn(torch.ones(2)))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("has_norm", [False, True])
def test_an_encoder_in_inference_has_eagers_values_at_padding(has_norm):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    plain = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8) if has_norm else None).eval()
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.3)
    x, padding = torch.randn(3, 4, 8), torch.arange(4) >= torch.tensor([[4], [2], [1]])
    model = shard_module(copy.deepcopy(plain), MESH, (x,), {"src_key_padding_mask": padding})
    for records in False, True:
        for mask in padding, padding.flip(1):
            with torch.set_grad_enabled(records):
                assert_close(model(x, src_key_padding_mask=mask), plain(x, src_key_padding_mask=mask))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_of_data_gives_no_gradient():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](checkpoint(self[0], x, use_reentrant=True))

    plain, x = Model(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    model = shard_module(copy.deepcopy(plain), MESH, (x,))
    (model(x) + plain(x)).sum().backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


def _checkpointed(mesh):
    torch.manual_seed(0)
    x, layers = torch.randn(6, 4), nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4))
    model = shard_module(layers, mesh, (x,))
    function = shard(lambda x: nn.functional.dropout(x.sin()), mesh)
    for fn in model, lambda x: funcpar.gather(function(x)):
        found = []
        # The reentrant form comes first, so that its backward pass has to capture.
        for reentrant in True, False, None:
            torch.manual_seed(1)
            model.zero_grad()
            leaf = x.clone().requires_grad_()
            y = fn(leaf) if reentrant is None else checkpoint(fn, leaf, use_reentrant=reentrant)
            y.square().sum().backward()
            found.append(funcpar.gather([y, leaf.grad, model[0].weight.grad]))
        assert_close(found[0], found[2])
        assert_close(found[1], found[2])


def _checkpointed_on_ranks():
    _checkpointed(Mesh(a=2))


def test_a_checkpoint_around_a_sharded_call_gives_its_gradients():
    _checkpointed(MESH)
    run_on_ranks(2, _checkpointed_on_ranks)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_with_a_checkpoint_is_profiled(reentrant):
    def loss(w, x, wrap=True):
        def block(x):
            return (x @ w).sin()

        return (checkpoint(block, x * w[0], use_reentrant=reentrant) if wrap else block(x * w[0])).sum()

    def by_autograd(w, x, wrap=True):
        return torch.autograd.grad(loss(w, x, wrap), w)

    args = torch.randn(4, 4, requires_grad=True), torch.randn(6, 4)
    for step in torch.func.grad(loss), by_autograd:
        found, plain = funcpar.profile(step, *args), funcpar.profile(step, *args, False)
        assert found.flops.forward == plain.flops.forward > 0
        assert found.flops.backward >= plain.flops.backward > 0

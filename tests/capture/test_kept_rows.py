"""A matmul makes only the rows that the function keeps, with eager's results and gradients."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcpar
from funcpar import Mesh
from funcpar.capture import Backward, capture
from tests.captures import counting

WIDTH = 24


def operands(batch=4, length=7, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (batch, length, 3), (WIDTH, 3), (WIDTH,)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(function, args):
    result = function(*args)
    return result, torch.autograd.grad(result.sin().sum(), args, allow_unused=True)


def has_whole_logits(function, args):
    """Says whether forward or backward has any value with all the rows of the product."""
    graph = capture(function, args, {}, backward=Backward.ALWAYS).graph
    return any(value.numel == args[0].shape[:-1].numel() * WIDTH for value in graph.values)


def capped(x, w, b):
    return (F.linear(x, w, b) / 3).tanh() * 3


MOVED = {
    "shifted": lambda x, w, b: F.linear(x, w, b)[:, :-1],
    "with an ellipsis": lambda x, w, b: (x @ w.T)[..., 2:, :].contiguous(),
    "along the batch": lambda x, w, b: F.linear(x, w)[1:3],
    "of a matrix": lambda x, w, b: (x.flatten(0, 1) @ w.T.contiguous())[:-3],
    "of a view": lambda x, w, b: F.linear(x, w).view(2, 2, 7, WIDTH)[:, :, 1:],
    "empty": lambda x, w, b: F.linear(x, w, b)[:, 9:],
    "capped": lambda x, w, b: capped(x, w, b)[:, :-1],
    "cast": lambda x, w, b: F.linear(x.float(), w.float()).double()[:, :-1],
    "after a softmax": lambda x, w, b: (F.linear(x, w) + b.detach()).log_softmax(-1)[:, :-1],
    "a sum of two": lambda x, w, b: (F.linear(x, w) + 2 * F.linear(x.cos(), w, b))[:, :-1],
    "the same slice twice": lambda x, w, b: (y := F.linear(x, w))[:, :-1] * y[:, :-1].cos(),
    "checkpointed": lambda *args: checkpoint(capped, *args, use_reentrant=False)[:, :-1],
}
NEEDED_WHOLE = {
    "used again": lambda x, w, b: (y := F.linear(x, w))[:, :-1] + y.mean(),
    "two slices": lambda x, w, b: (y := F.linear(x, w))[:, :-1] * y[:, 1:],
    "a step": lambda x, w, b: F.linear(x, w)[:, ::2],
    "columns": lambda x, w, b: F.linear(x, w)[..., :-1],
    "a softmax over rows": lambda x, w, b: F.linear(x, w).softmax(1)[:, :-1],
    "a factor for each row": lambda x, w, b: (F.linear(x, w) * x[..., :1])[:, :-1],
    "other rows": lambda x, w, b: F.linear(x, w).view(4, 14, WIDTH // 2)[:, :-1],
    "transposed": lambda x, w, b: F.linear(x, w).transpose(0, 1)[:, :-1],
    "one of two results": lambda x, w, b: F.linear(x, w).sort().values[:, :-1],
    "dropout": lambda x, w, b: F.dropout(F.linear(x, w), 1e-12)[:, :-1],
}


@pytest.mark.parametrize("name", [*MOVED, *NEEDED_WHOLE])
def test_a_slice_moves_before_the_matmul_unless_the_other_rows_matter(name):
    function, args = (MOVED | NEEDED_WHOLE)[name], operands()
    sharded = funcpar.shard(function, Mesh(data=2, model=2))
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if name == "cast" else {}
    assert_close(with_gradients(sharded, args), with_gradients(function, args), **tolerance)
    assert has_whole_logits(function, args) == (name in NEEDED_WHOLE)


def test_a_slice_of_a_slice_moves_too():
    def function(x, w, b):
        return F.linear(x, w, b)[:, :-1][1:, 2:]

    args = operands()
    assert_close(with_gradients(funcpar.shard(function, Mesh(data=2)), args), with_gradients(function, args))
    graph = capture(function, args, {}, backward=Backward.ALWAYS).graph
    assert max(value.numel for value in graph.values) == 3 * 4 * WIDTH


def test_a_hook_that_fills_the_other_rows_of_the_gradient_is_obeyed():
    def function(x, w, b):
        logits = F.linear(x, w, b)
        logits.register_hook(lambda gradient: gradient + 1)
        return logits[:, :-1]

    args = operands()
    assert_close(with_gradients(funcpar.shard(function, Mesh(data=2)), args), with_gradients(function, args))


def test_an_overflow_in_a_dropped_row_reaches_the_weights_gradient():
    function, args = MOVED["shifted"], operands()
    args[0].data[1, -1, 2] = torch.inf
    found = with_gradients(funcpar.shard(function, Mesh(data=2)), args)
    assert_close(found, with_gradients(function, args), equal_nan=True)
    assert found[1][1].isnan().any()


def test_at_every_size_under_autocast():
    function = MOVED["capped"]
    sharded = funcpar.shard(function, Mesh(data=2))
    with counting() as counts, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        for sizes in (4, 7), (6, 9), (5, 4), (8, 13):
            args = operands(*sizes, torch.float32)
            assert_close(with_gradients(sharded, args), with_gradients(function, args), rtol=0.05, atol=0.1)
    assert counts.captures.call_count == 2


class Preference(torch.nn.Module):
    """A loss on the log-probabilities of sequences, as people write it for a transformers model."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
        config = transformers.Gemma2Config(vocab_size=4096, **sizes, **heads)
        self.model = transformers.Gemma2ForCausalLM(config)

    def forward(self, tokens):
        logits = self.model(tokens, use_cache=False).logits[:, :-1, :]
        chosen, rejected = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).sum((1, 2))
        return (rejected - chosen) / tokens.shape[1]


def test_shifted_logits_are_made_in_slices_with_no_matmul_twice():
    torch.manual_seed(0)
    model, tokens = Preference(), torch.randint(4096, (2, 129))
    expected = torch.autograd.grad(model(tokens), list(model.parameters()))
    whole_logits = tokens.numel() * 4096 * 4
    model = funcpar.shard_module(model, Mesh(data=1), (tokens,), memory_limit=whole_logits)
    assert_close(torch.autograd.grad(model(tokens), list(model.parameters())), expected)
    plan = model.forward.plan()
    assert len(plan.events.loops) == 1
    assert "mm" not in {op.name for op in plan.events.ops if op.phase == "recompute"}

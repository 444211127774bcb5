import io
import time

import pytest
import torch
import transformers
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, shard
from funcpar.capture import tape
from funcpar.core import progress
from tests.models.training import make_step, parameters
from tests.models.zoo import next_token


def test_a_model_on_meta_is_planned_for_hardware_that_is_not_here():
    config = transformers.LlamaConfig(
        vocab_size=128256, num_hidden_layers=2, num_key_value_heads=8, intermediate_size=14336
    )
    with torch.device("meta"):
        model, batch = (
            transformers.LlamaForCausalLM(config).bfloat16(),
            torch.zeros(64, 4096, dtype=torch.long),
        )
    (step, init), params = make_step(model, next_token, 1e-4), parameters(model)
    plan = shard(step, Mesh(data=8, model=8, hardware="h100")).plan(params, init(params), batch)
    assert plan.fallbacks == () and plan.gap < 0.02
    assert sum("scaled_dot_product" in str(node.target) for node in plan.program.graph.nodes) == 4
    weights = sum(p.numel() for name, p in params.items() if "embed" not in name)
    assert 1 < plan.time / (6 * weights * batch.numel() / 64 / 989e12) < 4


def test_blocks_that_only_look_alike_stay_right():
    def loss(weights, x):
        for i, (up, down) in enumerate([*weights, weights[2]]):
            hidden = torch.tanh(x @ up)
            x = x + (funcpar.constrain(hidden, P("b", "a")) if i == 5 else hidden) @ down
        return x.square().mean()

    widths = [300 if i == 7 else 256 for i in range(12)]
    weights = [[torch.randn(shape, dtype=torch.float64) / 64 for shape in [(64, n), (n, 64)]] for n in widths]
    pins = [[P("a", "b"), None] if i == 3 else None for i in range(12)]
    fn, x = torch.func.grad_and_value(loss), torch.randn(2048, 64, dtype=torch.float64)
    sharded = shard(fn, Mesh(a=2, b=2), in_specs=(pins, None))
    assert_close(sharded(weights, x), fn(weights, x), rtol=1e-9, atol=1e-9)
    plan = sharded.plan(weights, x)
    assert plan.in_specs[0][3][0] == P("a", "b") and plan.gap < 0.01
    assert str(plan) == str(shard(fn, Mesh(a=2, b=2), in_specs=(pins, None)).plan(weights, x))


def test_limits(monkeypatch):
    x = torch.ones(16, 16)
    assert_close(
        shard(lambda x: x @ x, Mesh(a=2, b=2, c=2, d=2, e=1), in_specs=P(("a", "b"), ("d", "c")))(x), x @ x
    )
    with pytest.raises(funcpar.Error, match="5 axes larger than 1, but the limit is 4"):
        shard(torch.sin, Mesh(a=2, b=2, c=2, d=2, e=2))
    with pytest.raises(funcpar.Error, match="ranks, but the limit is"):
        shard(torch.sin, Mesh(a=10**9))

    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(tape, "MAX_OPS", 50)
    with pytest.raises(funcpar.Error, match="over 50 ops"):
        shard(endless, Mesh(a=2)).plan(x)


@pytest.mark.parametrize(
    ("terminal", "quiet", "shown"), [(True, 0, True), (True, 600, False), (False, 0, False)]
)
def test_progress_shows_only_on_a_terminal_and_only_when_slow(monkeypatch, terminal, quiet, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)

    def slow(x):
        for _ in range(1000 if shown else 5):
            time.sleep(0 if "capturing" in stream.getvalue() else 0.02)
        return x.sin()

    shard(slow, Mesh(a=2)).plan(torch.ones(4))
    assert ("funcpar: slow: capturing" in stream.getvalue()) == shown
    assert stream.getvalue().endswith("\r\x1b[K") == shown

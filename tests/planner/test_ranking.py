"""The free plan against pinned ones, by the time that each plan's timeline predicts."""

import pytest
import torch
import torch.nn.functional as F

import funcpar
from funcpar import Mesh, P, shard
from funcpar.core.hardware import PRESETS
from funcpar.planner import Output, Request
from funcpar.planner.overlap import Guess, overlap_budgets

ADAMW = funcpar.optim.adamw(1e-3)


def step(params, state, tokens):
    def loss(params):
        h = F.embedding(tokens, params["table"])
        for up, down in params["blocks"]:
            h = h + F.gelu(h @ up) @ down
        return h.float().square().mean()

    return ADAMW.update(params, torch.func.grad(loss)(params), state)


def arguments(tokens):
    with torch.device("meta"):
        blocks = [[torch.empty(shape).bfloat16() for shape in [(2048, 8192), (8192, 2048)]] for _ in range(3)]
        params = {"table": torch.empty(32000, 2048).bfloat16(), "blocks": blocks}
        return params, ADAMW.init(params), torch.zeros(tokens, dtype=torch.long)


@pytest.mark.parametrize(
    ("hardware", "axes", "tokens"),
    [("h100", {"g": 8}, 1 << 17), ("h100", {"n": 2, "g": 8}, 1 << 16), ("l40s", {"g": 4}, 1 << 16)],
)
def test_the_free_plan_is_no_slower_than_data_parallelism_or_fsdp(hardware, axes, tokens):
    mesh, args, rows = Mesh(hardware=hardware, **axes), arguments(tokens), P(tuple(axes))
    free = shard(step, mesh).plan(*args)
    for spec in (P(), rows):
        state = {"step": P(), "exp_avg": spec, "exp_avg_sq": spec}
        assert free.time <= shard(step, mesh, in_specs=(spec, state, rows)).plan(*args).time * (1 + 1e-9)


def test_nothing_hides_the_gather_of_the_first_weight():
    args = arguments(1 << 16)
    graph = shard(step, Mesh(g=1, hardware="h100")).plan(*args).timeline.tasks.graph
    outputs = tuple(Output(like=position) for position in range(len(graph.outputs)))
    request = Request(graph, (8,), PRESETS["h100"], (None,) * graph.input_count, outputs)
    budgets = overlap_budgets(request, Guess(), [1.0] * len(graph.nodes))
    position = {each.name: each.position for each in graph.signature.arguments}
    assert budgets[position['params["table"]']].for_prefetch == 0
    assert budgets[position['params["blocks"][2][1]']].for_prefetch > 0

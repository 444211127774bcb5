import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, Strided
from tests.layouts import axes_of
from tests.models.training import count_flops, make_step, parameters, train, train_eagerly
from tests.ranks import run_on_ranks

GRIDS = [(1,), (3,), (2, 2)]
EXACT = {"rtol": 1e-9, "atol": 1e-9}


def pretrained():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def own_loss(model, batch):
    return model(batch, labels=batch).loss


def exact_loss(model, batch):
    return F.cross_entropy(model(batch).logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())


def small(layers=2, width=96, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=503, n_positions=64, n_layer=layers, n_embd=width, n_head=4, **options
    )
    return transformers.GPT2LMHeadModel(config).double().eval()


def tokens(*shape, vocabulary=503):
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))


@functools.cache
def text():
    from pydoc_data.topics import topics

    ids = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        topics["assignment"][:3000]
    ).input_ids
    return torch.tensor(ids[: 3 * 3 * 16]).view(3, 3, 16)


@functools.cache
def eager_losses():
    return train_eagerly(pretrained(), own_loss, text(), 1e-4)[0]


def pretrained_losses(grid, batches):
    losses, _, plan = train(pretrained(), own_loss, batches, Mesh(**axes_of(grid)), 1e-4)
    assert plan.fallbacks == () and plan.kernels == {"bias_gelu": 6, "cross_entropy": 1}
    assert bool(plan.collectives) == (grid != (1,))
    return losses


@pytest.mark.parametrize("grid", GRIDS)
def test_distilgpt2_has_eager_losses(grid):
    assert pretrained_losses(grid, text()) == pytest.approx(eager_losses(), rel=1e-4)


def test_distilgpt2_has_eager_losses_on_real_ranks():
    expected = eager_losses()
    assert run_on_ranks(2, pretrained_losses, (2,), text()) == [pytest.approx(expected, rel=1e-4)] * 2


def share_of_flops():
    model, batch = pretrained(), tokens(8, 128, vocabulary=50257)
    train_step, init = make_step(model, own_loss, 1e-4)
    params = parameters(model)
    ours = count_flops(lambda: funcpar.shard(train_step, Mesh(a=2))(params, init(params), batch))
    weights = sum(p.numel() for name, p in params.items() if p.ndim == 2 and "wpe" not in name)
    return ours / (6 * weights * batch.numel())


def test_each_of_two_ranks_does_half_the_matmuls():
    assert all(0.45 < share <= 0.55 for share in run_on_ranks(2, share_of_flops))


@pytest.mark.parametrize("dropout", [False, True])
def test_a_batch_pinned_over_three_ranks_moves_no_activation(dropout):
    model = pretrained().train(dropout)
    train_step, init = make_step(model, own_loss, 1e-4)
    params = {name: p.to("meta") for name, p in parameters(model).items()}
    step = funcpar.shard(lambda *args: train_step(*args)[:3], Mesh(data=3), in_specs=(P(), P(), P("data")))
    plan = step.plan(params, init(params), tokens(8, 128))
    # The positions' gradient is summed before it is scattered into its 1,024 rows.
    gradients = {p.nbytes for p in params.values()} | {4, 128 * 768 * 4}
    tasks = plan.timeline.tasks
    reduced = {tasks.sizes[task.writes[0]] for task in tasks.tasks if task.is_collective}
    assert {c.kind for c in plan.collectives} == {"all_reduce"} and reduced <= gradients
    assert sum(c.bytes for c in plan.collectives) <= sum(p.nbytes for p in params.values())
    assert plan.fallbacks == ()
    assert plan.kernels == {"bias_gelu": 6, "cross_entropy": 1} | (
        {"bias_dropout_add": 12} if dropout else {}
    )


def megatron(params, axis):
    columns = {"c_attn": Strided(axis, 3, 24), "c_fc": axis}

    def spec(name, p):
        layer = name.split(".")[-2]
        if layer in columns:
            return P(*[None] * (p.ndim - 1), columns[layer])
        return P(axis) if p.ndim == 2 and layer in ("c_proj", "wte") else P()

    return {name: spec(name, p) for name, p in params.items()}


def small_runs(grid, dropout=False):
    """Free, data parallel with split parameters, by sequence, and Megatron's split."""
    model, runs = small().train(dropout), []
    first, last = "a", "abc"[len(grid) - 1]
    pins = [
        None,
        (P(first), None, P(first)),
        (None, None, P(None, last)),
        (megatron(parameters(model), last), None, None),
    ]
    for in_specs in pins[: 1 if grid == (1,) else None]:
        torch.manual_seed(1)
        losses, grads, plan = train(
            model, exact_loss, tokens(5, 7, 19), Mesh(**axes_of(grid)), in_specs=in_specs
        )
        assert plan.fallbacks == ()
        runs.append((losses, grads))
    return runs


@pytest.mark.parametrize("grid", GRIDS)
def test_a_small_gpt2_is_exact(grid):
    for run in small_runs(grid):
        assert_close(run, train_eagerly(small(), exact_loss, tokens(5, 7, 19)), **EXACT)


def test_a_small_gpt2_is_exact_on_real_ranks():
    for run in run_on_ranks(2, small_runs, (2,))[1]:
        assert_close(run, train_eagerly(small(), exact_loss, tokens(5, 7, 19)), **EXACT)


@pytest.mark.parametrize("grid", [(2,), (3,), (2, 2)])
def test_with_dropout_all_meshes_agree(grid):
    (alone,) = small_runs((1,), dropout=True)
    for run in run_on_ranks(2, small_runs, grid, True)[1] if grid == (2,) else small_runs(grid, dropout=True):
        assert_close(run, alone, **EXACT)
    assert alone[0][0] != pytest.approx(exact_loss(small(), tokens(5, 7, 19)[0]).item(), rel=1e-6)


def test_the_triton_source_trains_to_the_same_losses():
    runs = []
    for backend in ("torch", "interpret"):
        torch.manual_seed(1)
        with funcpar.ops.backend(backend):
            runs.append(
                train(
                    small(1, 32).train(),
                    exact_loss,
                    tokens(3, 4, 8),
                    Mesh(a=2, b=2),
                    in_specs=(P(), None, P("a", "b")),
                )
            )
    assert runs[1][2].kernels == {"bias_gelu": 1, "bias_dropout_add": 2, "cross_entropy": 1}
    assert_close(runs[0][:2], runs[1][:2], **EXACT)


def megatron_block():
    block, x = small(1, 96).transformer.h[0], torch.randn(2, 16, 96, dtype=torch.float64)
    params = parameters(block)
    forward = funcpar.shard(
        lambda params, x: torch.func.functional_call(block, params, x),
        Mesh(a=2),
        in_specs=(megatron(params, "a"), P()),
        out_specs=P(),
    )
    assert_close(funcpar.gather(forward(params, x)), block(x), **EXACT)
    assert forward.plan(params, x).collectives == (("all_reduce", ("a",), x.nbytes),) * 2


def test_megatrons_block_has_two_all_reduces():
    megatron_block()
    run_on_ranks(2, megatron_block)


def test_the_printed_plan_names_parameters_and_collectives():
    model = small(3)
    train_step, init = make_step(model, exact_loss, 1e-3)
    params = parameters(model)
    step = funcpar.shard(train_step, Mesh(model=2), in_specs=(megatron(params, "model"), None, None))
    lines = [
        " ".join(line.split()) for line in str(step.plan(params, init(params), tokens(8, 32))).splitlines()
    ]
    assert lines[0] == "Plan for train_step on Mesh(model=2), cpu" and len(lines) < 80
    assert """params["transformer.h.{0..2}.mlp.c_fc.weight"] float64[96, 384] P(None, 'model')""" in lines
    assert {"result[0] as params", "fused kernels 3 bias_gelu, 1 cross_entropy", "fallbacks none"} <= set(
        lines
    )
    for start in ("predicted time", "predicted memory", "forward ", "backward "):
        assert any(line.startswith(start) for line in lines)


def demo(tmp_path, *arguments):
    script = Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    return subprocess.run(
        [sys.executable, script, *arguments],
        env=os.environ | offline,
        capture_output=True,
        text=True,
        timeout=500,
    )


def test_the_demo_trains_from_scratch_without_a_hub(tmp_path):
    (tmp_path / "text.txt").write_text("Sch\xf6ne Gr\xfc\xdfe.\r\n" * 40, encoding="utf-16")
    done = demo(tmp_path, "--text", tmp_path / "text.txt", "--steps", "3", "--length", "32")
    assert done.returncode == 0, done.stderr
    assert "out of reach" in done.stdout and "Plan for train_step" in done.stdout
    rows = [[float(cell) for cell in line.split()] for line in done.stdout.splitlines()[-3:]]
    assert [row[1] for row in rows] == pytest.approx([row[2] for row in rows], rel=1e-4) and rows[2][
        1
    ] < rows[0][1]

"""GPT-2 on CUDA, with the Triton kernels in: simulated, on NCCL ranks, and as its example runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from funcpar import Mesh, P
from tests.models.test_gpt2 import exact_loss, megatron, small, tokens
from tests.models.training import parameters, train, train_eagerly
from tests.ranks import run_on_ranks


def losses_with_dropout(device, size):
    model, batches = small(layers=1).to(device, torch.float32).train(), tokens(2, 4, 17).to(device)
    torch.manual_seed(1)
    return train(model, exact_loss, batches, Mesh(a=size), in_specs=(None, None, P("a")))[0]


def train_on_ranks(size):
    model, batches = small(layers=1), tokens(2, 4, 17)
    expected = train_eagerly(model, exact_loss, batches)[0]
    for pins, dtype, tolerance in [
        (None, torch.float32, 1e-4),
        ((P("a"), None, P("a")), torch.bfloat16, 3e-2),
        ((megatron(parameters(model), "a"), None, None), torch.float64, 1e-9),
    ]:
        on_gpu = small(layers=1).to("cuda", dtype)
        losses, _, plan = train(on_gpu, exact_loss, batches.cuda(), Mesh(a=size), in_specs=pins)
        assert losses == pytest.approx(expected, rel=tolerance) and plan.fallbacks == ()
    return losses_with_dropout("cuda", size)


def test_gpus_have_the_cpus_losses_with_and_without_dropout():
    size = min(torch.cuda.device_count(), 2)
    real = run_on_ranks(size, train_on_ranks, size, backend="cpu:gloo,cuda:nccl")[0]
    on_cpu = pytest.approx(losses_with_dropout("cpu", 1), rel=1e-4)
    assert real == on_cpu and losses_with_dropout("cuda", 3) == on_cpu


def test_the_demo_has_eagers_losses():
    script = Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"
    done = subprocess.run(
        [sys.executable, script, "--steps", "2", "--batch", "2", "--length", "16"],
        env=os.environ | {"MOCK_GPU_COUNT": "2"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    if "out of reach" in done.stdout:
        pytest.skip("distilgpt2 could not be downloaded")
    assert "GPU ranks" in done.stdout and re.search(r"fused kernels +6 bias_gelu", done.stdout)
    ours, eager = zip(*(map(float, line.split()[1:3]) for line in done.stdout.splitlines()[-2:]))
    assert ours == pytest.approx(eager, rel=1e-4)

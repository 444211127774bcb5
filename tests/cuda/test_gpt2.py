"""GPT-2 on CUDA, with the Triton kernels in: simulated, on NCCL ranks, and as `make demo` runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from funcpar import Mesh, P
from tests.models.test_gpt2 import EXACT, exact_loss, megatron, small, tokens
from tests.models.training import parameters, train, train_eagerly
from tests.ranks import run_on_ranks


def on_gpus(count):
    model, batches = small().cuda(), tokens(3, 8, 32).cuda()
    expected = train_eagerly(model, exact_loss, batches)
    for pins in (None, (P("a"), None, P("a")), (megatron(parameters(model), "a"), None, None)):
        assert_close(train(model, exact_loss, batches, Mesh(a=count), in_specs=pins)[:2], expected, **EXACT)
        for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)]:
            losses, _, plan = train(
                small().to("cuda", dtype), exact_loss, batches, Mesh(a=count), in_specs=pins
            )
            assert losses == pytest.approx(expected[0], rel=tolerance) and plan.fallbacks == ()
    torch.manual_seed(1)
    return train(model.train(), exact_loss, batches, Mesh(a=count))[0]


def test_on_gpus():
    count = min(torch.cuda.device_count(), 2)
    simulated, real = on_gpus(2), run_on_ranks(count, on_gpus, count, backend="cpu:gloo,cuda:nccl")[0]
    torch.manual_seed(1)
    on_cpu = train(small().train(), exact_loss, tokens(3, 8, 32), Mesh(a=1))[0]
    assert_close([simulated, real], [on_cpu] * 2, **EXACT)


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

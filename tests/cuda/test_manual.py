"""The manual's code under `torchrun`, on two GPUs."""

import re
import subprocess
import sys
import types

import pytest
import torch

from tests.test_docs import BLOCK, PAGES, ROOT, run_page

SMALLER = {
    'from_pretrained("distilbert/distilgpt2")': "from_config(transformers.GPT2Config(n_layer=1, n_embd=12))",
    "GPT2Config(": "GPT2Config(vocab_size=64, ",
    "randint(50257, ": "randint(64, ",
    "(8, 128)": "(2, 8)",
    "batch_size=8, hidden_size=768, seq_length=1024": "batch_size=1, hidden_size=8, seq_length=2",
    "(2, 8, 14, 14, 64,": "(2, 2, 2, 2, 64,",
}
"""Sizes that are replaced in the pages, since the mock card computes on the CPU."""


def smaller_copy(page, folder):
    text = page.read_text(encoding="utf-8")
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    (folder / page.name).write_text(text, encoding="utf-8")
    return folder / page.name


def printed_losses(text):
    return [float(line) for line in re.findall(r"^\d\.\d{4}$", text, re.MULTILINE)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_every_page_runs_and_the_quick_start_has_the_cpus_losses(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    pages = [smaller_copy(page, tmp_path) for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *torchrun, "-m", "tests.cuda.run_pages", *pages], check=True, timeout=900)

    run_page(ROOT / "docs/quickstart.md", types.ModuleType("page"))  # here it is simulated on the CPU
    expected = printed_losses(capsys.readouterr().out)
    assert len(expected) == 2
    for rank in range(2):
        found = printed_losses((tmp_path / f"quickstart.{rank}.txt").read_text())
        assert found == pytest.approx(expected, abs=2e-3)

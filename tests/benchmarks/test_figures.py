"""The manual's figures are those in benchmarks/results/, and its ratios say what the spreads allow."""

import json
import platform
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.measuring import summarise
from docs import generate_figures as figures


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.name)
def test_a_pages_figures_are_up_to_date(page):
    text = page.read_text(encoding="utf-8")
    assert text == figures.with_figures(text), "Run python docs/generate_figures.py."


def test_every_block_is_on_a_page():
    text = "".join(page.read_text(encoding="utf-8") for page in figures.PAGES)
    assert set(re.findall(r"<!-- figures: (\S+) -->", text)) == set(figures.BLOCKS)


def test_only_the_marked_text_is_rewritten(monkeypatch):
    monkeypatch.setitem(figures.BLOCKS, "sample", lambda: "new")
    page = "before\n<!-- figures: sample -->\n{}<!-- end of figures -->\nafter\n"
    assert figures.with_figures(2 * page.format("old\n")) == 2 * page.format("new\n\n")
    with pytest.raises(ValueError, match="end of figures"):
        figures.with_figures("<!-- figures: sample -->\nprose\n" + page.format(""))
    with pytest.raises(ValueError, match="no figures called 'other'"):
        figures.with_figures(page.format("").replace("sample", "other"))


@pytest.mark.parametrize(
    ("count", "low", "high"), [(1, 1, 1), (8, 1, 8), (9, 2, 8), (20, 6, 15), (100, 40, 61)]
)
def test_the_interval_of_a_median_is_the_sign_tests(count, low, high):
    summary = summarise(range(count, 0, -1))
    assert (summary["low"], summary["high"]) == (low, high)


@pytest.mark.parametrize(
    ("peer_times", "peer_allocator", "expected"),
    [
        ([3.0, 4.0, 5.0], "same", "over funcpar's is 2.00 at a small batch"),
        ([2.1, 2.2, 5.0], "same", "over funcpar's is 1.10 (within the noise) at a small batch"),
        ([3.0, 4.0, 5.0], "another", None),
    ],
)
def test_a_ratio_needs_one_allocator_and_admits_noise(
    peer_times, peer_allocator, expected, tmp_path, monkeypatch
):
    shutil.copytree(figures.RESULTS, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(figures, "RESULTS", tmp_path)
    file = tmp_path / "step_time_cpu.json"
    content = json.loads(file.read_text())
    rows = {
        "funcpar": summarise([1.5, 2.0, 2.5]) | {"allocator": "same"},
        "DDP": summarise(peer_times) | {"allocator": peer_allocator},
    }
    content["results"] |= {"peers": dict.fromkeys(content["results"]["memory"], rows), "compiled": {}}
    file.write_text(json.dumps(content))
    headlines = " ".join(figures.headlines().split())
    if expected:
        assert expected in headlines and "| 2.0 s (1.5 to 2.5) | DDP " in figures.step_time()
    else:
        assert "DDP's time" not in headlines and "DDP" not in figures.step_time()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_with_shared_settings_a_large_buffer_is_reused_after_a_plan_too():
    script = """
import resource, torch, funcpar
from benchmarks.measuring import share_allocator_settings

share_allocator_settings()
funcpar.shard(torch.neg, funcpar.Mesh(data=1))(torch.zeros(1 << 24))
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(1 << 27)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    page_faults = int(subprocess.check_output([sys.executable, "-c", script], cwd=figures.ROOT))
    assert page_faults < 32  # a fresh buffer of that size takes 64 even with huge pages

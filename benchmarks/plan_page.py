"""How large and how quick the plan's page is for Llama-70B, and the picture of distilgpt2's in docs/.

    python benchmarks/plan_page.py [--plan FILE]
    python benchmarks/plan_page.py --picture

Both need Chromium on the PATH. Planning Llama takes minutes, so `--plan` keeps its plan in a file, and reads
it from there if the file exists.
"""

import argparse
import io
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from planning import CLUSTER, language_model, llama
from playwright.sync_api import Page, sync_playwright

import funcpar

# isort: split
from measuring import write_results  # last, because it takes this folder off the path

PICTURE = Path(__file__).parent.parent / "docs" / "plan.png"
OFFLINE = [
    f"--disable-{part}" for part in ("gpu", "quic", "background-networking", "component-update", "sync")
]
# The table of collectives is the last thing that the page makes.
STOPWATCH = """new MutationObserver(() => {
    if (!document.querySelector("#rows > *")) return;
    requestAnimationFrame(() => (window.drawn ??= performance.now()));
}).observe(document, {childList: true, subtree: true})"""


def llama_70b(kept: Path | None) -> funcpar.Plan:
    if kept and kept.exists():
        return funcpar.load_plan(kept)
    step, args = llama(80, 8192, 28672, 256)
    plan = funcpar.shard(step, funcpar.Mesh(replica=4, **CLUSTER, hardware="h100")).plan(*args)
    if kept:
        plan.save(kept)
    return plan


def load(tab: Page, path: Path) -> float:
    """Opens the page, and returns the seconds from the start of navigation until it is drawn."""
    tab.goto(path.as_uri())
    while (drawn := tab.evaluate("window.drawn")) is None:
        tab.wait_for_timeout(100)
    return drawn / 1000


def measure(plan: funcpar.Plan, tab: Page, path: Path) -> dict[str, Any]:
    start = time.process_time()
    plan.html(path)
    return {
        "cpu seconds to write": time.process_time() - start,
        "collectives": len(plan.collectives),
        "bytes": path.stat().st_size,
        "median seconds to load": statistics.median(load(tab, path) for _ in range(7)),
    }


def take_picture(tab: Page, path: Path) -> None:
    step, args = language_model(transformers.GPT2Config(n_layer=6), (8, 128), torch.float32)
    funcpar.shard(step, funcpar.Mesh(data=2, model=2), memory_limit="640MiB").plan(*args).html(path)
    load(tab, path)
    bottom = tab.evaluate("document.querySelectorAll('.card')[8].getBoundingClientRect().bottom")
    shot = tab.screenshot(full_page=True, clip={"x": 0, "y": 0, "width": 1280, "height": bottom + 7})
    Image.open(io.BytesIO(shot)).convert("RGB").quantize(
        method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE
    ).save(PICTURE, optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--plan", type=Path)
    parser.add_argument("--picture", action="store_true")
    options = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        sys.exit("There is no chromium on the PATH. Install it first.")
    transformers.logging.set_verbosity_error()
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE, "--disable-lcd-text"])
        tab, path = browser.new_page(viewport={"width": 1280, "height": 900}), Path(folder) / "plan.html"
        tab.add_init_script(STOPWATCH)
        if options.picture:
            take_picture(tab, path)
        else:
            results = {"llama-70b": measure(llama_70b(options.plan), tab, path)}
            print(json.dumps(results, indent=1))
            write_results("plan_page", results)

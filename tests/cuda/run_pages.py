"""Runs the Python blocks of the manual's pages on GPUs, as a script under `torchrun`.

What a page prints goes to `PAGE.RANK.txt`.
A mesh of another size than the launch is simulated on the rank's GPU.
"""

import contextlib
import math
import os
import sys
import types
from pathlib import Path

import torch.distributed as dist

import funcpar
from tests.test_docs import run_page

make_mesh = funcpar.Mesh.__init__


def make_gpu_mesh(mesh, **options):
    size = math.prod(value for value in options.values() if type(value) is int)
    if size != int(os.environ["WORLD_SIZE"]):
        options |= {"simulate": True, "device": "cuda"}
    make_mesh(mesh, **options)
    assert "device" in options or mesh.device.type == "cuda"


def main(pages):
    funcpar.Mesh.__init__ = make_gpu_mesh
    for page in map(Path, pages):
        module = sys.modules["page"] = types.ModuleType("page")
        with open(f"{page.stem}.{os.environ['RANK']}.txt", "w") as output, contextlib.redirect_stdout(output):
            run_page(page, module)
        if dist.is_initialized():
            dist.barrier()


if __name__ == "__main__":
    main(sys.argv[1:])

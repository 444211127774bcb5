"""Is imported once by the server from which ranks are forked, so that no launch pays for these imports."""

import contextlib
import gc
import importlib
import os

import torch

MODULES = ["pytest", "funcpar", "funcpar.runtime.distributed", "funcpar._torch.symbols", "torch._dynamo"]
MODULES += ["torch._refs", "torch._decomp.decompositions", "torch.distributed.checkpoint"]
MODULES += ["scipy.optimize", "scipy.sparse.csgraph"]
MODELS = ["transformers.models.gpt2.modeling_gpt2", "transformers.models.llama.modeling_llama"]

for name in MODULES:
    importlib.import_module(name)

# transformers asks for the GPUs as it is imported, and a process that has done so cannot be forked.
if "MOCK_GPU" not in os.environ and not os.path.exists("/dev/nvidiactl"):
    with contextlib.suppress(ImportError):
        for name in MODELS:
            importlib.import_module(name)

torch.set_num_threads(1)
gc.freeze()  # or each rank's first collection would copy all of these objects' pages
gc.set_threshold(50_000)

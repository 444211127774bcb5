"""Runs transformers' `generate` on a sharded module.

transformers' own loop picks the tokens, on every rank alike. Only its calls of the model are replaced, by
sharded functions that take the key-value cache as tensors. Each file imports only from those below it:

    method.py    stands in for `generate`, and sets the rest up for one call
    decoder.py   stands in for `forward`: picks the kind of step, and makes room in the cache
    lockstep.py  keeps the ranks' loops alike: their prompts, their random draws and when they stop
    held.py      the cache between two steps
    steps.py     the functions that are captured

They import transformers, so they are imported only for a module that holds one of its models.
"""

import sys

from torch import nn

from funcpar.api.module_function import ModuleSharding


def shard_generate_methods(module: nn.Module, sharding: ModuleSharding) -> None:
    """Replaces `generate` on each of transformers' models in a sharded module, such as the one in PEFT's."""
    library = sys.modules.get("transformers.generation.utils")
    if library is None:
        return
    for model in module.modules():
        if isinstance(model, library.GenerationMixin):
            from funcpar.api.generation.method import ShardedGenerate

            model.generate = ShardedGenerate(model, model.generate, sharding)

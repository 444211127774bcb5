"""Speeds one of transformers' language models up in the two usual ways, so that funcpar can be compared."""

import importlib.util
import sys
from typing import Any

import torch


def has_liger() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def compile_blocks_and_loss(model: Any) -> Any:
    """Puts each of the model's blocks and its loss under `torch.compile`, and returns the model."""
    for block in model.base_model.layers:
        block.compile()
    model.loss_function = torch.compile(model.loss_function)
    return model


def patch_with_liger(model: Any) -> Any:
    """Gives the model Liger Kernel's default patches, and returns it.

    Liger also replaces globals of the model's Python module, which would change every model of that class.
    So those replacements are in force only while this model's forward runs.
    """
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    _apply_liger_kernel_to_instance(model=model)
    originals = {name: value for name, value in before.items() if names[name] is not value}
    replacements = {name: names[name] for name in originals}
    names.update(originals)
    model.register_forward_pre_hook(lambda *_: names.update(replacements))
    model.register_forward_hook(lambda *_: names.update(originals), always_call=True)
    return model

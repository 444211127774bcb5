"""Recognises the calls of transformers' models that the code for its `Trainer` can join into one."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from funcpar._torch.pytree import tree_leaves
from funcpar.integrations.turns import Call
from funcpar.runtime.world import world_agreement


def is_transformers_model(module: nn.Module) -> bool:
    """Whether the module is one of transformers' models, or PEFT's wrapper of one."""
    transformers, peft = sys.modules.get("transformers.modeling_utils"), sys.modules.get("peft.peft_model")
    if peft is not None and isinstance(module, peft.PeftModel):
        module = module.get_base_model()
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)


def by_keyword(forward: Callable[..., Any], call: Call) -> Call:
    """Names the positional arguments, if they all have names. Only named ones can be padded and joined."""
    args, kwargs = call
    parameters = list(inspect.signature(forward).parameters.values())[: len(args)]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(names) < len(args) or not kwargs.keys().isdisjoint(names):
        return call
    return (), dict(zip(names, args)) | kwargs


def all_ranks_can_join(model: nn.Module, call: Call) -> bool:
    """Whether every rank calls the model in a way that `PerRankModel` takes. Every rank must ask."""
    from funcpar.integrations.hf.batches import has_users_hooks  # imports transformers

    can_join = all(map(_is_plain_argument, tree_leaves(call))) and not has_users_hooks(model)
    pooled = world_agreement().pool("calling a transformers model", [("can join", can_join)])
    return all(pooled["can join"])


def _is_plain_argument(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return not (leaf.requires_grad and torch.is_grad_enabled())
    return leaf is None or isinstance(leaf, int | float | str)

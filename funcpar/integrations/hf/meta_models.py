"""Gives values to a model that was built on the meta device, once its parameters have been split."""

import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor, nn

from funcpar.core.mesh import Mesh
from funcpar.errors import ArgumentError, MismatchError
from funcpar.integrations.hf.weights import load_into, without_adapters
from funcpar.runtime import together

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")
_TRAINED_COPY = re.compile(r"\.modules_to_save\.\w+(?=\.)")
"""Marks PEFT's trained copy of a module, which starts from the module's own weights."""


def is_on_meta(model: nn.Module) -> bool:
    return any(x.is_meta for x in _tensors(model).values())


def materialise(model: nn.Module, mesh: Mesh, device: torch.device) -> None:
    """Fills the meta tensors as `from_pretrained` would, from the model that the configuration names."""
    with together(mesh):
        folder = _pretrained_folder(without_adapters(model))
    try:
        _fill(model, folder, device)
    except BaseException:
        model.to("meta")  # or a second attempt would train on whatever the memory held
        raise


@torch.no_grad()
def _fill(model: nn.Module, folder: Path, device: torch.device) -> None:
    base = without_adapters(model)
    on_meta = [name for name, x in _tensors(base).items() if x.is_meta]
    real = {name: x.detach().clone() for name, x in _tensors(model).items() if not x.is_meta}
    model.to_empty(device=device)
    tensors = _tensors(base)

    saved = base.state_dict().keys() | dict(base.named_parameters(remove_duplicate=False)).keys()
    stored = [name for name in on_meta if name in saved and not _is_adapter(name, model)]
    body_ids = {id(tensors[name]) for name in stored if _is_in_body(name, base)}
    heads = [name for name in stored if id(tensors[name]) not in body_ids]
    unstored = [name for name in on_meta if name not in stored]

    for name in unstored + heads:
        if tensors[name].is_floating_point():
            tensors[name].fill_(torch.nan)
    _initialise(base, [name for name in unstored + heads if not _is_adapter(name, model)])
    _initialise_adapters(model)
    _load({name: tensors[name] for name in stored if name not in heads}, folder)
    for name in heads:
        try:
            _load({name: tensors[name]}, folder)
        except MismatchError:
            warnings.warn(f"{folder} has no {name} of this shape, so it starts at random.", stacklevel=1)
    for name, tensor in _tensors(model).items():
        if name in real:
            tensor.copy_(real[name])
    for name in unstored + heads:
        if tensors[name].isnan().any():
            raise ArgumentError(
                f"'{name}' is on the meta device, and neither the files nor the model's initialisation give "
                "it a value. Load the model with its weights on rank 0. The others may use the meta device."
            )


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


def _pretrained_folder(base: Any) -> Path:
    name = getattr(base, "name_or_path", "")
    if not name:
        raise ArgumentError(
            "The model is on the meta device, and does not say where its weights are. Build it from "
            "AutoConfig.from_pretrained(folder), or set model.name_or_path."
        )
    if Path(name).is_dir():
        return Path(name)
    revision = getattr(base.config, "_commit_hash", None)
    return Path(snapshot_download(name, revision=revision, allow_patterns=["model*.safetensors*"]))


def _is_adapter(name: str, model: nn.Module) -> bool:
    adapters = getattr(model, "peft_config", ())
    return any(f".{adapter}." in f"{_TRAINED_COPY.sub('', name)}." for adapter in adapters)


def _is_in_body(name: str, base: Any) -> bool:
    """Whether the files must hold this tensor. They need not hold a task's head."""
    return base.base_model is base or name.startswith(f"{base.base_model_prefix}.")


def _load(tensors: dict[str, Tensor], folder: Path) -> None:
    """Loads the tensors under the names that they have without PEFT, where two may then have one name."""
    plain = {_PEFT_WRAPPERS.sub("", name): x for name, x in tensors.items()}
    load_into({name: x for name, x in plain.items() if not _TRAINED_COPY.search(name)}, folder)
    load_into(
        {_TRAINED_COPY.sub("", name): x for name, x in plain.items() if _TRAINED_COPY.search(name)}, folder
    )


def _initialise(base: Any, names: Collection[str]) -> None:
    """Has transformers initialise the modules that hold these tensors, such as rotary frequencies."""
    models = {path: x for path, x in base.named_modules() if isinstance(x, transformers.PreTrainedModel)}
    for path in dict.fromkeys(name.rpartition(".")[0] for name in names):
        module = base.get_submodule(path)
        for tensor in _tensors(module).values():
            vars(tensor).pop("_is_hf_initialized", None)  # transformers would skip the tensor
        nearest = max((each for each in models if not each or f"{path}.".startswith(f"{each}.")), key=len)
        models[nearest]._init_weights(module)


def _initialise_adapters(model: Any) -> None:
    """Gives LoRA's matrices their first values. The methods that read the weights are left without any."""
    for adapter, config in getattr(model, "peft_config", {}).items():
        method = getattr(config, "init_lora_weights", None)
        if method not in (True, "gaussian"):
            continue
        for module in model.modules():
            if hasattr(module, "reset_lora_parameters"):
                module.reset_lora_parameters(adapter, method)

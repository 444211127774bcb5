"""Makes `save_pretrained` of transformers and of PEFT work on a module whose parameters are split.

The libraries' own methods write every file. This module only decides which rank runs them, gathers the
tensors that they read, and keeps the ranks in step. It imports neither library.

The methods are wrapped on their classes, since the module that `shard_module` gets need not be the one that
is saved: a PEFT model may hold it, or be put around it later. A model without split tensors is not affected.
"""

import contextlib
import functools
import inspect
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from funcpar._torch.dynamo import never_compiled
from funcpar.checkpoint.deferred import Evaluator
from funcpar.checkpoint.pieces import piece_to_save, tie_key
from funcpar.checkpoint.world import World
from funcpar.core.files import as_path
from funcpar.core.imports import when_imported
from funcpar.errors import ArgumentError, FileError, RankError
from funcpar.runtime.interrupts import interruptible
from funcpar.runtime.redistribute import whole
from funcpar.runtime.split.tensor import SplitTensor
from funcpar.runtime.world import wait_for_all_ranks

_ACTIVITY = "calling save_pretrained, which must not be under `if rank == 0`"
_FIX = "Call save_pretrained on every rank, not under `if rank == 0`: only rank 0 writes the files."
_INITIAL_ADAPTER = "path_initial_model_for_weight_conversion"


class _Save(NamedTuple):
    """One rank's call of `save_pretrained`."""

    write: Callable[..., Any]
    """The library's own method, bound to the model."""
    options: dict[str, Any]
    """All of the call's arguments, by name."""
    state: dict[str, Any]
    """The state dict that was given, or else the model's."""
    split_tensors: dict[str, SplitTensor]
    world: World


@functools.cache
def wrap_save_pretrained() -> None:
    """Wraps, once, each library's `save_pretrained`. A library that is imported later gets that then."""

    def wrap(cls: Any, save_split: Callable[[_Save], None]) -> None:
        cls.save_pretrained = _wrapped(cls.save_pretrained, save_split)

    when_imported("transformers.modeling_utils", lambda module: wrap(module.PreTrainedModel, _save_model))
    when_imported("peft.peft_model", lambda module: wrap(module.PeftModel, _save_adapters))


def _wrapped(original: Callable[..., Any], save_split: Callable[[_Save], None]) -> Callable[..., Any]:
    """Returns a method that calls `save_split` if there are split tensors to save, and else `original`."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    @never_compiled
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        positional_names = list(signature.bind(self, *args, **kwargs).arguments)[1:]
        options = dict(zip(positional_names, args)) | kwargs
        given = options.get("state_dict")
        tensors = self.named_parameters() if given is None else given.items()
        if not any(isinstance(x, SplitTensor) and _is_saved(name, self) for name, x in tensors):
            return original(self, *args, **kwargs)

        if not dist.is_initialized():
            raise RankError(f"The process group is gone, so the pieces cannot be gathered. {_FIX}")
        world = World(_ACTIVITY)
        with world.whole_call():
            wait_for_all_ranks(_ACTIVITY, _FIX)
            state = self.state_dict() if given is None else given
            split_tensors = {name: x for name, x in state.items() if isinstance(x, SplitTensor)}
            save = _Save(functools.partial(original, self), options, state, split_tensors, world)
            _check(save)
            with world.step():
                save_split(save)
        return None

    return save_pretrained


def _is_saved(name: str, model: Any) -> bool:
    """Says whether `save_pretrained` writes this parameter. Of a model with adapters it writes only those."""
    if not _has_adapters(model):
        return True
    return any(f".{adapter}." in f".{name}." for adapter in model.peft_config)


def _has_adapters(model: Any) -> bool:
    """Says whether PEFT has wrapped the model, or transformers' `add_adapter` has changed it."""
    peft = sys.modules.get("peft.peft_model")
    if peft is not None and isinstance(model, peft.PeftModel):
        return True
    return getattr(model, "_hf_peft_config_loaded", False)


def _check(save: _Save) -> None:
    """Raises on every rank unless all save pieces of the same tensors to one folder."""
    folder = as_path(save.options["save_directory"]).absolute()
    if folder.is_file():  # transformers would only log this
        raise FileError(f"{folder} is a file. Give save_pretrained a folder.")
    if save.options.get("distributed_checkpoint"):
        raise ArgumentError(
            "distributed_checkpoint=True is for transformers' own sharding. Use funcpar.save."
        )
    for name, tensor in save.split_tensors.items():
        piece_to_save(tensor, f"'{name}'")  # raises if it has no data
    folders = save.world.share(folder)
    for rank, its_folder in enumerate(folders):
        if its_folder != folders[0]:
            raise RankError(
                f"Rank 0 saves to {folders[0]}, but rank {rank} to {its_folder}. Give every rank the same "
                "folder. To upload it, pass push_to_hub=True to save_pretrained."
            )
    save.world.check_pieces([(f"'{name}'", tensor) for name, tensor in save.split_tensors.items()])


@torch.no_grad()
def _save_model(save: _Save) -> None:
    """Runs transformers' method on rank 0, with a deferred tensor in place of each split one.

    When the method reads one, rank 0 sends its name to the others, and all gather it. None ends that.
    """
    world = save.world
    if world.rank != 0:
        while (wanted := world.share(None)[0]) is not None:
            whole(save.split_tensors[wanted])
        return

    def fetch(name: str) -> Tensor:
        with world.whole_call():  # holds signals back between the two steps
            world.share(name)
            return whole(save.split_tensors[name]).cpu()  # a file may not fit on the device

    evaluator = Evaluator()
    state = dict(save.state)
    deferred_by_tie: dict[Any, Tensor] = {}
    for name, tensor in save.split_tensors.items():
        deferred = evaluator.defer(functools.partial(fetch, name), like=tensor)
        state[name] = deferred_by_tie.setdefault(tie_key(tensor), deferred)
    with interruptible():
        save.write(**save.options | {"state_dict": state})
    world.share(None)


def _save_adapters(save: _Save) -> None:
    """Runs PEFT's method on every rank. It gathers each adapter itself, and an adapter is one file.

    If the user has told only some ranks that they are the main process, those write. Otherwise rank 0 does.
    """
    options = dict(save.options)
    is_main_by_rank = save.world.share(bool(options.get("is_main_process", True)))
    writes = save.world.rank == 0 if all(is_main_by_rank) else is_main_by_rank[save.world.rank]
    options["is_main_process"] = writes
    with contextlib.ExitStack() as stack:
        with save.world.step():
            if options.get(_INITIAL_ADAPTER) is not None and any(is_main_by_rank) and not writes:
                # A main process then loads that adapter into the model, which needs every rank. It also
                # rewrites the adapter's config. So the others act as main processes on folders of their own.
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                initial = Path(options[_INITIAL_ADAPTER])
                options[_INITIAL_ADAPTER] = str(shutil.copytree(initial, scratch / "initial" / initial.name))
                options.update(save_directory=str(scratch / "saved"), is_main_process=True)
        save.write(**options)

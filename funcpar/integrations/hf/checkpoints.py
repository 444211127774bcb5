"""The part of the mixin that saves models and checkpoints, and resumes on any number of ranks.

A checkpoint is transformers' usual folder. In place of `optimizer.pt` and beside the ranks' files of random
states it has a folder that `funcpar.save` wrote, and it has the `Position` in the data.
"""

import math
import random
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.utils import SAFE_WEIGHTS_NAME

from funcpar.api.values import gather
from funcpar.checkpoint import load, save
from funcpar.checkpoint.world import World
from funcpar.core.mesh import Mesh
from funcpar.errors import ArgumentError, FileError
from funcpar.integrations.hf.meta_models import is_on_meta
from funcpar.integrations.hf.position import Position
from funcpar.integrations.hf.weights import load_into
from funcpar.runtime import together
from funcpar.runtime.world import wait_for_all_ranks

_STATE_FOLDER = "funcpar_state"
_SAVE_ON_ALL = "Call save_model on every rank, not under `if rank == 0`: each holds a part of the model."
_MAX_FILE_SIZE = "5GB"
"""Rank 0 holds one file of the model while it writes, and transformers' default is 50 GB."""

# A mixin has no base class, but calls those methods of the trainer that it overrides.
if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class CheckpointMixin(_Trainer):
    """Overrides the methods of transformers' trainer that write or read a checkpoint."""

    mesh: Mesh
    _when_sharded: Callable[[Callable[[], None]], None]
    _batches_per_epoch: int
    _resumed_from: Path | None = None
    _is_saving_checkpoint = False

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        with together(self.mesh):
            if not self.mesh.is_simulated:
                wait_for_all_ranks("saving the model, which must not be under `if rank == 0`", _SAVE_ON_ALL)
            if self._is_on_meta_anywhere():
                raise ArgumentError("The model is still on the meta device. Train or evaluate it first.")
            self._save_weights(folder, state_dict)
            if self.args.should_save:
                processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _is_on_meta_anywhere(self) -> bool:
        return any(World("looking for meta tensors").share(is_on_meta(self.model)))

    def _save_weights(self, folder: Path, state_dict: dict[str, Any] | None) -> None:
        is_main = self.args.should_save
        folder.mkdir(parents=True, exist_ok=True)
        if isinstance(self.model, transformers.PreTrainedModel):
            # The original format may rename and split tensors, which `load` cannot undo piece by piece.
            options = {
                "max_shard_size": _MAX_FILE_SIZE,
                "save_original_format": not self._is_saving_checkpoint,
            }
            self.model.save_pretrained(folder, state_dict=state_dict, is_main_process=is_main, **options)
        elif hasattr(self.model, "peft_config"):
            self.model.save_pretrained(str(folder), state_dict=state_dict, is_main_process=is_main)
        else:
            whole = {}
            for name, tensor in (state_dict or self.model.state_dict()).items():
                gathered = gather(tensor)
                if is_main:
                    whole[name] = gathered.to("cpu", memory_format=torch.contiguous_format, copy=True)
            if is_main:
                safetensors.torch.save_file(whole, folder / SAFE_WEIGHTS_NAME, metadata={"format": "pt"})

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._is_saving_checkpoint = True
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._is_saving_checkpoint = False
        with together(self.mesh):
            pass  # rank 0 has now written its last file

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(output_dir)
        # As a NumPy array it is rank 0's, without the warning that a tensor gets if the ranks' differ.
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
        save({"optimizer": self.optimizer.optimizer, "generators": generators}, folder / _STATE_FOLDER)
        with together(self.mesh):
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
                self._position().save(folder)

    def _position(self) -> Position:
        epoch, batches = divmod(round(self.state.epoch * self._batches_per_epoch), self._batches_per_epoch)
        samples_per_step = self._samples_per_step()
        samples = batches * samples_per_step // self.args.gradient_accumulation_steps
        return Position(epoch, samples, samples_per_step, self.args.world_size)

    def _samples_per_step(self) -> int:
        samples = self.get_total_train_batch_size(self.args)
        return samples // self.args.world_size if self.accelerator.split_batches else samples

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if not (folder / TRAINER_STATE_NAME).is_file():
            raise FileError(
                f"{folder} has no {TRAINER_STATE_NAME}, so it is no checkpoint or was not saved to the end. "
                "Resume from an earlier one."
            )
        if self._is_on_meta_anywhere():
            self._when_sharded(lambda: self._load_weights(folder))
        else:
            self._load_weights(folder)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _load_weights(self, folder: Path) -> None:
        if hasattr(self.model, "peft_config"):
            super()._load_from_checkpoint(str(folder))  # adapters are small enough to be read whole
            return
        unsaved = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        tensors = self.model.state_dict(keep_vars=True)
        load_into({name: x for name, x in tensors.items() if name not in unsaved}, folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _STATE_FOLDER).exists():
            super()._load_optimizer_and_scheduler(checkpoint)  # transformers' own checkpoint
            return
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        optimizer = self.optimizer.optimizer

        def load_optimizer() -> None:
            saved = load(Path(checkpoint, _STATE_FOLDER), like={"optimizer": optimizer})
            optimizer.load_state_dict(saved["optimizer"])

        self._when_sharded(load_optimizer)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Other ranks than those that saved all get rank 0's generators, which are all that dropout uses."""
        position = None if checkpoint is None else Position.load(Path(checkpoint))
        if checkpoint is None or position is None or position.ranks == self.args.world_size:
            super()._load_rng_state(checkpoint)
            return
        python, numpy, cpu = load(Path(checkpoint, _STATE_FOLDER), like={"generators": None})["generators"]
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch.from_numpy(cpu))

    def _inner_training_loop(
        self, *args: Any, resume_from_checkpoint: str | None = None, **kwargs: Any
    ) -> Any:
        self._resumed_from = None if resume_from_checkpoint is None else Path(resume_from_checkpoint)
        return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """transformers' counts, which are corrected if the steps before a checkpoint had another size."""
        counts = super().set_initial_training_values(args, dataloader)
        epochs, steps_per_epoch, *sizes, batches_per_epoch, max_steps = counts
        self._batches_per_epoch = batches_per_epoch
        position = self._resumed_position()
        if position is None or self._resumed_from is None:
            return counts

        saved_state = transformers.TrainerState.load_from_json(self._resumed_from / TRAINER_STATE_NAME)
        steps_done = saved_state.global_step
        samples_per_step = self._samples_per_step()
        if args.max_steps > 0:
            steps_to_end = position.samples // samples_per_step + max(max_steps - steps_done, 0)
            if transformers.trainer_utils.has_length(dataloader):
                epochs = position.epoch + math.ceil(steps_to_end / steps_per_epoch)
        else:
            steps_left = position.steps_left(args.num_train_epochs, steps_per_epoch, samples_per_step)
            max_steps = steps_done + steps_left
        if position.samples_per_step != samples_per_step:
            warnings.warn(
                f"A step had {position.samples_per_step} samples before the checkpoint, and now has "
                f"{samples_per_step}. Training repeats {position.samples % samples_per_step} samples, and "
                f"ends at step {max_steps}. To continue the same run, keep the product of the ranks, "
                "per_device_train_batch_size and gradient_accumulation_steps.",
                stacklevel=1,
            )
        return epochs, steps_per_epoch, *sizes, batches_per_epoch, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Returns the epoch in which to start, and the number of its batches that each rank skips."""
        by_steps = super()._init_training_state(*args, **kwargs)
        position = self._resumed_position()
        if position is None:
            return by_steps
        steps = position.samples // self._samples_per_step()
        return position.epoch, steps * self.args.gradient_accumulation_steps

    def _resumed_position(self) -> Position | None:
        if self._resumed_from is None or self.args.ignore_data_skip:
            return None
        return Position.load(self._resumed_from)

"""`TrainerMixin`, which makes any of transformers' trainers run its model on a mesh, and `Trainer`."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from funcpar.api.shard_module import OPTIONS, add_no_sync, shard_for_optimizer
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.integrations.hf.arguments import check_arguments, optimizer_copies
from funcpar.integrations.hf.checkpoints import CheckpointMixin
from funcpar.integrations.hf.meta_models import is_on_meta, materialise
from funcpar.integrations.hf.outside_uses import check_loss
from funcpar.integrations.hf.per_rank import Args, Kwargs, PerRankModel


class TrainerMixin(CheckpointMixin):
    """Makes a subclass of transformers' `Trainer` run on a mesh: `class SFT(TrainerMixin, trl.SFTTrainer)`.

    The trainer takes its usual arguments, and logs the losses and gradient norms that it would under DDP.
    Every rank must call `train`, `evaluate`, `predict` and `save_model`.

    Args:
        mesh: By default `Mesh.auto()`.
        kwargs: Also `shard_module`'s options. Here `memory_limit` covers the optimizer's state too.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        bases = cls.__mro__
        if transformers.Trainer in bases[: bases.index(TrainerMixin)]:
            raise ArgumentTypeError(
                f"{cls.__name__} must name the mixin first: class {cls.__name__}(TrainerMixin, Trainer)."
            )

    def __init__(self, *args: Any, mesh: Mesh | DeviceMesh | None = None, **kwargs: Any) -> None:
        self._given_mesh = None if mesh is None else as_mesh(mesh)
        self._shard_options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
        self._per_rank: PerRankModel | None = None
        self._waiting_for_sharding: list[Callable[[], None]] = []
        super().__init__(*args, **kwargs)
        is_given = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        self._has_own_optimizer = is_given or not self._is_stock("create_optimizer")
        # These are wrapped on the instance, since a subclass may override them without calling `super()`.
        for name in ("training_step", "prediction_step"):
            setattr(self, name, self._on_own_batch(name))

    def create_accelerator_and_postprocess(self) -> None:
        """Makes the mesh, now that the ranks have started, and keeps accelerate from wrapping the model."""
        device = self.args.device
        self.mesh = self._given_mesh or Mesh.auto()
        if self._given_mesh is None and device.type in ("cpu", "cuda"):
            self.mesh.given_device = torch.device(device.type)
        check_arguments(self.args, self.mesh)
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ArgumentError(
                "accelerate's configuration turns FSDP or DeepSpeed on, but funcpar splits the model itself. "
                "Launch with torchrun."
            )
        prepare_model, backward = self.accelerator.prepare_model, self.accelerator.backward

        def prepare_other_model(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
            return model if model is self.model else prepare_model(model, *args, **kwargs)

        def checked_backward(loss: torch.Tensor, **kwargs: Any) -> None:
            if self._per_rank_model().has_other_ranks:
                check_loss(loss)
            backward(loss, **kwargs)

        self.accelerator.prepare_model = prepare_other_model
        self.accelerator.backward = checked_backward

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Does nothing, since the whole model may not fit there. Sharding moves each rank's pieces."""

    def _on_own_batch(self, name: str) -> Callable[..., Any]:
        """The method `name`, during which the model takes this rank's batch."""
        step = getattr(self, name)
        may_drop_results = self._is_stock(name) and self._is_stock("compute_loss")

        @functools.wraps(step)
        def run(*args: Any, **kwargs: Any) -> Any:
            only_loss = may_drop_results and self.label_smoother is None and self.compute_loss_func is None
            if name == "prediction_step":
                only_loss = only_loss and bool(kwargs.get("prediction_loss_only", args[2:3] == (True,)))
            model = self._per_rank_model()
            with model.taking_own_batches(only_loss):
                result = step(*args, **kwargs)
            if name == "training_step" and not model.is_sharded:
                raise ArgumentError("The trainer's step never calls the model, so nothing would be sharded.")
            return result

        return run

    def _is_stock(self, method: str) -> bool:
        return getattr(type(self), method) is getattr(transformers.Trainer, method)

    def _per_rank_model(self) -> PerRankModel:
        if self._per_rank is None or self._per_rank.model is not self.model:  # `model_init` makes new ones
            autocast = self.accelerator.autocast if self.accelerator.native_amp else None
            self._per_rank = PerRankModel(self.model, self.mesh, self._shard, autocast)
        return self._per_rank

    def _when_sharded(self, action: Callable[[], None]) -> None:
        """Runs `action` now if the parameters have their layouts, and otherwise once they get them."""
        if self._per_rank_model().is_sharded:
            action()
        else:
            self._waiting_for_sharding.append(action)

    def _shard(self, args: Args, kwargs: Kwargs, ragged: Collection[str]) -> None:
        """Shards the model. If it may be trained, that is by a plan for training, even in an evaluation."""
        options = {"compile": bool(self.args.torch_compile)} | self._shard_options
        copies = optimizer_copies(self.args, self._has_own_optimizer)
        plans_training = self.train_dataset is not None and not self.model.training
        with _training(self.model) if plans_training else contextlib.nullcontext():
            shard_for_optimizer(self.model, self.mesh, args, kwargs, options, copies, ragged)
        add_no_sync(self.model)  # accelerate looks for it in each step

        # Neither loading nor initialising may change the masks that dropout draws.
        with torch.random.fork_rng(devices=[]), torch.autocast(self.args.device.type, enabled=False):
            if is_on_meta(self.model):
                materialise(self.model, self.mesh, self.args.device)
            while self._waiting_for_sharding:
                self._waiting_for_sharding.pop(0)()


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' `Trainer` on a mesh. `TrainerMixin` describes the arguments that it adds."""


@contextlib.contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.train()
    try:
        with torch.enable_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode

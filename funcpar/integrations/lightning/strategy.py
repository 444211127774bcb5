"""`Strategy`: the methods that Lightning's trainer calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from funcpar.api.planning.default_limit import ADAMS_MOMENTS
from funcpar.api.shard_module import OPTIONS
from funcpar.core.mesh import Mesh, as_mesh
from funcpar.core.spec import P
from funcpar.errors import ArgumentError, ArgumentTypeError
from funcpar.integrations.lightning.checkpoints import (
    gathered_on_cpu,
    load_leaving_on_cpu,
    move_state_to_parameters,
)
from funcpar.integrations.lightning.parts import Parts
from funcpar.integrations.lightning.replicas import average_gradients, take_rank_0s
from funcpar.integrations.lightning.whole_copies import WholeCopies
from funcpar.runtime import together
from funcpar.runtime.parameters.optimizers import lay_out_state
from funcpar.runtime.split.tensor import SplitTensor

_OPTIONS_OF_ONE_CALL = ("in_specs", "out_specs")


class Strategy(DDPStrategy):
    """Trains a LightningModule on a mesh, with the losses and weights that Lightning's DDP strategy gives.

    Each module that `training_step` calls is sharded in its first call, and stays so after `fit`.

    Args:
        mesh: By default `Mesh.auto()`. It must have as many ranks as the trainer launches.
        timeout: That of the process group, if the trainer starts it.
        options: `shard_module`'s options, for each of those modules, except `in_specs` and `out_specs`.
            `param_specs` has the LightningModule's names, and `memory_limit` covers Adam's state too.
    """

    mesh: Mesh
    """The mesh in use, from the time that the trainer has started its ranks."""
    _copies: WholeCopies
    _parts: Parts

    def __init__(
        self,
        *,
        mesh: Mesh | DeviceMesh | None = None,
        timeout: timedelta = default_pg_timeout,
        **options: Any,
    ) -> None:
        _check_options(options)
        super().__init__(timeout=timeout)
        self._given_mesh = None if mesh is None else as_mesh(mesh)
        self._options = options
        self._averages_gradients = True
        self._must_sync_buffers = False
        self._has_state_on_cpu = False

    def setup_environment(self) -> None:
        _check_precision(self.precision_plugin)
        super().setup_environment()
        self.mesh = self._given_mesh or Mesh.auto()
        if self._given_mesh is None and self.root_device.type in ("cpu", "cuda"):
            self.mesh.given_device = self.root_device
        _check_mesh(self.mesh, self.root_device)

    def setup(self, trainer: Trainer) -> None:
        """Does what DDP's `setup` does, except that it does not wrap the module."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, is_fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        if is_fitting and self._layer_sync:
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        with together(self.mesh):
            _check_has_values(module)
            self.model_to_device()
            self._copies = WholeCopies(module, self._options.get("reduce_dtype"))
            gradient_copies = 1 if trainer.accumulate_grad_batches > 1 else 0
            self._parts = Parts(
                module,
                self.mesh,
                self._copies,
                self._options,
                optimizer_copies=ADAMS_MOMENTS + gradient_copies,
                after_sharding=self._lay_out_optimizers,
            )
        take_rank_0s([*self._whole_parameters().values(), *module.buffers()])
        self._must_sync_buffers = False
        if is_fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        """Does what DDP's `teardown` does, except that split tensors stay on their devices."""
        assert self.cluster_environment is not None and self.accelerator is not None
        if not any(isinstance(parameter, SplitTensor) for parameter in self._module.parameters()):
            super().teardown()
            return
        if self._layer_sync and self._module.trainer.state.fn == TrainerFn.FITTING:
            self._layer_sync.revert(self._module)
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # Training.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._sync_buffers_if_due()
        self._copies.drop()
        with self._parts.taking_calls():
            output = self._copies.run(functools.partial(super().training_step, *args, **kwargs))
        self._copies.drop()
        self._parts.check_specs_were_followed()
        self._must_sync_buffers = self._averages_gradients and self._module.automatic_optimization
        return output

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        precision = self.precision_plugin

        def run() -> Tensor:
            loss = precision.pre_backward(closure_loss, self._module)
            with self._parts.taking_calls():  # `torch.utils.checkpoint` may call a part again.
                precision.backward(loss, self._module, optimizer, *args, **kwargs)
            if self._averages_gradients:
                average_gradients(self._whole_parameters(), self._options.get("reduce_dtype"))
            self._finish_loading_optimizers()
            return precision.post_backward(loss, self._module)

        return self._copies.outside(run)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Puts off the mean of whole parameters' gradients, while they are being accumulated."""
        before, self._averages_gradients = self._averages_gradients, False
        try:
            yield
        finally:
            self._averages_gradients = before

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        step = functools.partial(super().optimizer_step, optimizer, model=model, **kwargs)
        if self._module.automatic_optimization:
            return step(closure=closure)
        # This is within `training_step`, and the closure is more of that step's own code.
        output = self._copies.outside(lambda: step(closure=self._as_step(closure)))
        self._copies.drop()
        return output

    def _as_step(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            self._copies.drop()  # An optimizer such as L-BFGS changes the parameters between two runs.
            return self._copies.run(closure)

        return run

    def _sync_buffers_if_due(self) -> None:
        """Takes rank 0's buffers when DDP would: in the step after one whose gradients it has averaged."""
        if self._must_sync_buffers and (buffers := list(self._module.buffers())):
            take_rank_0s(buffers)
        self._must_sync_buffers = False

    # Evaluation, which runs on whole copies, so that the ranks' steps may differ in any way.

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(functools.partial(super().validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(functools.partial(super().test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(functools.partial(super().predict_step, *args, **kwargs))

    def on_validation_end(self) -> None:
        self._copies.drop()

    def on_test_end(self) -> None:
        self._copies.drop()

    def on_predict_end(self) -> None:
        self._copies.drop()

    def _evaluate(self, step: Callable[[], Any]) -> Any:
        self._sync_buffers_if_due()
        self._copies.gather_all()
        with self._parts.unplanned():
            return self._copies.run(step)

    # Checkpoints.

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        def save() -> None:
            with together(self.mesh):
                whole = gathered_on_cpu(checkpoint, is_kept=self.is_global_zero)
                DDPStrategy.save_checkpoint(self, whole, filepath, storage_options)

        self._copies.outside(save)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"]):
            load_leaving_on_cpu(optimizer, saved)
        self._has_state_on_cpu = True

    def _finish_loading_optimizers(self) -> None:
        if self._has_state_on_cpu:
            self._has_state_on_cpu = False
            for optimizer in self.optimizers:
                move_state_to_parameters(optimizer)

    def _lay_out_optimizers(self) -> None:
        """Splits the optimizers' state at once, since a part is sharded when their `step` has begun."""
        for optimizer in self.optimizers:
            lay_out_state(optimizer)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _whole_parameters(self) -> dict[str, Tensor]:
        named = self._module.named_parameters()
        return {name: parameter for name, parameter in named if not isinstance(parameter, SplitTensor)}


def _check_options(options: Mapping[str, Any]) -> None:
    taken = [name for name in OPTIONS if name not in _OPTIONS_OF_ONE_CALL]
    for name in options:
        if name in _OPTIONS_OF_ONE_CALL:
            raise ArgumentError(
                f"Strategy cannot honour {name}, since each rank's step gets its own whole tensors. Use "
                "funcpar.constrain within a module's forward."
            )
        if name not in taken:
            raise ArgumentTypeError(
                f"Strategy has no option {name}. It takes mesh, timeout, {', '.join(taken)}."
            )
    specs = options.get("param_specs")
    if not isinstance(specs, P | Mapping | None):
        raise ArgumentTypeError(f"param_specs is {specs!r}, but must be a P, or a dict from names to them.")


def _check_precision(plugin: Precision) -> None:
    if getattr(plugin, "scaler", None) is not None:
        raise ArgumentError(
            "Strategy cannot honour precision='16-mixed', whose scaler cannot check split gradients. Use "
            "'bf16-mixed'."
        )
    if type(plugin) not in (Precision, MixedPrecision, HalfPrecision, DoublePrecision):
        raise ArgumentError(
            f"Strategy cannot honour the plugin {type(plugin).__name__}. Use precision='bf16-mixed', "
            "'bf16-true', '32-true' or '64-true'."
        )


def _check_mesh(mesh: Mesh, device: torch.device) -> None:
    if mesh.is_simulated:
        raise ArgumentError("Lightning launches real ranks, so the mesh cannot have simulate=True.")
    if mesh.size != (world := dist.get_world_size()):
        raise ArgumentError(
            f"{mesh} has {mesh.size} ranks, but the trainer has {world}. Make its axes multiply to the "
            "trainer's devices times its num_nodes."
        )
    if mesh.device.type != device.type:
        raise ArgumentError(
            f"The trainer runs on {device}, but the mesh on {mesh.device}. Set the trainer's accelerator to "
            "'cpu' or 'cuda', and give the mesh the same device."
        )


def _check_has_values(module: LightningModule) -> None:
    for name, parameter in module.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ArgumentError(
                f"The parameter '{name}' has no values, since it is lazy or on the meta device. Strategy "
                "needs them on every rank, as DDP does."
            )

"""Defines three ways to take the same AdamW steps: eagerly, through `shard_module` and through `shard`."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from funcpar import optim
from funcpar.api.shard_module import shard_module
from funcpar.api.sharded import shard
from funcpar.api.values import gather
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P
from funcpar.planner.plan import Plan

# With the usual `eps`, a gradient near zero moves its parameter by a whole step in the direction of its
# rounding error, and no two correct runs agree.
_ADAMW: dict[str, Any] = {"lr": 1e-2, "eps": 1e-2}


class Trainer(Protocol):
    """A model with its optimizer, which can take training steps."""

    def step(self, batch: Tensor) -> Tensor:
        """Takes one step, and returns the loss before it."""

    def state(self) -> dict[str, Tensor]:
        """Returns whole copies of the parameters, their gradients' running means, and the buffers."""


class EagerTrainer:
    """Trains in an ordinary loop with `torch.optim`. `autocast` is the dtype to compute in, or None."""

    def __init__(self, model: nn.Module, autocast: torch.dtype | None, fused: bool | None = None) -> None:
        self._model, self._autocast = model, autocast
        self._optimizer = torch.optim.AdamW(model.parameters(), **_ADAMW, fused=fused)

    def step(self, batch: Tensor) -> Tensor:
        with _autocasting(batch, self._autocast):
            loss = self._model(batch)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def state(self) -> dict[str, Tensor]:
        params: dict[str, Tensor] = dict(self._model.named_parameters())
        means = {name: self._optimizer.state[x]["exp_avg"] for name, x in params.items()}
        return _whole_state(params, means, self._model)


class ModuleTrainer(EagerTrainer):
    """Trains in the same ordinary loop, after `shard_module`."""

    def __init__(
        self,
        model: nn.Module,
        autocast: torch.dtype | None,
        mesh: Mesh,
        example: Tensor,
        param_spec: P | None = None,
        batch_spec: P | None = None,
        fused: bool | None = None,
    ) -> None:
        with _autocasting(example, autocast):
            sharded: Any = shard_module(
                model, mesh, (example,), param_specs=param_spec, in_specs=(batch_spec,)
            )
        self.plan: Plan = sharded.forward.plan()
        super().__init__(sharded, autocast, fused)


class FunctionTrainer:
    """Trains with the whole step as one sharded function, which donates its parameters and state."""

    def __init__(
        self,
        model: nn.Module,
        autocast: torch.dtype | None,
        mesh: Mesh,
        example: Tensor,
        param_spec: P | None = None,
        batch_spec: P | None = None,
    ) -> None:
        optimizer = optim.adamw(**_ADAMW)

        def loss_of(params: dict[str, Tensor], batch: Tensor) -> Tensor:
            with _autocasting(batch, autocast):
                return torch.func.functional_call(model, params, batch)

        def train_step(params: dict[str, Tensor], state: Any, batch: Tensor) -> tuple[Any, Any, Tensor]:
            grads, loss = torch.func.grad_and_value(loss_of)(params, batch)
            return *optimizer.update(params, grads, state), loss

        self._model = model
        self._params = {name: x.detach() for name, x in model.named_parameters()}
        self._state = optimizer.init(self._params)
        self._step = shard(train_step, mesh, in_specs=(param_spec, None, batch_spec), donate_argnums=(0, 1))
        self.plan: Plan = self._step.plan(self._params, self._state, example)

    def step(self, batch: Tensor) -> Tensor:
        self._params, self._state, loss = self._step(self._params, self._state, batch)
        return loss

    def state(self) -> dict[str, Tensor]:
        return _whole_state(self._params, self._state["exp_avg"], self._model)


def _autocasting(batch: Tensor, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(batch.device.type, dtype, enabled=dtype is not None)


def _whole_state(params: dict[str, Tensor], means: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    gradients = {f"mean gradient of {name}": x for name, x in means.items()}
    with torch.no_grad():
        return gather(gradients | params | dict(model.named_buffers()))

"""Lets each rank call a sharded model with its own batch, and get what it would get under DDP."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers import Cache

from funcpar._torch.pytree import tree_leaves, tree_map_only
from funcpar.api.values import from_local, gather
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P
from funcpar.errors import ArgumentError
from funcpar.integrations.hf.batches import (
    ITEM_COUNT,
    BatchSummary,
    pads_to_join,
    summarise,
    tokens_added,
    without_unread,
)
from funcpar.integrations.hf.joined_forward import JoinableForward, is_per_token
from funcpar.integrations.hf.outside_uses import refuse_calls_of_submodules
from funcpar.integrations.hf.rank_losses import NotJoinableError
from funcpar.integrations.hf.token_scores import TokenScores
from funcpar.integrations.hf.weights import without_adapters
from funcpar.integrations.own_results import own_loss, own_rows
from funcpar.integrations.turns import run_in_turns
from funcpar.runtime import together
from funcpar.runtime.world import world_agreement

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class PerRankModel:
    """Runs a model on the ranks' batches: joined into one where that gives the same numbers, else in turns.

    Only a call shows what arguments the trainer's loss passes, so the model is sharded in its first.

    Args:
        shard: Shards the model in place, given a call's arguments, and the names of the ragged ones.
        autocast: Makes the block in which the model runs, or is None without mixed precision.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        shard: Callable[[Args, Kwargs, Collection[str]], None],
        autocast: Callable[[], contextlib.AbstractContextManager[Any]] | None,
    ) -> None:
        self.model = model
        self.is_sharded = False
        self._mesh = mesh
        self._shard = shard
        self._autocast = autocast
        self._unjoinable_kinds: set[Hashable] = set()
        self._intercepted = contextlib.ExitStack()
        """Undoes `_intercept`."""

    @property
    def has_other_ranks(self) -> bool:
        return not self._mesh.is_simulated and self._mesh.size > 1

    @contextlib.contextmanager
    def taking_own_batches(self, only_loss: bool) -> Iterator[None]:
        """A block in which the model takes this rank's batch. With `only_loss` it may return nothing else."""
        with self._intercepted:
            self._intercept(only_loss)
            yield

    def _intercept(self, only_loss: bool) -> None:
        """Sends the model's calls to `_call`. That is undone while it runs, so that capture never sees it."""

        @functools.wraps(self.model.forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            self._intercepted.close()
            try:
                return self._call(args, kwargs, only_loss)
            finally:
                self._intercept(only_loss)

        self._intercepted.callback(setattr, self.model, "forward", self.model.forward)
        self.model.forward = forward
        if self.has_other_ranks:
            self._intercepted.enter_context(refuse_calls_of_submodules(self.model))

    def _call(self, args: Args, kwargs: Kwargs, only_loss: bool) -> Any:
        if any(isinstance(argument, Cache) for argument in kwargs.values()):
            raise ArgumentError(
                "A trainer's step cannot generate, since each rank has other prompts there. Call generate in "
                "a callback or after training, with the same prompts on every rank."
            )
        kwargs = without_unread(without_adapters(self.model), kwargs)
        with self._autocast() if self._autocast else contextlib.nullcontext():
            if self.has_other_ranks:
                results = self._call_on_ranks(args, kwargs, only_loss)
            else:
                kwargs = kwargs | {"only_loss": only_loss}
                self._shard_once(args, kwargs)
                results = gather(self.model.forward(*args, **kwargs))
        return convert_to_fp32(results) if self._autocast else results

    def _call_on_ranks(self, args: Args, kwargs: Kwargs, only_loss: bool) -> Any:
        with world_agreement().together(last_activity=None):
            _check_needs_no_gradients(args, kwargs)
            batches = world_agreement().share(summarise(self.model, args, kwargs))
        kind = batches[0].kind, only_loss, self.model.training
        pads = pads_to_join(without_adapters(self.model), batches)
        if pads is not None and kind not in self._unjoinable_kinds:
            try:
                return self._joined(kwargs, batches, pads, only_loss)
            except NotJoinableError:
                self._unjoinable_kinds.add(kind)
        return self._in_turns(args, kwargs, only_loss)

    def _joined(
        self, kwargs: Kwargs, batches: Sequence[BatchSummary], pads: dict[str, int], only_loss: bool
    ) -> Any:
        mesh = self._mesh
        tensors = {name: x for name, x in kwargs.items() if isinstance(x, Tensor)}
        if ITEM_COUNT in tensors:
            tensors[ITEM_COUNT] = tensors[ITEM_COUNT].reshape(1)
        joined = from_local(tensors, mesh, P(mesh.axis_names), pad=pads)
        kwargs = kwargs | joined | {"joined_ranks": mesh.size, "only_loss": only_loss}
        self._shard_once((), kwargs, ragged=pads)
        results, total = self.model.forward(**kwargs)
        if only_loss and "loss" in results:
            return {"loss": own_loss(results["loss"], total, mesh)}

        has_decoder = getattr(without_adapters(self.model).config, "is_encoder_decoder", False)

        def own_part(name: str, result: Tensor) -> Tensor:
            rows = own_rows(result, mesh)
            if name == "loss":
                return rows.squeeze(0).clone()  # the trainer scales it in place
            padding = tokens_added(name, batches, dist.get_rank(), has_decoder) if pads else 0
            return rows[:, :-padding].contiguous() if padding and is_per_token(name, rows) else rows

        own = copy.copy(results)
        for name, result in results.items():
            own[name] = tree_map_only(Tensor, functools.partial(own_part, name), result)
        return own

    def _in_turns(self, args: Args, kwargs: Kwargs, only_loss: bool) -> Any:
        with together(self._mesh):
            call = tree_map_only(Tensor, _compact_copy, (args, kwargs | {"only_loss": only_loss}))
            calls = world_agreement().share(call)
        calls = tree_map_only(Tensor, lambda x: x.to(self._mesh.device), calls)
        self._shard_once(*calls[0])
        return run_in_turns(self.model, calls, self._mesh, "docs/finetuning.md")

    def _shard_once(self, args: Args, kwargs: Kwargs, ragged: Collection[str] = ()) -> None:
        if self.is_sharded:
            return
        plain_forward = self.model.forward
        head = TokenScores.of(without_adapters(self.model))
        self.model.forward = JoinableForward(plain_forward, head, self._mesh.axis_names)
        try:
            self._shard(args, kwargs, ragged)
        except BaseException:
            self.model.forward = plain_forward
            raise
        self.is_sharded = True


def _compact_copy(x: Tensor) -> Tensor:
    """A copy to pickle. A view would bring all of its base's memory along."""
    return x.detach().to("cpu", copy=True)


def _check_needs_no_gradients(args: Args, kwargs: Kwargs) -> None:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise ArgumentError(
            "The trainer's loss passes the model a tensor that requires gradients, such as inputs_embeds. "
            "Compute it within the model's forward instead."
        )

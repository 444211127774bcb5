"""Finds the parts of a LightningModule, shards them, and runs their calls.

A part is an outermost module that a training step calls. Only a call shows a module's arguments, so each part
is sharded in its first. A transformers model is always a part of its own, since its batches can be joined.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from funcpar._torch.dynamo import never_compiled
from funcpar._torch.pytree import tree_map_only
from funcpar.api.shard_module import ShardedForward, has_effects, shard_for_optimizer
from funcpar.api.warning import warn_at_callers_line
from funcpar.core.mesh import Mesh
from funcpar.core.spec import P, spec_of
from funcpar.errors import ArgumentError, CaptureError, Error
from funcpar.integrations.lightning.calls import calls_with_data, share_calls
from funcpar.integrations.lightning.joining import all_ranks_can_join, by_keyword, is_transformers_model
from funcpar.integrations.lightning.methods import Method, methods_of, set_own, with_methods
from funcpar.integrations.lightning.whole_copies import WholeCopies
from funcpar.integrations.turns import Call, run_in_turns
from funcpar.runtime.split.info import info_of
from funcpar.runtime.split.tensor import SplitTensor
from funcpar.runtime.world import world_agreement

if TYPE_CHECKING:
    from funcpar.integrations.hf.per_rank import PerRankModel

_RECORD = "_funcpar_part"
"""The attribute in which a part keeps its `_PartRecord`, since it may outlast the trainer."""
_UNPLANNED = object()
"""Stands for the result of a call that must run as plain code."""


class _PartRecord(NamedTuple):
    """Says how a module was sharded."""

    plain_methods: list[Method]
    """The methods that sharding has replaced, on the module and within it."""
    joins_batches: bool


class Parts:
    """The parts of one LightningModule, during one run of a trainer.

    Args:
        options: `shard_module`'s options. `param_specs` has the LightningModule's names.
        optimizer_copies: How many tensors of a parameter's size the plans leave room for.
        after_sharding: Is called whenever parameters have been replaced.
    """

    def __init__(
        self,
        root: nn.Module,
        mesh: Mesh,
        copies: WholeCopies,
        options: Mapping[str, Any],
        optimizer_copies: int,
        after_sharding: Callable[[], None],
    ) -> None:
        self._root = root
        self._mesh = mesh
        self._copies = copies
        self._options = options
        self._optimizer_copies = optimizer_copies
        self._after_sharding = after_sharding
        parts = filter(_is_part, root.modules())
        self._declined = {inner for part in parts for inner in part.modules() if inner is not part}
        """The modules that cannot become parts, such as those within one."""
        self._joiners: dict[nn.Module, PerRankModel] = {}
        self._own_forwards: dict[nn.Module, Any] = {}
        """For each module whose calls are taken over, the `forward` in its `__dict__` before, or None."""
        self._check_given()

    @contextlib.contextmanager
    def taking_calls(self) -> Iterator[None]:
        """A block in which each module takes this rank's own arguments."""
        if self._own_forwards:  # A step under manual optimization runs backward within itself.
            yield
            return
        self._take_over(self._root, path="")
        try:
            yield
        finally:
            self._hand_back(self._root)

    def unplanned(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the parts have their plain methods."""
        records = [vars(part)[_RECORD] for part in filter(_is_part, self._root.modules())]
        return with_methods([method for record in records for method in record.plain_methods])

    def check_specs_were_followed(self) -> None:
        """Raises if a parameter that `param_specs` names has been used whole, and so will never be split."""
        for name in self._named_specs():
            if id(self._root.get_parameter(name)) in self._copies.used_whole:
                raise ArgumentError(
                    f"param_specs names '{name}', which stays whole because the step uses it outside any "
                    "module that can be sharded. Leave it out, or move it into such a module."
                )

    def _take_over(self, module: nn.Module, path: str) -> None:
        is_part = _is_part(module)
        if module in self._own_forwards or isinstance(module, torch.jit.ScriptModule):
            return
        if is_part or (module not in self._declined and next(module.parameters(), None) is not None):
            self._own_forwards[module] = vars(module).get("forward")
            set_own(module, "forward", self._stand_in(module, path))
        if not is_part:
            for name, child in module.named_children():
                self._take_over(child, f"{path}.{name}" if path else name)

    def _hand_back(self, module: nn.Module) -> None:
        for each in module.modules():
            if each in self._own_forwards:
                set_own(each, "forward", self._own_forwards.pop(each))

    def _stand_in(self, module: nn.Module, path: str) -> Callable[..., Any]:
        forward = module.forward

        @functools.wraps(forward, updated=())
        @never_compiled
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if not _is_part(module) and not self._may_become_part(module):
                return forward(*args, **kwargs)
            call = tree_map_only(Tensor, self._copies.as_whole, (args, kwargs))
            self._hand_back(module)
            try:
                result = self._copies.outside(lambda: self._run_planned(module, path, call))
            finally:
                self._take_over(module, path)
            if result is not _UNPLANNED:
                return result
            if not _is_part(module):
                return forward(*args, **kwargs)
            with with_methods(vars(module)[_RECORD].plain_methods):
                return module.forward(*args, **kwargs)

        return stand_in

    def _may_become_part(self, module: nn.Module) -> bool:
        """Whether the module can be sharded now. If it cannot, the modules that it calls may be."""
        if module in self._declined:
            return False
        # A parameter that has been used must stay the same object, or its gradient would be lost.
        is_used = any(id(parameter) in self._copies.used_whole for parameter in module.parameters())
        inner = [each for each in module.modules() if each is not module]
        holds_model = not is_transformers_model(module) and any(map(is_transformers_model, inner))
        if is_used or holds_model:
            self._declined.add(module)
        return module not in self._declined

    def _run_planned(self, module: nn.Module, path: str, call: Call) -> Any:
        """Returns this rank's result, or `_UNPLANNED` on all ranks if the call must run as plain code."""
        world_agreement().pool(f"calling {_title(module, path)}")
        if not _is_part(module):
            _dissolve_parts_within(module)
        try:
            if self._can_be_joined(module, call):
                return self._run_joined(module, path, call)
            if not _is_part(module):
                calls = share_calls(call)
                if calls is None:
                    return self._decline(module, path, "its arguments cannot be sent to the other ranks.")
                self._shard(module, path, *calls.outlines[0], plain_methods=methods_of(module))
        except CaptureError as error:
            return self._decline(module, path, f"it cannot be captured. {error}")

        obstacle = _obstacle_to_turns(module.forward, call)
        calls = share_calls(call, is_willing=obstacle is None)
        if calls is None:
            return self._decline(module, path, obstacle or "the ranks' calls cannot be sent to each other.")
        return run_in_turns(module, calls_with_data(calls, self._mesh), self._mesh, "docs/lightning.md")

    def _decline(self, module: nn.Module, path: str, reason: str) -> Any:
        if _is_part(module):
            outcome = "runs without a plan, on whole copies of its parameters"
        elif module is self._root and next(module.children(), None) is not None:
            self._declined.add(module)
            outcome = "is not sharded as one, but module by module"
        else:
            self._declined.update(module.modules())
            outcome = "stays whole on every rank, as under DDP"
        warn_at_callers_line(f"{_title(module, path)} {outcome}, because {reason}")
        return _UNPLANNED

    def _can_be_joined(self, module: nn.Module, call: Call) -> bool:
        """Whether all ranks call a transformers model in a way that `PerRankModel` takes."""
        record = vars(module).get(_RECORD)
        if not (record.joins_batches if record else is_transformers_model(module)):
            return False
        return all_ranks_can_join(module, call)

    def _run_joined(self, module: nn.Module, path: str, call: Call) -> Any:
        from funcpar.integrations.hf.per_rank import PerRankModel  # imports transformers

        if module not in self._joiners:
            plain_methods = methods_of(module)

            def shard(args: tuple[Any, ...], kwargs: dict[str, Any], ragged: Collection[str]) -> None:
                self._shard(module, path, args, kwargs, plain_methods, joins_batches=True, ragged=ragged)

            self._joiners[module] = PerRankModel(module, self._mesh, shard, autocast=None)
            self._joiners[module].is_sharded = _is_part(module)
        args, kwargs = by_keyword(module.forward, call)
        with self._joiners[module].taking_own_batches(only_loss=False):
            return module.forward(*args, **kwargs)

    def _shard(
        self,
        module: nn.Module,
        path: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        plain_methods: list[Method],
        joins_batches: bool = False,
        ragged: Collection[str] = (),
    ) -> None:
        options = dict(self._options) | {"param_specs": self._specs_for(module)}
        with _as_capture_error():
            shard_for_optimizer(module, self._mesh, args, kwargs, options, self._optimizer_copies, ragged)
        replaced = [(owner, name, old) for owner, name, old in plain_methods if getattr(owner, name) != old]
        vars(module)[_RECORD] = _PartRecord(replaced, joins_batches)
        self._declined.update(inner for inner in module.modules() if inner is not module)
        self._after_sharding()

    def _specs_for(self, module: nn.Module) -> dict[str, P]:
        """The user's specs under the module's own names. A parameter that is split already stays so."""
        given = self._options.get("param_specs")
        specs = {id(self._root.get_parameter(name)): spec for name, spec in self._named_specs().items()}
        if isinstance(given, P):
            specs = {id(x): given for x in module.parameters() if len(given) <= x.ndim}
        for parameter in module.parameters():
            if isinstance(parameter, SplitTensor):
                specs[id(parameter)] = spec_of(info_of(parameter).piece.layout, self._mesh.axis_names)
        return {name: specs[id(x)] for name, x in module.named_parameters() if id(x) in specs}

    def _named_specs(self) -> dict[str, P]:
        given = self._options.get("param_specs")
        if given is None or isinstance(given, P):
            return {}
        return {name: spec for name, spec in given.items() if spec is not None}

    def _check_given(self) -> None:
        for path, module in self._root.named_modules():
            if isinstance(vars(module).get("forward"), ShardedForward) and not _is_part(module):
                raise ArgumentError(
                    f"{_title(module, path)} has gone through shard_module, but the strategy shards the "
                    "modules itself. Give it shard_module's options instead."
                )
        names = {name for name, _ in self._root.named_parameters(remove_duplicate=False)}
        if unknown := [name for name in self._named_specs() if name not in names]:
            raise ArgumentError(
                f"param_specs names {unknown[0]!r}, which is not among the LightningModule's "
                "named_parameters()."
            )


def _dissolve_parts_within(module: nn.Module) -> None:
    """Makes plain modules of the parts in one that is about to be sharded. Their parameters stay split."""
    for part in filter(_is_part, module.modules()):
        for owner, name, method in vars(part).pop(_RECORD).plain_methods:
            set_own(owner, name, method)


def _obstacle_to_turns(forward: Any, call: Call) -> str | None:
    """Says why a part's sharded `forward` cannot run this rank's call on all ranks, if it cannot."""
    try:
        with _as_capture_error():
            if has_effects(forward, *call):
                return "it changes its arguments or Python state, which is each rank's own."
    except CaptureError as error:
        return f"this call cannot be captured. {error}"
    return None


@contextlib.contextmanager
def _as_capture_error() -> Iterator[None]:
    """Takes any error in the user's code to come from capture. If it does not, the plain code raises it."""
    try:
        yield
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CaptureError(f"{type(error).__name__}: {error}") from error


def _is_part(module: nn.Module) -> bool:
    return _RECORD in vars(module)


def _title(module: nn.Module, path: str) -> str:
    return f"the module '{path}'" if path else f"{type(module).__name__}.forward"

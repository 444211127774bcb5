"""Runs the function once on stand-ins, and gathers all that a plan for it depends on."""

import contextlib
import enum
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.cuda_autocast import autocast_as_on_gpu
from funcpar._torch.dynamo import preferring_eager_paths
from funcpar._torch.interception import (
    has_outside_autograd,
    noting_reseeds,
    printing_by,
    without_checkpoints,
    without_reading_masks,
    without_weight_packing,
)
from funcpar._torch.ops import draws
from funcpar._torch.pytree import (
    TreeSpec,
    contents,
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_unflatten,
)
from funcpar._torch.tracing import FunctionalTensorMode, from_functional, tracing, untransformed, was_written
from funcpar._torch.transforms import without_saved_tensor_hooks
from funcpar.capture.captured import Backward, Captured, PythonState, StoredResult
from funcpar.capture.encoders import zeros_at_padding
from funcpar.capture.explain import explained
from funcpar.capture.export import Buffer, export_tape
from funcpar.capture.fusions.batch_norm import traceable_momenta
from funcpar.capture.fusions.channels_last import keep_channels_last
from funcpar.capture.fusions.fusion import Fusion
from funcpar.capture.fusions.masks import Masks
from funcpar.capture.fusions.patterns import PATTERNS
from funcpar.capture.inputs import Input, Inputs, LiftAbove, LiftBelow
from funcpar.capture.links import find_links
from funcpar.capture.pullback import Pullback, TracedPullback, trace_pullback
from funcpar.capture.rewriter import Rewriter
from funcpar.capture.rewrites import REWRITES
from funcpar.capture.rewrites.random import without_rejection
from funcpar.capture.rewrites.simplify import READS_STRIDES
from funcpar.capture.state import watching
from funcpar.capture.stores import as_gradients, check_hooks, check_storable
from funcpar.capture.tape import Record, Recorder, mark_update, prune
from funcpar.core.capturing import CAPTURING
from funcpar.core.meta import Meta
from funcpar.core.withheld import Withheld
from funcpar.errors import CaptureError
from funcpar.ir.graph import BACKWARD, FORWARD

_STATIC_RESULTS = (
    type(None),
    numbers.Number,
    str,
    bytes,
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.Size,
    Withheld,
)


@preferring_eager_paths
def capture(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    names: Sequence[str] | None = None,
    place: Callable[[Tensor], torch.device] = lambda x: torch.device("cpu") if x.is_meta else x.device,
    backward: Backward = Backward.NEVER,
    enclosed: bool = False,
    as_on_gpu: bool = False,
) -> Captured:
    """`names` has one for each leaf of the arguments, and `place` gives the device to trace a tensor on.
    `enclosed` says that the caller is inside a `torch.func` transform. `as_on_gpu` has a trace on the CPU
    follow CUDA's autocast, for a plan that is made without a GPU."""
    spoiled: set[int] = set()
    token = CAPTURING.set(True)
    try:
        autocast = autocast_as_on_gpu() if as_on_gpu else contextlib.nullcontext()
        with tracing(), without_saved_tensor_hooks(), explained(), autocast:
            while True:
                trace = _Trace(place, spoiled)
                trace.inputs.enclosed, trace.inputs.as_on_gpu = enclosed, as_on_gpu
                try:
                    trace.run(fn, (tuple(args), kwargs), names, backward)
                except Exception:
                    # Asking for the gradient of a tensor that was fused away fails, and must not.
                    if not (failed := trace.fusion.failed_sites(())):
                        raise
                else:
                    if not (failed := trace.fusion.failed_sites(trace.tape)):
                        return trace.finish(names)
                finally:
                    trace.inputs.stand_ins.retire()
                spoiled |= failed
    finally:
        CAPTURING.reset(token)


class _Trace:
    def __init__(self, place: Callable[[Tensor], torch.device], spoiled: set[int]) -> None:
        self.recorder = Recorder()
        self.inputs = Inputs(self.recorder, place)
        self.functional = FunctionalTensorMode()
        key = torch.zeros(2, dtype=torch.int64, device="cpu")
        with self.recorder, self.functional:
            self.key = self.inputs.add(key)
        masks = Masks(self.inputs.constants)
        self.fusion = Fusion(PATTERNS, self.recorder, masks, self.key.stand_in, spoiled)

    def run(
        self,
        fn: Callable[..., Any],
        call: tuple[tuple[Any, ...], dict[str, Any]],
        names: Sequence[str] | None,
        backward: Backward,
    ) -> None:
        inputs = self.inputs
        self.leaves, self.argument_tree = tree_flatten(call)
        with self.recorder, self.functional:
            tensors = {id(x): x for x in self.leaves if isinstance(x, Tensor)}
            self.given = {key: inputs.add(x) for key, x in tensors.items()}
            stand_ins = [self.given[id(x)].stand_in if isinstance(x, Tensor) else x for x in self.leaves]
            args, kwargs = copy = tree_unflatten(stand_ins, self.argument_tree)
            with watching(fn, call, copy, names) as self.watch:
                named, self.result_tree = tree_flatten_with_path(self._call(fn, args, kwargs))
                results = [self._result(keystr(path), leaf) for path, leaf in named]
                tensors_out = self._with_stored([x for x in results if isinstance(x, Tensor)])
                self.differentiable = tuple(x.requires_grad for x in tensors_out)
                self.results = [from_functional(x) if isinstance(x, Tensor) else x for x in results]
                values_out = list(map(from_functional, tensors_out))
                mutated = self._find_updates()
                self.flagged = [] if inputs.enclosed else inputs.with_new_flags()
                seeds = {at: mutated[at].stand_in for at in self.tracked}
                seeds |= {at: x for at, x in enumerate(tensors_out, len(mutated)) if x.requires_grad}
                stand_ins_by_fake = {id(x.fake): x.stand_in for x in inputs.by_stand_in.values()}
                self.links = find_links(tensors_out, stand_ins_by_fake, self.fusion.has_hooks)
                self._pull_back(seeds, backward)
        self.outputs = [new for _, new in self.updates] + values_out
        self.outputs += [gradient for _, gradient in self.pullback.gradients]
        self.tape = prune(self.recorder.tape, self.outputs)

    def _call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with (
            self.recorder.origins.scopes.watching(fn),
            without_checkpoints(self._warning_of_changes),
            printing_by(self.inputs.refuse_printing),
            without_reading_masks(),
            zeros_at_padding(),
            noting_reseeds() as self.reseeded,
            without_weight_packing(),
            traceable_momenta(),
            without_rejection(),
            LiftBelow(self.inputs),
            self.fusion,
            LiftAbove(self.inputs),
            self.watch.running(),
        ):
            result = fn(*args, **kwargs)
        self.inputs.raise_if_caught()
        return result

    @contextlib.contextmanager
    def _warning_of_changes(self) -> Iterator[None]:
        """Goes around a block under `torch.utils.checkpoint`."""
        before = self.inputs.changes()
        yield
        if torch.is_grad_enabled() and self.inputs.changes() != before:
            warnings.warn(
                "A block under torch.utils.checkpoint changes a tensor in place, as batch norm and spectral "
                "norm do. funcpar does that once. PyTorch does it again when it recomputes the block.",
                stacklevel=1,
            )

    def _with_stored(self, returned: list[Tensor]) -> list[Tensor]:
        """The result's tensors, then the others that the function has left in Python state."""
        stores = self.watch.describe_forward(self.inputs.original, returned)
        tensors, self.computed, self.stores = list(returned), [], []
        positions = {id(x): at for at, x in enumerate(returned)}
        for store in stores:
            check_storable(store, self.inputs.differentiates)
            x = self._result(store.name, store.tensor)
            if id(x) not in positions:
                positions[id(x)] = len(tensors)
                tensors.append(x)
                self.stores.append(store)
            self.computed.append(positions[id(x)])
        return tensors

    def _find_updates(self) -> list[Input]:
        """Notes the new values of the inputs that the function has changed in place, and returns those."""
        inputs = self.inputs
        every = [*inputs.hidden.values(), *self.given.values()]
        if inputs.differentiates and has_outside_autograd([x.real for x in every]):
            raise CaptureError(
                "The function calls autograd, but one of its inputs has a gradient hook or was "
                "computed from another, which capture cannot see. Do that inside the function, or "
                "detach the input."
            )
        for x in every:
            check_hooks(x, is_closed_over=id(x.real) in inputs.hidden)
        mutated = [x for x in every if _is_mutated(x)]
        self.updates = [(x.fake, from_functional(x.stand_in)) for x in mutated]
        self.writes = bool(mutated) or any(map(was_written, inputs.dense_copies.values()))
        self.tracked = tuple(at for at, x in enumerate(mutated) if x.stand_in.grad_fn is not x.made_by)
        return mutated

    def _pull_back(self, seeds: dict[int, Tensor], backward: Backward) -> None:
        self.pullback, self.refusal, tape = TracedPullback({}, [], (), []), "", self.recorder.tape
        self.stored_in_backward = 0
        if backward is Backward.NEVER or not torch.is_grad_enabled():
            return
        if backward is Backward.UNLESS_INSIDE and any(record.phase == BACKWARD for record in tape):
            self.refusal = (
                "It takes gradients itself, so it has no backward pass of its own. Take this gradient inside "
                "it too, as in shard(torch.func.grad(loss), mesh)."
            )
            return
        self.inputs.reads_grad_flags, end = True, len(tape)
        if seeds and self.inputs.differentiable():
            try:
                with explained(), self.watch.running():
                    traced = trace_pullback(self.inputs, seeds)
                    self.inputs.raise_if_caught()
                if traced.gradients:
                    with self.recorder.watch() as records:
                        stored = as_gradients(self.watch.describe_backward(), self.inputs)
                    self.pullback = traced._replace(
                        gradients=traced.gradients + stored, records=traced.records + records
                    )
                    self.stored_in_backward = len(stored)
            except Exception as error:  # forward still serves a caller who never calls backward
                self.refusal = f"Its backward pass could not be captured. {error}"
        if not self.pullback.gradients:
            del tape[end:]

    def _phased(self) -> list[Record]:
        if not self.pullback.gradients:
            return mark_update(self.tape)
        backward = set(map(id, self.pullback.records))
        return [
            record._replace(phase=BACKWARD if id(record) in backward else FORWARD) for record in self.tape
        ]

    def _result(self, path: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return untransformed(self.fusion.current(self.inputs.lift(leaf)))
        if not is_static_result(leaf):
            raise CaptureError(
                f"result{path} is a {type(leaf).__name__}, which is neither a tensor, a plain value nor a "
                "pytree. Return tensors in tuples, lists, dicts and dataclasses (for a transformers cache, "
                "pass use_cache=False)."
            )
        return leaf

    def finish(self, names: Sequence[str] | None) -> Captured:
        reads_strides = self.writes or any(record.op in READS_STRIDES for record in self.tape)
        rewriter = Rewriter(REWRITES, self.recorder, self.key.fake, self.fusion.streams)
        tape, outputs = rewriter.run(self._phased(), self.outputs)
        tape, outputs = keep_channels_last(tape, outputs, self.recorder)
        tape, literals = self._lift_literals(tape)

        used = {id(x) for record in tape for x in record.operands} | set(map(id, outputs))
        cotangents, wrt = self.pullback.cotangents, [id(x.fake) for x, _ in self.pullback.gradients]
        used |= {id(old) for old, _ in self.updates} | set(wrt) | {id(x.fake) for x in self.flagged}
        hidden = [(x.fake, x.real) for x in self.inputs.hidden.values() if id(x.fake) in used] + literals
        buffers = [Buffer(f"closed_over_{i}", *pair) for i, pair in enumerate(hidden)]
        random = id(self.key.fake) in used or any(draws(*record[:3]) for record in tape)
        if random and self.reseeded:
            raise CaptureError(
                "The function sets PyTorch's random state, but under shard random ops take one key for "
                "each call. Call torch.manual_seed before the step, or use the keys of funcpar.random."
            )
        buffers += [Buffer("random_key", self.key.fake, self.key.real)] if random else []

        # A tensor that is passed twice is read through its first position.
        unseen = dict(self.given)
        fakes = [
            (unseen.pop(id(x)).fake if id(x) in unseen else self.recorder.like(self.given[id(x)].fake))
            if isinstance(x, Tensor)
            else x
            for x in self.leaves
        ]
        tensors = [b.fake for b in buffers] + [x for x in fakes if isinstance(x, Tensor)]
        positions = {id(x): at for at, x in enumerate(tensors)}
        inputs = [x for x in tensors if x is not self.key.fake]
        input_positions = {id(x): at for at, x in enumerate(inputs)}
        new = iter(outputs)
        updates = [(old, next(new)) for old, _ in self.updates]
        results = [next(new) if isinstance(x, Tensor) else x for x in self.results]
        arguments = list(zip(names or ["argument"] * len(fakes), fakes, strict=True))
        arguments += [(f"cotangent_{at}", fake) for at, fake in cotangents.items()]
        return Captured(
            program=export_tape(tape, buffers, arguments, updates, [*results, *new], self._trees()),
            hidden=tuple(real for _, real in hidden),
            random=random,
            mutated=tuple(positions[id(old)] for old, _ in updates),
            result_tree=self.result_tree,
            result_leaves=tuple(Meta.of(x) if isinstance(x, Tensor) else x for x in results),
            differentiable=self.differentiable,
            stored=tuple(self._stored_results(positions)),
            state=self._python_state([real for _, real in hidden]),
            calls_autograd=self.inputs.differentiates,
            touches_gradients=self.inputs.touches_gradients,
            reads_grad_flags=self.inputs.reads_grad_flags,
            grad_flags=tuple((input_positions[id(x.fake)], not x.real.requires_grad) for x in self.flagged),
            reads_strides=reads_strides or self.links.has_view_of_input,
            links=self.links.in_program(input_positions, has_backward=bool(wrt)),
            pullback=Pullback(
                tuple(cotangents), tuple(map(positions.__getitem__, wrt)), self.pullback.needed
            ),
            refusal=self.refusal,
            tracked=self.tracked,
            uses_autocast=self.inputs.uses_autocast,
            as_on_gpu=self.inputs.as_on_gpu,
        )

    def _stored_results(self, positions: dict[int, int]) -> Iterator[StoredResult]:
        """`positions` are those of the program's inputs, by the `id` of their fake tensors."""
        inputs = self.inputs
        by_tensor = inputs.hidden | self.given | inputs.by_stand_in
        values = self.outputs[len(self.updates) + len(self.differentiable) - len(self.stores) :]
        for store, value in zip(self.stores, values):
            old = by_tensor.get(id(store.replaces))
            is_alike = old is not None and (old.fake.shape, old.fake.dtype) == (value.shape, value.dtype)
            yield StoredResult(store.name, positions.get(id(old.fake)) if old and is_alike else None)

    def _python_state(self, hidden: list[Tensor]) -> PythonState:
        watch = self.watch
        sources = tuple(map(watch.number_of, hidden))
        looked_at = {watch.number_of(x.real) for x in self.inputs.hidden.values()}
        return PythonState(
            guard=watch.guard(),
            sources=sources,
            inspected=tuple(sorted(number for number in looked_at.difference(sources) if number is not None)),
            writes=watch.writes(with_backward=bool(self.pullback.gradients)),
            computed=tuple(self.computed),
            stored_in_backward=self.stored_in_backward,
            unrepeatable=watch.unrepeatable,
            generators=watch.generators(),
        )

    def _trees(self) -> tuple[TreeSpec, TreeSpec]:
        """The program returns `(result, stored)` if the function stores tensors. With a pullback, it also
        takes `cotangents=`, and returns `(all that, gradients)`."""
        args, kwargs = tree_unflatten(self.leaves, self.argument_tree)
        result = tree_unflatten(self.results, self.result_tree)
        if self.stores:
            result = result, [0] * len(self.stores)
        if self.pullback.gradients:
            kwargs = kwargs | {"cotangents": list(self.pullback.cotangents)}
            result = result, [0] * len(self.pullback.gradients)
        return tree_flatten((args, kwargs))[1], tree_flatten(result)[1]

    def _lift_literals(self, tape: list[Record]) -> tuple[list[Record], list[tuple[Tensor, Tensor]]]:
        """Each `torch.tensor([...])` becomes a copy of one more input."""
        literals, lifted = [], []
        for record in tape:
            if record.op in (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default):
                literals.append((self.recorder.like(record.out), record.args[0]))
                record = record._replace(op=torch.ops.aten.clone.default, args=(literals[-1][0],))
            lifted.append(record)
        return lifted, literals


def is_static_result(leaf: Any) -> bool:
    """Whether it is a plain value, or a container of nothing else."""
    values = contents(leaf)
    return values is not None and all(isinstance(x, _STATIC_RESULTS) for x in values)


def _is_mutated(x: Input) -> bool:
    if x.stand_in.shape != x.fake.shape or x.stand_in.stride() != x.fake.stride():
        raise CaptureError(
            "The function reshapes one of its inputs in place. Use the op that returns a view."
        )
    if x.stand_in.is_leaf and x.stand_in.grad is not None:
        raise CaptureError(
            "The function leaves a `.grad` on one of its inputs, which the caller would never see. Compute "
            "gradients with torch.func.grad or torch.autograd.grad, and return them. If it steps an "
            "optimizer, call zero_grad() after the step."
        )
    return was_written(x.stand_in)

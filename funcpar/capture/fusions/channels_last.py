"""Keeps a network's activations channels-last between its batch norms, whatever order its code expects.

While the function is traced, a batch norm on `[N, C, ...]` copies to channels-last and back. So the code
meets eager's strides, and its views work and alias as they do there. The tape has no aliasing left, and a
pass over it then gives such a value a *twin*: the same numbers in another order in memory. Ops that take any
order read the twins and make new ones, every other op reads what it was traced with, and unread copies die.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.tape import Record, Recorder, map_tensors, prune, tensors_in
from funcpar.core.layout import conform
from funcpar.ops.autograd import define, differentiable

aten = torch.ops.aten
Move = Callable[[Tensor], Tensor]

# Beside the pointwise ops. Some other kernels trust their operands' strides, or would copy them themselves.
_ANY_ORDER = re.compile(
    r"aten::(convolution|_?(adaptive_)?(avg|max)_pool|_?upsample_|constant_pad_nd|(cat|slice|mean|sum)\b)"
)


def _last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def _marked(name: str, source: int, destination: int, transpose: Move) -> Move:
    """A copy that moves one dimension, as an op of its own, which the pass can find in backward too."""

    def copy(x: Tensor) -> Tensor:
        return x.movedim(source, destination).clone(memory_format=torch.contiguous_format)

    def empty(x: Tensor) -> Tensor:
        shape = list(x.shape)
        moved = shape.pop(source)
        shape.insert(destination % x.ndim, moved)
        return x.new_empty(shape)

    return differentiable(
        define(f"{name}(Tensor x) -> Tensor", copy, empty),
        copy,
        setup_context=lambda ctx, inputs, output: None,
        backward=lambda ctx, grad: transpose(grad),
    )


to_last: Move = _marked("channels_last", 1, -1, lambda grad: to_first(grad))
"""`[N, C, ...]` as a contiguous `[N, ..., C]`."""
to_first: Move = _marked("channels_first", -1, 1, to_last)
"""`[N, ..., C]` as a contiguous `[N, C, ...]`."""
_TO_LAST, _TO_FIRST = torch.ops.funcpar.channels_last.default, torch.ops.funcpar.channels_first.default


def keep_channels_last(
    tape: list[Record], outputs: list[Tensor], recorder: Recorder
) -> tuple[list[Record], list[Tensor]]:
    """The tape and its outputs with neither of those ops, and only the copies that are still read."""
    if not any(record.op in (_TO_LAST, _TO_FIRST) for record in tape):
        return tape, outputs
    normalized = {id(record.args[0]) for record in tape if record.op is _TO_LAST}
    # Both go by the `id` of a value on the given tape.
    replaced: dict[int, Tensor] = {}
    twins: dict[int, Tensor] = {}

    def current(x: Tensor) -> Tensor:
        return replaced.get(id(x), x)

    def twin(x: Tensor) -> Tensor:
        return twins.get(id(x), current(x))

    def on_twins(op: Op, args: Any, kwargs: Any, out: Any) -> Any:
        if op is _TO_LAST:
            return _last(twin(args[0]))
        if op is _TO_FIRST:
            return twin(args[0]).movedim(-1, 1)
        # Before a first batch norm it is the images that are copied: they are smaller, and have no gradient.
        feeds = op is aten.convolution.default and id(out) in normalized and out.ndim in (4, 5)
        if feeds and id(args[0]) not in twins:
            twins[id(args[0])] = _last(twin(args[0])).movedim(-1, 1)
        if any(id(x) in twins for x in tensors_in(args)) and _takes_any_order(op):
            return op(*map_tensors(twin, args), **map_tensors(current, kwargs))
        return None

    recorder.tape = []
    gpu = "cuda" if torch.cuda.is_available() else "cpu"
    with recorder, torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast(gpu, enabled=False):
        for record in tape:
            recorder.stand_for(record)
            if (found := on_twins(*record[:4])) is None:
                args, kwargs = map_tensors(current, (record.args, record.kwargs))
                recorder.tape.append(record._replace(args=args, kwargs=kwargs))
                continue
            for traced, new in zip(record.results, tensors_in(found), strict=True):
                if not same_order(new, traced):
                    twins[id(traced)], new = new, conform(new, traced.stride())
                replaced[id(traced)] = new
    outputs = [current(x) for x in outputs]
    return prune(recorder.tape, outputs), outputs


def same_order(x: Tensor, y: Tensor) -> bool:
    """Whether two tensors of one shape have the same strides, where a stride matters."""
    return all(size < 2 or a == b for size, a, b in zip(x.shape, x.stride(), y.stride()))


def _takes_any_order(op: Op) -> bool:
    pointwise = torch.Tag.pointwise in op.tags or op is aten._to_copy.default
    return op.namespace == "aten" and (pointwise or bool(_ANY_ORDER.match(op.name())))

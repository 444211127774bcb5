"""Keeps a network's activations channels-last between its batch norms, whatever order its code expects.

While the function is traced, a batch norm on `[N, C, ...]` copies to channels-last and back. So the code
meets eager's strides, and its views work and alias as they do there. The finished tape has no aliasing left.
A pass over it then keeps two versions of such a value: one with the strides that it was traced with, and one
that is channels-last in memory. Ops that take any strides read the second, and so give channels-last results
in turn. Every other op reads the first, and the copies that nothing reads are dropped.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from funcpar._torch.ops import Op
from funcpar.capture.devices import without_autocast
from funcpar.capture.rewriter import same_order
from funcpar.capture.tape import Record, Recorder, prune
from funcpar.core.layout import conform
from funcpar.core.nested import map_tensors, tensors_in
from funcpar.ops.autograd import define, differentiable

aten = torch.ops.aten
Copy = Callable[[Tensor], Tensor]

# These and the pointwise ops take any strides. Some other kernels trust theirs, or would copy by themselves.
_TAKES_ANY_STRIDES = re.compile(
    r"aten::(convolution|_?(adaptive_)?(avg|max)_pool|_?upsample_|constant_pad_nd|(cat|slice|mean|sum)\b)"
)


def _define_copy(name: str, source: int, destination: int, inverse: Copy) -> Copy:
    """Defines an op that moves one dimension and copies, so that the pass can find it, in backward too."""

    def copy(x: Tensor) -> Tensor:
        return x.movedim(source, destination).clone(memory_format=torch.contiguous_format)

    def fake(x: Tensor) -> Tensor:
        shape = list(x.shape)
        moved = shape.pop(source)
        shape.insert(destination % x.ndim, moved)
        return x.new_empty(shape)

    return differentiable(
        define(f"{name}(Tensor x) -> Tensor", copy, fake),
        copy,
        setup_context=lambda ctx, inputs, output: None,
        backward=lambda ctx, grad: inverse(grad),
    )


to_last: Copy = _define_copy("channels_last", 1, -1, inverse=lambda grad: to_first(grad))
"""Copies `[N, C, ...]` to a contiguous `[N, ..., C]`."""
to_first: Copy = _define_copy("channels_first", -1, 1, inverse=to_last)
"""Copies `[N, ..., C]` to a contiguous `[N, C, ...]`."""
_TO_LAST, _TO_FIRST = torch.ops.funcpar.channels_last.default, torch.ops.funcpar.channels_first.default


def keep_channels_last(
    tape: list[Record], outputs: list[Tensor], recorder: Recorder
) -> tuple[list[Record], list[Tensor]]:
    """Returns the tape and its outputs without `to_last` and `to_first`, and with only the copies needed."""
    if not any(record.op in (_TO_LAST, _TO_FIRST) for record in tape):
        return tape, outputs
    batch_norm_inputs = {id(record.args[0]) for record in tape if record.op is _TO_LAST}
    # The two versions of a value on the new tape, by the `id` of that value on the old one.
    as_traced: dict[int, Tensor] = {}
    channels_last: dict[int, Tensor] = {}

    def traced_version(x: Tensor) -> Tensor:
        return as_traced.get(id(x), x)

    def best_version(x: Tensor) -> Tensor:
        return channels_last.get(id(x), traced_version(x))

    def run_channels_last(record: Record) -> Any:
        """Records the op on channels-last operands, and returns its results. Returns None if it cannot."""
        op, args = record.op, record.args
        if op is _TO_LAST:
            return best_version(args[0]).movedim(1, -1).contiguous()
        if op is _TO_FIRST:
            return best_version(args[0]).movedim(-1, 1)
        if op is aten.convolution.default and id(record.out) in batch_norm_inputs:
            # Before a first batch norm, copy the images instead: they are smaller, and have no gradient.
            images = args[0]
            if record.out.ndim in (4, 5) and id(images) not in channels_last:
                channels_last[id(images)] = traced_version(images).movedim(1, -1).contiguous().movedim(-1, 1)
        if any(id(x) in channels_last for x in tensors_in(args)) and _takes_any_strides(op):
            return op(*map_tensors(best_version, args), **map_tensors(traced_version, record.kwargs))
        return None

    recorder.tape = []
    with recorder, torch.no_grad(), without_autocast():
        for record in tape:
            recorder.stand_for(record)
            results = run_channels_last(record)
            if results is None:
                args, kwargs = map_tensors(traced_version, (record.args, record.kwargs))
                recorder.tape.append(record._replace(args=args, kwargs=kwargs))
                continue
            for old, new in zip(record.results, tensors_in(results), strict=True):
                if same_order(new, old):
                    as_traced[id(old)] = new
                else:
                    channels_last[id(old)] = new
                    as_traced[id(old)] = conform(new, old.stride())
    outputs = [traced_version(x) for x in outputs]
    return prune(recorder.tape, outputs), outputs


def _takes_any_strides(op: Op) -> bool:
    is_pointwise = torch.Tag.pointwise in op.tags or op is aten._to_copy.default
    return op.namespace == "aten" and (is_pointwise or bool(_TAKES_ANY_STRIDES.match(op.name())))

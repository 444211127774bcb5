"""Adds the function's backward pass to its trace: from the outputs' cotangents to the inputs' gradients."""

import math
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from funcpar._torch.interception import has_outside_autograd
from funcpar._torch.tracing import from_functional, make_fake, to_functional, version
from funcpar.capture.inputs import Input, Inputs, LiftBelow
from funcpar.capture.tape import Record
from funcpar.errors import CaptureError

Edge = tuple[Node, int]


class Pullback(NamedTuple):
    """A program's last inputs are the cotangents of `seeds`, and its last outputs the gradients of `wrt`."""

    seeds: tuple[int, ...] = ()
    """Positions among the outputs."""
    wrt: tuple[int, ...] = ()
    """Positions among the inputs."""
    needed: tuple[frozenset[int], ...] = ()
    """Backward is only right if one seed of each set has a cotangent: below them, a custom backward returns
    a gradient that no cotangent goes into."""


class TracedPullback(NamedTuple):
    cotangents: dict[int, Tensor]
    """By the output's position."""
    gradients: list[tuple[Input, Tensor]]
    needed: tuple[frozenset[int], ...]
    records: list[Record]


def trace_pullback(inputs: Inputs, seeds: dict[int, Tensor]) -> TracedPullback:
    """Call it under the trace's recorder and functionalisation. The tensors that it returns are fake."""
    recorder, every = inputs.recorder, list(inputs.by_stand_in.values())
    differentiable = inputs.differentiable()
    outside = {(x.real.grad_fn, x.real.output_nr): x for x in differentiable if x.real.grad_fn}
    edges = _edges_behind(seeds.values(), outside)
    targets: list[tuple[Input, Any]] = [
        (x, GradientEdge(x.made_by, 0) if x.made_by else x.stand_in) for x in differentiable
    ]
    targets += [(x, x.real) for x in _slipped(inputs, edges, outside)]

    custom: list[tuple[Node, Tensor]] = []
    for node in {node for node, _ in edges if isinstance(node, BackwardCFunction)}:
        node.register_hook(lambda new, _, at=node: custom.extend((at, g) for g in new if g is not None))  # type: ignore[misc]

    cotangents = {
        at: make_fake(recorder, y.shape, _dense_strides(y), y.dtype, y.device) for at, y in seeds.items()
    }
    versions, summed = [version(x.stand_in) for x in every], dict[int, tuple[Input, Tensor]]()
    # As in a training loop, backward runs outside autocast.
    gpu = "cuda" if torch.cuda.is_available() else "cpu"
    with (
        recorder.watch() as records,
        torch.autocast("cpu", enabled=False),
        torch.autocast(gpu, enabled=False),
        LiftBelow(inputs),
    ):
        found = torch.autograd.grad(
            list(seeds.values()),
            [target for _, target in targets],
            [to_functional(fake, False, True) for fake in cotangents.values()],
            allow_unused=True,
        )
        for (x, _), gradient in zip(targets, found):
            if gradient is not None:
                summed[id(x)] = x, summed[id(x)][1] + gradient if id(x) in summed else gradient
        gradients = [(x, inputs.lift(gradient)) for x, gradient in summed.values()]
        custom = [(node, inputs.lift(gradient)) for node, gradient in custom]
    with recorder.watch() as more:
        gradients = [(x, from_functional(gradient)) for x, gradient in gradients]
        custom = [(node, from_functional(gradient)) for node, gradient in custom]
    versions += [0] * (len(inputs.by_stand_in) - len(every))
    if versions != [version(x.stand_in) for x in inputs.by_stand_in.values()]:
        raise CaptureError("A backward changes an input in place. Return that value as a gradient instead.")

    flowing = set(map(id, cotangents.values()))
    for record in records + more:
        flowing.update(map(id, record.results) if not flowing.isdisjoint(map(id, record.operands)) else ())
    needed = tuple(
        frozenset(at for at, y in seeds.items() if any(n is node for n, _ in _edges_behind([y], outside)))
        for node, gradient in custom
        if id(gradient) not in flowing
    )
    return TracedPullback(cotangents, gradients, needed, records + more)


def _dense_strides(y: Tensor) -> list[int]:
    """`y`'s order in memory, with neither gaps nor overlaps."""
    strides, step = [0] * y.ndim, 1
    for dim in sorted(reversed(range(y.ndim)), key=lambda dim: y.stride(dim) or math.inf):
        strides[dim], step = step, step * max(y.shape[dim], 1)
    return strides


def _edges_behind(outputs: Iterable[Tensor], ends: Container[Any]) -> list[Edge]:
    edges: list[Any] = list({(y.grad_fn, y.output_nr) for y in outputs if y.grad_fn})
    seen = set(edges)
    for edge in edges:
        for earlier in () if edge in ends else edge[0].next_functions:
            if earlier[0] is not None and earlier not in seen:
                seen.add(earlier)
                edges.append(earlier)
    return edges


def _slipped(inputs: Inputs, edges: Sequence[Edge], outside: dict[Any, Input]) -> list[Input]:
    """The closed-over tensors that autograd saw in place of their stand-ins, as it does those that go
    straight to an `autograd.Function` or to `vmap`."""
    leaves = [x for node, _ in edges if (x := getattr(node, "variable", None)) is not None]
    real = [x for x in leaves if not inputs.is_traced(x)]
    slipped = [outside[edge] for edge in edges if edge in outside]
    slipped += [inputs.hidden[id(x)] for x in real if id(x) in inputs.hidden]
    if any(id(x) not in inputs.hidden for x in real) or has_outside_autograd([x.real for x in slipped]):
        raise CaptureError(
            "A closed-over tensor goes straight to an autograd.Function or to vmap, where capture cannot "
            "follow its gradient. Pass it to the sharded function as an argument."
        )
    return slipped

"""`funcpar::constrain`: the identity, as a node that carries a spec through the graph."""

import json
from typing import Any

import torch
from torch import Tensor

from funcpar.core.spec import P, Strided, parts
from funcpar.ops.autograd import define, differentiable


def encode(spec: P) -> str:
    return json.dumps([[[[p.axis, p.outer, p.inner] for p in parts(entry)] for entry in spec], spec.free])


def decode(text: str) -> P:
    dims, free = json.loads(text)
    return P(*(tuple(Strided(*part) for part in entry) for entry in dims), free=free)


def _vmap(info: Any, in_dims: Any, x: Tensor, spec: str) -> tuple[Tensor, int]:
    """The spec describes one sample, so the mapped dimension joins it unsplit."""
    sample = decode(spec)
    return constrained(x.movedim(in_dims[0], 0), encode(P(None, *sample, free=sample.free))), 0


constrain_op = define(
    "constrain(Tensor x, str spec) -> Tensor", lambda x, spec: x.clone(), lambda x, spec: torch.empty_like(x)
)
constrained = differentiable(
    constrain_op,
    lambda x, spec: x,
    setup_context=lambda ctx, inputs, output: None,
    backward=lambda ctx, grad: (grad, None),
    jvp=lambda ctx, tangent, _: tangent.clone(),
    vmap=_vmap,
)

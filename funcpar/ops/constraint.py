"""Defines `funcpar::constrain`, the op that marks a tensor with a spec while a function is traced.

The op is the identity. PyTorch's dispatcher and an `ExportedProgram` take no Python objects, so its spec is
text. Reading the program into a graph replaces the op by a node whose `pin` is the spec itself.
"""

import json
from typing import Any

import torch
from torch import Tensor

from funcpar.core.spec import P, Strided, parts
from funcpar.ops.autograd import define, differentiable


def encode(spec: P) -> str:
    """Returns a spec as JSON. Plan files store this text, and graphs' fingerprints depend on it."""
    dims = []
    for entry in spec:
        dims.append([[part.axis, part.outer, part.inner] for part in parts(entry)])
    return json.dumps([dims, spec.free])


def decode(text: str) -> P:
    """Returns the spec that `encode` made this text from."""
    dims, free = json.loads(text)
    entries = [tuple(Strided(*part) for part in entry) for entry in dims]
    return P(*entries, free=free)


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

"""Pointwise ops. PyTorch's tag finds most; the table adds the untagged ones, and says which are linear."""

import math

import torch

from funcpar._torch.ops import Op, is_mutable
from funcpar.rules.notation import Call, Rule, Table, rows, term

aten = torch.ops.aten
EACH = "... -> ..."
POINTWISE = Rule(EACH)


def by_tag(op: Op) -> Rule | None:
    """Returns the pointwise rule if PyTorch tags the op as pointwise, and it is neither random nor in
    place."""
    tagged = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return POINTWISE if tagged and not is_mutable(op) else None


def _halves(call: Call) -> tuple[str, str]:
    """Returns the terms of a gated linear unit's input and output."""
    return term(call.self.ndim, {call.dim: "(2 n)"}), term(call.self.ndim, {call.dim: "n"})


def _linear_if_finite_scale(call: Call) -> list[str]:
    """Returns the parameters in which a product or quotient is linear: `self`, if `other` is a safe number.

    A scale that may be infinite would turn partial sums of both signs into NaN, where the whole is infinite.
    So `other` must be a Python number that is finite and not zero.
    """
    return ["self"] if isinstance(call.other, int | float) and 0 < abs(call.other) < math.inf else []


TABLE: Table = {
    **rows(Rule(EACH, linear=["self other"]), aten.add.Tensor, aten.sub.Tensor),
    **rows(
        Rule(EACH, linear=_linear_if_finite_scale),
        aten.mul.Tensor,
        aten.mul.Scalar,
        aten.div.Tensor,
        aten.div.Scalar,
    ),
    **rows(
        Rule(EACH, linear=["self"]),
        aten.neg.default,
        aten.clone.default,
        aten._to_copy.default,
        aten.lift_fresh_copy.default,
    ),
    **rows(
        POINTWISE,
        aten._conj_physical.default,
        aten._dirichlet_grad.default,
        aten._prelu_kernel.default,
        aten._prelu_kernel_backward.default,
        aten._standard_gamma_grad.default,
        aten.complex.default,
        aten.elu_backward.default,
        aten.floor_divide.default,
        aten.floor_divide.Scalar,
        aten.hardshrink_backward.default,
        aten.hardsigmoid_backward.default,
        aten.hardswish.default,
        aten.hardswish_backward.default,
        aten.hardtanh_backward.default,
        aten.isin.Tensor_Scalar,
        aten.leaky_relu.default,
        aten.leaky_relu_backward.default,
        aten.masked_fill.Tensor,
        aten.mish_backward.default,
        aten.polar.default,
        aten.rsub.Tensor,
        aten.softplus_backward.default,
        aten.softshrink_backward.default,
    ),
    # On CUDA the buffer is empty.
    aten.log_sigmoid_forward.default: Rule(
        lambda call: EACH if call.results[1] == call.out else f"{EACH}, ?"
    ),
    aten.log_sigmoid_backward.default: Rule(
        lambda call: EACH if call.buffer == call.self else "..., ..., ? -> ..."
    ),
    **rows(Rule("..., ? -> ..."), aten.bucketize.Tensor, aten.isin.Tensor_Tensor),
    aten.glu.default: Rule(lambda call: "{} -> {}".format(*_halves(call)), flops=3),
    aten.glu_backward.default: Rule(lambda call: "{1}, {0} -> {0}".format(*_halves(call)), flops=4),
    **rows(Rule(EACH, whole=["...0", "...1"], linear=["self"]), aten.tril.default, aten.triu.default),
}

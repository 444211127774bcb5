"""Keeps a function's arithmetic as expressions of ATen ops, for patterns to look back through.

One computation has many spellings, such as `x * x`, `x ** 2` and `x.square()`, but they record few distinct
ops. So a pattern that spans many calls waits for the last, and reads the expression of its result.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcpar._torch.ops import Op, argument_values
from funcpar._torch.tracing import FunctionalTensor, last_value_of, unobserved, untransformed
from funcpar.capture.tape import Record
from funcpar.core.nested import leaves, map_tensors
from funcpar.ops.operands import DTYPES

aten = torch.ops.aten

CAST = aten._to_copy.default
RESHAPES = frozenset({aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim})
COPIES = frozenset({aten.alias.default, aten.clone.default})
SPLITS = frozenset({aten.split.Tensor, aten.split_with_sizes.default})
MULTIPLY = frozenset({aten.mul.Tensor, aten.mul.Scalar})
DIVIDE = frozenset({aten.div.Tensor, aten.div.Scalar})
ADD = frozenset({aten.add.Tensor, aten.add.Scalar})
_FOLLOWED_OPS = frozenset(
    {
        *(CAST, *RESHAPES, *COPIES, *SPLITS, *MULTIPLY, *DIVIDE, *ADD),
        *(aten.sub.Tensor, aten.neg.default, aten.reciprocal.default, aten.pow.Tensor_Scalar),
        *(aten.sqrt.default, aten.rsqrt.default, aten.mean.dim, aten.sum.dim_IntList),
        *(aten.tanh.default, aten.erf.default, aten.sigmoid.default, aten.silu.default, aten.gelu.default),
        *(aten.relu.default, aten.clamp.default),
        *(aten.slice.Tensor, aten.select.int, aten.unbind.int, aten.cat.default, aten.stack.default),
        *(aten.view_as_complex.default, aten.view_as_real.default, aten._log_softmax.default),
        aten.detach.default,  # Autograd saves an op's result with this. No pattern looks behind it.
    }
)
"""A call that records any other op gives tensors of which nothing is known."""


@dataclass(eq=False)
class Value:
    """A tensor in an expression."""

    fake: Tensor
    """The tape's value, which tells the shape, strides, dtype and device."""
    tensor: Tensor | None = None
    """The tensor that the function holds. A value within a call has none."""
    record: Record | None = None
    arguments: Sequence[Any] = ()
    """The op's arguments in the order of its schema, with a `Value` for each tensor."""
    position: int = 0
    """Which of the op's results this is."""
    is_intact: Callable[[], bool] = lambda: False
    """Says whether doing the op again now would give the same value, with the same gradients."""
    replaced_by: Sequence[Record] = ()
    """If `tensor` is a fused op's result in place of the op's, the records of that."""

    @property
    def op(self) -> Op | None:
        """The op that made the value, or None if a pattern may not look behind it."""
        return self.record.op if self.record and self.is_intact() else None

    @property
    def held(self) -> Tensor:
        """The tensor that the function holds, for a value that is an operand of a `Replacement`."""
        assert self.tensor is not None
        return self.tensor

    @property
    def operands(self) -> list["Value"]:
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, Value)]

    @property
    def is_cast(self) -> bool:
        """Whether it is another value in another of the fused ops' dtypes, and differs in nothing else."""
        if self.op is not CAST:
            return False
        source = self.arguments[0].fake
        return source.dtype in DTYPES and self.fake.dtype in DTYPES and source.device == self.fake.device

    @property
    def is_widening(self) -> bool:
        """Whether it is a cast that changes no value."""
        return (
            self.is_cast
            and torch.promote_types(self.arguments[0].fake.dtype, self.fake.dtype) == self.fake.dtype
        )

    def rounds_more_than(self, *others: "Value") -> bool:
        """Says whether it is a cast to a dtype that is coarser than those of all the others."""
        if not self.is_cast or self.is_widening:
            return False
        return all(torch.finfo(self.fake.dtype).eps > torch.finfo(other.fake.dtype).eps for other in others)

    def before_widening(self) -> list["Value"]:
        """Returns the value and those of which it is a wider copy, the narrowest first. A fused op can take
        any of them, if the function holds it."""
        narrower = self.arguments[0].before_widening() if self.is_widening else []
        return [*narrower, self]

    @property
    def narrowest(self) -> "Value":
        return self.before_widening()[0]

    def back_to(self, ends: Collection["Value"]) -> Iterator["Value"]:
        """Yields the value, and all that it was computed from since `ends`."""
        seen, pending = {*ends}, [self]
        while pending:
            value = pending.pop()
            if value not in seen:
                seen.add(value)
                pending += value.operands
                yield value


class Replacement(NamedTuple):
    """A way to compute an expression with a fused op."""

    compute: Callable[[], Tensor]
    operands: Sequence[Value]
    """The values at which the expression ends, the activation first. The function must hold them all."""
    saved: Sequence[Value] = ()
    """Those of them that the fused op keeps for backward."""


def number_and_value(arguments: Sequence[Any]) -> tuple[float, Value] | None:
    """Returns the Python number and the value among an op's first two arguments, if it has one of each."""
    for number, value in (arguments[:2], arguments[1::-1]):
        if type(number) in (int, float) and isinstance(value, Value):
            return number, value
    return None


def is_last_dim(dim: int, value: Value) -> bool:
    return dim in (-1, value.fake.ndim - 1)


class Expressions:
    """The expression of each tensor of one trace."""

    def __init__(self) -> None:
        self._values: dict[int, Value] = {}
        """By the `id` of the function's tensor, which the value keeps alive."""

    def value_of(self, tensor: Tensor) -> Value | None:
        """Returns the tensor's expression, or None for one that `vmap` has given another dimension."""
        traced = untransformed(tensor)
        if not isinstance(traced, FunctionalTensor):
            return None
        with unobserved():
            fake = last_value_of(traced)
            if fake.ndim != tensor.ndim:
                return None
        value = self._values.get(id(tensor))
        if value is None or value.fake is not fake:  # It is new, or has been changed in place.
            value = self._values[id(tensor)] = Value(fake, tensor)
        return value

    @staticmethod
    def can_follow(records: Sequence[Record]) -> bool:
        return bool(records) and all(record.op in _FOLLOWED_OPS for record in records)

    def add(
        self,
        records: Sequence[Record],
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        is_intact: Callable[[], bool],
    ) -> None:
        """Notes a torch call that has recorded these ops."""
        known = [self.value_of(tensor) for tensor in operands]
        by_fake = {id(value.fake): value for value in known if value}
        # Two operands may share a value, and yet differ in their gradients.
        if None in known or len(by_fake) != len(set(map(id, operands))):
            return
        for record in records:
            values = argument_values(record.op, record.args, record.kwargs)
            arguments = map_tensors(lambda fake: by_fake.get(id(fake)) or Value(fake), values)
            for position, fake in enumerate(record.results):
                by_fake[id(fake)] = Value(fake, None, record, arguments, position, is_intact)
        for tensor in results:
            plain = self.value_of(tensor)
            if plain and (value := by_fake.get(id(plain.fake))) and value.tensor is None:
                value.tensor = tensor
                self._values[id(tensor)] = value

    def add_fused(
        self, tensor: Tensor, like: Value, records: Sequence[Record], is_intact: Callable[[], bool]
    ) -> None:
        """Gives a fused op's result the expression that it stands for, so that a longer pattern can go on."""
        value = self.value_of(tensor)
        assert value
        value.record, value.arguments, value.position = like.record, like.arguments, like.position
        value.is_intact, value.replaced_by = lambda: is_intact() and like.is_intact(), records

"""Calls Inductor directly. Dynamo would trace again what is already a graph, and guard every call."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from funcpar._torch.tracing import FakeTensorMode, make_fake


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hides all dispatch modes, so that tensors made in the block have data even during a trace."""
    with _disable_current_modes():
        yield


class SymbolicOperand(NamedTuple):
    """Describes a tensor whose sizes and strides may be symbolic."""

    shape: Sequence[Any]
    strides: Sequence[Any]
    dtype: torch.dtype
    device: torch.device


def compile_boxed(
    function: Callable[..., Any], operands: list[Any], symbols: Any = None
) -> Callable[[list[Any]], Any]:
    """Compiles the function for tensors like `operands`. The result takes a list of them, and empties it.

    With a trace's `Symbols`, the operands are `SymbolicOperand`s and numbers.
    """
    from torch._dynamo.utils import GmWrapper
    from torch._inductor.compile_fx import compile_fx  # takes seconds
    from torch.fx.experimental.proxy_tensor import make_fx

    context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if symbols is None:
        examples = [operand.detach() for operand in operands]  # These are distinct even if one repeats.
    else:
        mode = FakeTensorMode(shape_env=symbols, allow_non_fake_inputs=True, static_shapes=True)
        examples = [make_fake(mode, *x) if isinstance(x, SymbolicOperand) else x for x in operands]
        context = torch._guards.tracing(torch._guards.TracingContext(mode))
    with context:
        kind: Any = "fake" if symbols is None else "symbolic"
        traced = make_fx(lambda *args: function(*args), tracing_mode=kind, _allow_non_fake_inputs=True)(
            *examples
        )
        *body, output = traced.graph.nodes
        fakes = [node.meta.get("val") for node in (*body[: len(operands)], *output.args[0])]
        for node in traced.graph.nodes:
            node.meta.pop("val", None)  # they may belong to another fake mode than the compiler's
        # Only for this wrapper does the compiled code take its operands in a list, and free them as it goes.
        code: Any = compile_fx(GmWrapper(traced, lambda flat: flat), examples)  # type: ignore[arg-type]
    must_copy: list[int] | None = None

    def run(box: list[Tensor]) -> list[Tensor]:
        # Inductor drops ops such as `x * 1` and `clone`, but the program may overwrite their results. The
        # first call finds which results need a copy.
        nonlocal must_copy
        if must_copy is None:
            first_operands = list(box)
            results = list(code(box))
            must_copy = _newly_aliased([*first_operands, *results], fakes, len(first_operands))
        else:
            results = list(code(box))
        for index in must_copy:
            results[index] = results[index].clone()
        return results

    return run


def _newly_aliased(tensors: list[Any], fakes: list[Any], operand_count: int) -> list[int]:
    """Returns the indices of the results that share memory with an earlier tensor, where their fake tensors
    do not. Both lists hold the operands and then the results."""
    fake_storages_by_real: dict[int, set[int]] = defaultdict(set)
    aliased = []
    for index, (tensor, fake) in enumerate(zip(tensors, fakes, strict=True)):
        if not isinstance(tensor, Tensor):
            continue
        earlier = fake_storages_by_real[tensor.untyped_storage()._cdata]
        fake_storage = fake.untyped_storage()._cdata
        if index >= operand_count and earlier and fake_storage not in earlier:
            aliased.append(index - operand_count)
        else:
            earlier.add(fake_storage)
    return aliased

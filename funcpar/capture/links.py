"""Finds how a function's results are tied to each other and to its inputs, which a program cannot express.

A program returns separate tensors from one autograd node. In eager PyTorch a result may be a view of another,
and the gradient of one includes the shares of those that were computed from it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from funcpar._torch.interception import has_gradient_hooks
from funcpar._torch.tracing import memory_of, view_base


class Alias(NamedTuple):
    """A result that shows the memory of its base, which is an input or a result."""

    base: int
    is_of_input: bool
    is_base: bool
    """Whether it is the very same tensor."""
    is_detached: bool
    base_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """From the base's."""
    is_repeat: bool = False
    """Whether it is an earlier result, which the function returns again."""


class Links(NamedTuple):
    """Results go by their positions."""

    aliases: Mapping[int, Alias]
    """A base that is listed here itself is a view too, of a tensor that the function does not return."""
    feeders: Mapping[int, tuple[int, ...]]
    """For each result that takes a gradient, the others that its gradient flows through. One on which the
    function has put a hook is among its own."""
    retained: tuple[int, ...]
    """The results on which the function calls `retain_grad`."""

    @property
    def has_view_of_input(self) -> bool:
        """If so, they hold only for inputs with the traced strides."""
        return any(alias.is_of_input and not alias.is_base for alias in self.aliases.values())

    def in_program(self, positions: Mapping[int, int], has_backward: bool) -> "Links":
        """With each input's position among a call's inputs, in place of the key that `find_links` had."""
        aliases = {
            at: alias._replace(base=positions[alias.base]) if alias.is_of_input else alias
            for at, alias in self.aliases.items()
        }
        return Links(aliases, self.feeders if has_backward else {}, self.retained)


def find_links(results: Sequence[Tensor], inputs: Mapping[int, Tensor], has_hooks: bool) -> Links:
    """Takes traced tensors. If the function `has_hooks`, a view's gradient must go through the program."""
    first: dict[int, int] = {}
    aliases = {
        at: _alias(x, x, first[id(x)], is_of_input=False)._replace(is_repeat=True)
        for at, x in enumerate(results)
        if first.setdefault(id(x), at) != at
    }
    distinct = {at: results[at] for at in first.values()}
    sharing: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for at, x in distinct.items():
        if x.numel():
            sharing[memory_of(x)][at] = x
    by_memory = {memory_of(x): (key, x) for key, x in inputs.items()}

    for memory, group in sharing.items():
        if not (found := by_memory.get(memory) or _widest(group)):
            continue
        (number, base), is_of_input = found, memory in by_memory
        for at, x in group.items():
            is_root = x is base and not is_of_input and view_base(x) is None
            if not is_root and _can_be_remade(x, base, is_of_input, has_hooks):
                aliases[at] = _alias(x, base, number, is_of_input)

    retained = tuple(at for at, x in distinct.items() if x.retains_grad)
    feeders = _feeders({at: x for at, x in distinct.items() if x.requires_grad})
    for at, x in distinct.items():
        if has_gradient_hooks(x):
            feeders[at] = (*feeders.get(at, ()), at)
    return Links(aliases, feeders, retained)


def _alias(x: Tensor, base: Tensor, number: int, is_of_input: bool) -> Alias:
    is_base = x is base and (is_of_input or view_base(x) is None)
    offset = int(x.storage_offset() - base.storage_offset())
    return Alias(
        number, is_of_input, is_base, not x.requires_grad, base.stride(), x.shape, x.stride(), offset
    )


def _widest(group: dict[int, Tensor]) -> tuple[int, Tensor] | None:
    """Among several results in the same memory, one that shows all that the others do."""

    def end(x: Tensor) -> int:
        return int(x.storage_offset()) + sum((n - 1) * step for n, step in zip(x.shape, x.stride())) + 1

    if len(group) < 2:
        return None
    start, stop = min(int(x.storage_offset()) for x in group.values()), max(map(end, group.values()))
    covering = [
        (at, x)
        for at, x in group.items()
        if (x.storage_offset(), end(x), x.numel()) == (start, stop, stop - start) and 0 not in x.stride()
    ]
    return min(
        covering, key=lambda pair: (not pair[1].requires_grad, view_base(pair[1]) is not None), default=None
    )


def _can_be_remade(x: Tensor, base: Tensor, is_of_input: bool, has_hooks: bool) -> bool:
    """Whether a view of the base would have the same values as `x`, and pass on the same gradient."""
    if (x.dtype, x.is_conj(), x.is_neg()) != (base.dtype, base.is_conj(), base.is_neg()):
        return False
    if not x.requires_grad:
        return True
    if has_hooks:
        return False
    root = base if is_of_input or view_base(base) is None else view_base(base)
    return base.requires_grad and _is_plain_view(x, root) and _is_plain_view(base, root)


def _is_plain_view(x: Tensor, root: Tensor | None) -> bool:
    """An `autograd.Function` may return a view too, as one that reverses gradients does."""
    if x is root:
        return True
    node = x.grad_fn
    if node is None or root is None or view_base(x) is not root:
        return False
    while node is not None and node is not root.grad_fn and len(node.next_functions) == 1:
        if isinstance(node, BackwardCFunction):
            return False
        node = node.next_functions[0][0]
    return True


def _feeders(results: dict[int, Tensor]) -> dict[int, tuple[int, ...]]:
    if len(results) < 2:
        return {}
    # Sets of results are bits of an integer, so one pass over autograd's graph serves any number of them.
    at_edge: dict[tuple[Node | None, int], int] = {
        (x.grad_fn, x.output_nr): 1 << at for at, x in results.items() if x.grad_fn
    }
    at_leaf = {id(x): 1 << at for at, x in results.items() if x.grad_fn is None}
    behind: dict[Node | None, int] = {None: 0}
    for node in _earliest_first(x.grad_fn for x in results.values()):
        behind[node] = at_leaf.get(id(getattr(node, "variable", None)), 0)
        for edge in node.next_functions:
            behind[node] |= behind[edge[0]] | at_edge.get(edge, 0)
    return {at: _members(behind[x.grad_fn]) for at, x in results.items()}


def _members(bits: int) -> tuple[int, ...]:
    return tuple(at for at in range(bits.bit_length()) if bits >> at & 1)


def _earliest_first(last: Iterable[Node | None]) -> list[Node]:
    """The nodes behind these, each after all that it leads to."""
    order: dict[Node, None] = {}
    stack = [node for node in last if node is not None]
    while stack:
        earlier = [node for node, _ in stack[-1].next_functions if node is not None and node not in order]
        if earlier:
            stack += earlier
        else:
            order[stack.pop()] = None
    return list(order)

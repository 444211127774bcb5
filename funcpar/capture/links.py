"""Finds how a function's results are tied to each other and to its inputs, which a program cannot express.

A program returns separate tensors from one autograd node. In eager PyTorch a result may be a view of another,
and the gradient of one includes the shares of those that were computed from it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from funcpar._torch.interception import has_gradient_hooks
from funcpar._torch.sizes import template_of
from funcpar._torch.tracing import memory_of, view_base
from funcpar.core.layout import memory_span
from funcpar.core.symbols import SymbolValues


class Alias(NamedTuple):
    """Describes a result that shares memory with a base, which is an input or another result. Its
    sizes are templates."""

    base: int
    """The base's position, among the inputs if `is_of_input`, and otherwise among the results."""
    is_of_input: bool
    is_base: bool
    """Whether the result is the very same tensor as the base."""
    is_detached: bool
    base_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """How many elements after the base's first the result starts."""
    is_repeat: bool = False
    """Whether it is an earlier result, which the function returns again."""


class Links(NamedTuple):
    """The ties between a function's results. Each result is given by its position."""

    aliases: Mapping[int, Alias]
    """The results that share memory. One that is its own base is a view of a tensor that is not returned."""
    feeders: Mapping[int, tuple[int, ...]]
    """For each result that takes a gradient, the other results that it was computed from. A result on which
    the function has put a hook also lists itself."""
    retained: tuple[int, ...]
    """The results on which the function calls `retain_grad`."""

    @property
    def has_view_of_input(self) -> bool:
        """Whether a result is a view of an input, so that the links hold only for the traced strides."""
        return any(alias.is_of_input and not alias.is_base for alias in self.aliases.values())

    def at(self, sizes: SymbolValues) -> "Links":
        """Returns the links in a call with these values for the symbolic sizes."""
        aliases = {}
        for position, alias in self.aliases.items():
            base_strides, shape, strides = sizes.fill((alias.base_strides, alias.shape, alias.strides))
            aliases[position] = alias._replace(
                base_strides=base_strides, shape=shape, strides=strides, offset=sizes.fill(alias.offset)
            )
        return self._replace(aliases=aliases)

    def in_program(self, positions: Mapping[int, int], has_backward: bool) -> "Links":
        """Replaces the keys by which `find_links` knew the inputs with their `positions` among a call's."""
        aliases = dict(self.aliases)
        for position, alias in self.aliases.items():
            if alias.is_of_input:
                aliases[position] = alias._replace(base=positions[alias.base])
        return Links(aliases, self.feeders if has_backward else {}, self.retained)


class _AliasBase(NamedTuple):
    """An input or a result of which other results may be views."""

    tensor: Tensor
    key: int
    """An input's key, or a result's position."""
    is_input: bool


def find_links(results: Sequence[Tensor], inputs: Mapping[int, Tensor], has_hooks: bool) -> Links:
    """Finds the links between traced results, and to the stand-ins in `inputs`, whose keys may be any.

    If the function `has_hooks` on any tensor, a view's gradient must go through the program.
    """
    aliases: dict[int, Alias] = {}
    distinct: dict[int, Tensor] = {}
    first_positions: dict[int, int] = {}
    for position, result in enumerate(results):
        if id(result) in first_positions:
            earlier = _AliasBase(result, first_positions[id(result)], is_input=False)
            aliases[position] = _alias(result, earlier)._replace(is_repeat=True)
        else:
            first_positions[id(result)] = position
            distinct[position] = result
    aliases.update(_views(distinct, inputs, has_hooks))

    feeders = _feeders({position: result for position, result in distinct.items() if result.requires_grad})
    for position, result in distinct.items():
        if has_gradient_hooks(result):
            feeders[position] = (*feeders.get(position, ()), position)
    retained = tuple(position for position, result in distinct.items() if result.retains_grad)
    return Links(aliases, feeders, retained)


def _views(results: dict[int, Tensor], inputs: Mapping[int, Tensor], has_hooks: bool) -> dict[int, Alias]:
    """Returns the results that a call can make again as views of an input or of another result."""
    results_by_memory: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for position, result in results.items():
        if result.numel():
            results_by_memory[memory_of(result)][position] = result
    inputs_by_memory = {memory_of(input): _AliasBase(input, key, True) for key, input in inputs.items()}

    views = {}
    for memory, group in results_by_memory.items():
        base = inputs_by_memory.get(memory) or _covering_result(group)
        if base is None:
            continue
        for position, result in group.items():
            owns_memory = result is base.tensor and not base.is_input and view_base(result) is None
            if not owns_memory and _can_be_remade(result, base, has_hooks):
                views[position] = _alias(result, base)
    return views


def _alias(result: Tensor, base: _AliasBase) -> Alias:
    return Alias(
        base=base.key,
        is_of_input=base.is_input,
        is_base=result is base.tensor and (base.is_input or view_base(result) is None),
        is_detached=not result.requires_grad,
        base_strides=template_of(base.tensor.stride()),
        shape=template_of(result.shape),
        strides=template_of(result.stride()),
        offset=template_of(result.storage_offset() - base.tensor.storage_offset()),
    )


def _covering_result(group: dict[int, Tensor]) -> _AliasBase | None:
    """Returns one of several results in the same memory that holds every element that the others do."""
    if len(group) < 2:
        return None
    start = min(result.storage_offset() for result in group.values())
    stop = max(_end_in_memory(result) for result in group.values())
    covering = []
    for position, result in group.items():
        spans_all = result.storage_offset() == start and _end_in_memory(result) == stop
        if spans_all and result.numel() == stop - start and 0 not in result.stride():
            covering.append(_AliasBase(result, position, is_input=False))

    def drawbacks(base: _AliasBase) -> tuple[bool, bool]:
        return not base.tensor.requires_grad, view_base(base.tensor) is not None

    return min(covering, key=drawbacks, default=None)


def _end_in_memory(tensor: Tensor) -> int:
    """Returns the offset just past the tensor's last element."""
    return cast(int, tensor.storage_offset()) + memory_span(tensor)


def _can_be_remade(result: Tensor, base: _AliasBase, has_hooks: bool) -> bool:
    """Returns whether a view of the base would have the result's values, and pass on the same gradient."""
    tensor = base.tensor
    if (result.dtype, result.is_conj(), result.is_neg()) != (tensor.dtype, tensor.is_conj(), tensor.is_neg()):
        return False
    if not result.requires_grad:
        return True
    if has_hooks or not tensor.requires_grad:
        return False
    root = tensor if base.is_input or view_base(tensor) is None else view_base(tensor)
    return _is_plain_view(result, root) and _is_plain_view(tensor, root)


def _is_plain_view(view: Tensor, root: Tensor | None) -> bool:
    """Returns whether `view` comes from `root` by PyTorch's view ops alone. An `autograd.Function` may return
    a view too, as one that reverses gradients does."""
    if view is root:
        return True
    node = view.grad_fn
    if node is None or root is None or view_base(view) is not root:
        return False
    while node is not None and node is not root.grad_fn and len(node.next_functions) == 1:
        if isinstance(node, BackwardCFunction):
            return False
        node, _ = node.next_functions[0]
    return True


def _feeders(results: dict[int, Tensor]) -> dict[int, tuple[int, ...]]:
    """Returns, for each result, the positions of the others that it was computed from."""
    if len(results) < 2:
        return {}
    # A set of results is the bits of an integer, so one pass over autograd's graph serves any number.
    bit_of_edge: dict[tuple[Node | None, int], int] = {}
    bit_of_leaf: dict[int, int] = {}
    for position, result in results.items():
        if result.grad_fn is None:
            bit_of_leaf[id(result)] = 1 << position
        else:
            bit_of_edge[result.grad_fn, result.output_nr] = 1 << position

    results_behind: dict[Node | None, int] = {None: 0}
    for node in _in_forward_order(result.grad_fn for result in results.values()):
        bits = bit_of_leaf.get(id(getattr(node, "variable", None)), 0)
        for earlier, output_number in node.next_functions:
            bits |= results_behind[earlier] | bit_of_edge.get((earlier, output_number), 0)
        results_behind[node] = bits
    return {position: _set_bits(results_behind[result.grad_fn]) for position, result in results.items()}


def _set_bits(bits: int) -> tuple[int, ...]:
    return tuple(position for position in range(bits.bit_length()) if bits & (1 << position))


def _in_forward_order(last_nodes: Iterable[Node | None]) -> list[Node]:
    """Returns these autograd nodes and all behind them, each after the nodes that it sends gradients to."""
    order: dict[Node, None] = {}
    stack = [node for node in last_nodes if node is not None]
    while stack:
        earlier = [node for node, _ in stack[-1].next_functions if node is not None and node not in order]
        if earlier:
            stack += earlier
        else:
            order[stack.pop()] = None
    return list(order)

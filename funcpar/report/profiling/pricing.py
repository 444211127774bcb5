"""Prices each observed op by its rule, and charges each backward op to its forward op."""

import bisect
import dataclasses
import functools
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn

from funcpar._torch.ops import is_mutable
from funcpar._torch.profiling import ACCUMULATES
from funcpar.capture.rewrites import REWRITES
from funcpar.core.hardware import PRESETS
from funcpar.core.meta import Meta
from funcpar.ir.graph import is_view
from funcpar.ir.liveness import Access, find_liveness
from funcpar.report.profiling.observe import ObservedCall, ObservedOp
from funcpar.report.profiling.op_costs import MemoryRole, ProfiledOp, Storage
from funcpar.rules import conventions
from funcpar.rules.interpreter import expand, work
from funcpar.rules.notation import Call
from funcpar.rules.tables import bind_call

_ONE_DEVICE = (1,)


def price_ops(call: ObservedCall) -> list[ProfiledOp]:
    """Returns the cost of each forward op that costs anything, in order."""
    return _Pricer(call).costs()


class _Price(NamedTuple):
    """The work of one op on one device."""

    flops: float
    is_view: bool = False
    has_rule: bool = True


def _price(call: Call) -> _Price:
    """Prices a call by the customary count if there is one, and otherwise by its sharding rule."""
    if call.op in conventions.FLOPS:
        return _Price(conventions.FLOPS[call.op](call))
    bound = bind_call(call)
    if is_view(bound) and not is_mutable(call.op):  # An in-place op shares memory too, but does work.
        return _Price(0, is_view=True)
    [strategy] = expand(bound, _ONE_DEVICE)
    flops = work(bound, strategy, _ONE_DEVICE, PRESETS["cpu"]).flops
    return _Price(flops, has_rule=bound.rule is not None or call.op in REWRITES)


class _Pricer:
    """Works out the costs of one observed call."""

    def __init__(self, call: ObservedCall) -> None:
        self._call = call
        self._price = functools.cache(_price)
        self._storages: dict[int, Storage] = {}
        """Each tensor's memory, by the tensor's `id`. A view has that of the tensor it was taken from."""
        self._backward_ops: dict[int, list[ObservedOp]] = defaultdict(list)
        """The ops that each autograd node has run, by the node's number."""
        for op in call.ops:
            if op.is_backward and op.autograd_node != ACCUMULATES:
                self._backward_ops[op.autograd_node].append(op)

    def costs(self) -> list[ProfiledOp]:
        self._share_storage_with_views()
        self._assign_roles()
        forward = [op for op in self._call.ops if not op.is_backward and not self._updates_counter(op)]
        costs = [self._forward_cost(number, op) for number, op in enumerate(forward)]
        self._mark_results()
        if forward:
            self._charge_backward(forward, costs)
        for op, cost in zip(forward, costs):
            cost.gradients = [self._storage(operand) for operand in self._differentiated_operands(op)]
        return [cost for cost in costs if cost.writes or cost.flops or cost.backward_flops]

    def _storage(self, tensor: Tensor) -> Storage:
        if id(tensor) not in self._storages:
            self._storages[id(tensor)] = Storage(Meta.of(tensor))
        return self._storages[id(tensor)]

    def _is_view(self, op: ObservedOp) -> bool:
        return self._price(op.call).is_view

    def _share_storage_with_views(self) -> None:
        """Gives each tensor the storage of the tensor that `ir/liveness.py` finds to own its memory."""
        ops = self._call.ops
        tensors = list({id(tensor): tensor for op in ops for tensor in op.operands + op.results}.values())
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        accesses = []
        for op in ops:
            reads = [numbers[id(operand)] for operand in op.operands]
            writes = [numbers[id(result)] for result in op.results]
            accesses.append(Access(reads, writes, is_view=self._is_view(op) and bool(reads)))
        for tensor, owner in zip(tensors, find_liveness(accesses, len(tensors)).owner):
            self._storages[id(tensor)] = self._storage(tensors[owner])

    def _assign_roles(self) -> None:
        """Tells the storages of parameters and of buffers from those of activations."""
        call = self._call
        for input in call.arguments:
            if isinstance(input.real, nn.Parameter):
                self._storage(input.stand_in).role = MemoryRole.PARAMETER
        for input in call.closed_over:
            is_trained = isinstance(input.real, nn.Parameter) or input.real.requires_grad
            self._storage(input.stand_in).role = MemoryRole.PARAMETER if is_trained else MemoryRole.BUFFER
        for tensor in call.parameters:
            self._storage(tensor).role = MemoryRole.PARAMETER
        for tensor in call.buffers:
            self._storage(tensor).role = MemoryRole.BUFFER

    def _updates_counter(self, op: ObservedOp) -> bool:
        """Recognises ops such as batch norm's `num_batches_tracked += 1`, which a profile leaves out."""
        if any(tensor.ndim > 0 or tensor.is_floating_point() for tensor in op.operands + op.results):
            return False
        return any(self._storage(operand).role is MemoryRole.BUFFER for operand in op.operands)

    def _forward_cost(self, number: int, op: ObservedOp) -> ProfiledOp:
        price = self._price(op.call)
        cost = ProfiledOp(number, op.op, op.modules, price.flops)
        if price.is_view:
            return cost
        cost.reads = [self._storage(operand) for operand in op.operands]
        written = [self._storage(result) for result in op.results]
        for storage in cost.reads:
            storage.readers.append(number)
        for storage in written:
            if storage not in cost.reads:  # Otherwise the op works in place.
                storage.made_by = number
        for position in conventions.STATISTICS.get(op.op, ()):
            statistic = written[position]
            statistic.is_statistic = True
            if op.op in conventions.PER_CHANNEL:  # In evaluation, PyTorch returns these empty.
                statistic.meta = dataclasses.replace(statistic.meta, shape=op.call.input.shape[1:2])
        cost.writes = [storage for storage in written if storage.meta.numel]
        if not price.has_rule:
            cost.without_rule.add(op.call.op)
        return cost

    def _mark_results(self) -> None:
        for result in self._call.results:
            self._storage(result).is_returned = True
        # A linear layer makes a matrix and returns a view of it, whose shape is the one that users know. The
        # first module to return a storage decides.
        for result in reversed([*self._call.module_results, *self._call.results]):
            storage = self._storage(result)
            if storage.made_by is not None and storage.meta.numel == result.numel():
                storage.meta = Meta.of(result)

    def _charge_backward(self, forward: list[ObservedOp], costs: list[ProfiledOp]) -> None:
        """Adds the work and the memory of each backward op to the cost of its forward op."""
        working_ops = []
        for ops in self._backward_ops.values():
            working_ops += [op for op in ops if not self._is_view(op)]
        reading_nodes: dict[Storage, set[int]] = defaultdict(set)
        for op in working_ops:
            for operand in op.operands:
                reading_nodes[self._storage(operand)].add(op.autograd_node)
        inputs = {self._storage(input.stand_in) for input in self._call.arguments + self._call.closed_over}
        forward_nodes = [op.autograd_node for op in forward]

        for op in working_ops:
            cost, price = costs[_forward_position(op.autograd_node, forward_nodes)], self._price(op.call)
            if conventions.is_counted(op.op, cost.op):
                cost.backward_flops += price.flops
            if not price.has_rule:
                cost.without_rule.add(op.call.op)
            for storage in map(self._storage, op.operands):
                if storage.made_by is not None or storage in inputs:
                    cost.saved.append(storage)
            if is_mutable(op.op):
                continue
            for storage in map(self._storage, op.results):
                if reading_nodes[storage] == {op.autograd_node} and not storage.is_returned:
                    cost.scratch.append(storage)

    def _differentiated_operands(self, op: ObservedOp) -> list[Tensor]:
        """Returns the operands of a forward op to which backward gives a gradient."""
        call = self._call
        nodes_run = self._backward_ops if call.ran_own_backward else call.nodes_in_added_backward
        if op.autograd_node not in nodes_run or self._is_view(op):
            return []
        operands = list(op.requiring_grad)
        if op.op in conventions.PER_CHANNEL:  # By convention, batch norm's input always gets one.
            operands.append(op.operands[0])
        if call.ran_own_backward:
            # Under `torch.func` no operand says that it needs a gradient, but backward makes one of its size.
            backward = self._backward_ops[op.autograd_node]
            sizes = {result.numel() for backward_op in backward for result in backward_op.results}
            operands += [each for each in op.operands if each.is_floating_point() and each.numel() in sizes]
        return operands


def _forward_position(node: int, forward_nodes: list[int]) -> int:
    """Returns the position of the forward op that made an autograd node, given each op's newest node."""
    position = bisect.bisect_left(forward_nodes, node)
    if position < len(forward_nodes) and forward_nodes[position] == node:
        return position
    # A node that autograd makes between two ops, as for a write to a view, belongs to the earlier.
    return max(position - 1, 0)

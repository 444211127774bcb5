"""Writes a stretch of a timeline as one rank's `torch.fx` graph.

The program takes a link, which carries out its collectives, and a list of inputs. It empties the list, so
that each input can be freed after its last use. It calls three methods of the link:

- `start(transfer, flat)` begins a collective. That node's `meta["transfer"]` is its `Transfer`, and
  `meta["sent"]` describes the buffer `flat`.
- `wait(started)` returns the buffer that was received.
- `commit()` comes before any donated input is overwritten.

In a loop, or with symbolic sizes, it also takes the table of `size_table.py`. A collective that depends on a
size then has the position of its `Packing` there as `meta["entry"]`. Its other two entries are those at the
sizes for which the program was written.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from funcpar._torch.ops import parameters_of
from funcpar.core.layout import (
    Coordinate,
    conform,
    dense_in_order,
    dense_strides,
    local_shape,
    memory_order,
)
from funcpar.core.meta import Meta
from funcpar.core.turns import time_axis
from funcpar.ir.graph import RECOMPUTE, Node
from funcpar.ir.loops.edges import edge_step, makes_total
from funcpar.ir.schedule import Move, RunOp, is_check
from funcpar.ir.timeline import COMMIT, START, WAIT, Task, Timeline
from funcpar.lower.buckets import Member, packing
from funcpar.lower.foreach import ForeachCall
from funcpar.lower.marks import CALL, EAGER, KERNEL, SECOND_RUN, VALUE, VIEW, mark_eager, write_eager_call
from funcpar.lower.reshards import local_function, write_start
from funcpar.lower.seeding import seeded
from funcpar.lower.size_table import SizeTable
from funcpar.lower.stretches import Stretch
from funcpar.lower.totals import accumulator, allocator, collector
from funcpar.lower.wrappers import (
    Function,
    call_entry,
    named,
    upload,
    with_fresh_results,
    with_strides,
)
from funcpar.ops.efficient_attention import IMPLEMENTATIONS
from funcpar.ops.prepared import KERNELS
from funcpar.rules.in_place import IN_PLACE
from funcpar.rules.interpreter import LocalOp, local_op
from funcpar.rules.reshard import ReshardStep


def lower(
    timeline: Timeline, stretch: Stretch, coordinate: Coordinate, compiling: bool, table: SizeTable | None
) -> fx.Graph:
    """Returns the program of the rank at `coordinate`, for one stretch of the timeline.

    If `compiling`, only donated memory is overwritten, because the compiler reuses temporaries itself.
    A loop, or a graph with symbolic sizes, needs a new `table`, to which the program's entries are added.
    """
    return _ProgramWriter(timeline, coordinate, compiling, table).write(stretch)


class _ProgramWriter:
    """Writes one rank's program, action by action. Tensors go by their numbers in the timeline."""

    def __init__(
        self, timeline: Timeline, coordinate: Coordinate, compiling: bool, table: SizeTable | None
    ) -> None:
        self._table = table
        self._tasks, self._ledger = timeline.tasks, timeline.ledger
        self._grid, self._coordinate, self._compiling = timeline.tasks.settings.grid, coordinate, compiling
        self._program = fx.Graph()
        self._link = self._program.placeholder("link")
        self._nodes: dict[int, fx.Node] = {}
        """The fx node that gives each tensor."""
        self._unknown_strides: set[int] = set()
        """The tensors whose strides may differ from the captured ones."""
        self._waits: dict[tuple[int, ...], Callable[[], list[fx.Node]]] = {}
        self._pending_foreach: ForeachCall | None = None

    def write(self, stretch: Stretch) -> fx.Graph:
        self._take_inputs(stretch.inputs)
        for kind, tasks in stretch.actions:
            if kind == COMMIT:
                self._program.call_method("commit", (self._link,))
            elif kind == START:
                self._start(tasks)
            elif kind == WAIT:
                self._wait(tasks)
            else:
                (task,) = tasks
                self._nodes.update(zip(task.writes, self._run(task), strict=True))
        self._flush_foreach()
        for tensor in stretch.totals:
            self._nodes[tensor] = self._new_total(tensor)
        self._program.output([self._nodes[tensor] for tensor in stretch.outputs])
        return self._program

    def _take_inputs(self, tensors: Sequence[int]) -> None:
        tasks, inputs = self._tasks, self._program.placeholder("inputs")
        if self._table:
            self._table.add_to(self._program)
        for tensor in reversed(tensors):
            self._nodes[tensor] = self._program.call_method("pop", (inputs,))
        resharded = {task.writes[0] for task in tasks.tasks if isinstance(task.instruction, Move)}
        self._unknown_strides.update(
            each for each in tensors if each < tasks.input_count or each in resharded
        )
        for tensor in tensors:
            if time_axis(self._grid) in tasks.slots[tensor].layout.split_axes:
                # These are the zeros that stand for a missing cotangent, as an expanded number.
                args = self._nodes[tensor], self._piece_shape(tensor), [0] * tasks.meta(tensor).ndim
                self._nodes[tensor] = mark_eager(self._program.call_function(torch.as_strided, args))
        if self._compiling:  # compiled code is made for one set of strides
            for tensor in tensors:
                mark_eager(self._with_captured_strides(tensor))

    def _piece_shape(self, tensor: int) -> list[Any]:
        meta, layout = self._tasks.meta(tensor), self._tasks.slots[tensor].layout
        if self._table:
            return self._table.piece_shape(meta, layout)
        return list(local_shape(meta.shape, layout, self._grid, self._coordinate))

    def _new_total(self, tensor: int) -> fx.Node:
        tasks = self._tasks
        make = allocator(tasks.meta(tensor), memory_order(tasks.strides(tensor)), tasks.totals[tensor])
        return write_eager_call(self._program, make, "new_total", self._piece_shape(tensor))

    def _add_to_total(self, task: Task, step: ReshardStep | None) -> fx.Node:
        """Writes the call that puts a turn's term, or its slice, into a total. Returns that total."""
        self._flush_foreach()
        (operand,), (total,) = task.reads, task.writes
        args = self._nodes[total], self._nodes[operand]
        if step is None:
            write_eager_call(self._program, accumulator(self._tasks.totals[total]), "accumulate", *args)
        else:
            assert self._table
            entry = self._table.for_step(collector, self._tasks.meta(total), step)
            write_eager_call(self._program, call_entry, "collect", entry, *args)
        return self._nodes[total]

    def _start(self, bucket: Sequence[Task]) -> None:
        self._flush_foreach()
        members, pieces = [], []
        for task in bucket:
            (operand,) = task.reads
            members.append(Member(task.step, self._tasks.meta(operand), self._tasks.strides(operand)))
            pieces.append(self._nodes[operand])
        may_overwrite = bucket[0].writes[0] in self._ledger.overwrites
        code, entry = packing(members, self._grid, self._coordinate, may_overwrite), None
        if self._table and any(member.meta.symbolic_shape for member in members):
            entry = self._table.bucket(members, may_overwrite)
        self._waits[bucket[0].writes] = write_start(self._link, code, pieces, entry)

    def _wait(self, bucket: Sequence[Task]) -> None:
        self._flush_foreach()
        write_wait = self._waits.pop(bucket[0].writes)
        results = [task.writes[0] for task in bucket]
        self._nodes.update(zip(results, write_wait()))
        self._unknown_strides.update(results)

    def _with_captured_strides(self, tensor: int) -> fx.Node:
        if tensor in self._unknown_strides:
            self._unknown_strides.remove(tensor)
            self._nodes[tensor] = self._write_dense(tensor)
            self._nodes[tensor].meta[VIEW] = True
        return self._operand(tensor)

    def _write_dense(self, tensor: int) -> fx.Node:
        """Writes the call that gives a piece no gaps, and the captured order of dimensions in memory."""
        piece, meta = self._operand(tensor), self._tasks.meta(tensor)
        if not self._tasks.is_permuted(tensor):
            return self._program.call_function(Tensor.contiguous, (piece,))
        order = memory_order(self._tasks.strides(tensor))
        if meta.symbolic_shape:
            return self._program.call_function(dense_in_order, (piece, order))
        strides = tuple(dense_strides(self._piece_shape(tensor), order))
        return self._program.call_function(with_strides, (piece, order, strides))

    def _operand(self, tensor: int) -> fx.Node:
        self._nodes[tensor].meta[VALUE] = self._tasks.meta(tensor)
        return self._nodes[tensor]

    def _run(self, task: Task) -> Sequence[fx.Node]:
        """Writes a task that needs no other rank, and returns its results."""
        if self._pending_foreach and not self._pending_foreach.written.isdisjoint(task.reads):
            self._flush_foreach()
        instruction = task.instruction
        if not isinstance(instruction, RunOp):
            return [self._reshard_locally(task, task.step)]
        node, strategy = self._tasks.graph.nodes[instruction.node], instruction.strategy
        step_in_time = edge_step(node, strategy, self._grid)
        if makes_total(node):
            return [self._add_to_total(task, step_in_time)]
        if step_in_time:
            return [self._reshard_locally(task, step_in_time)]
        operands = [self._with_captured_strides(tensor) for tensor in task.reads]
        if node.is_identity:
            return operands
        is_sliced = any(split.axis == time_axis(self._grid) for _, split in strategy.splits)
        if self._table and (node.call.is_symbolic or is_sliced):
            call = self._table.op(node, strategy, operands)
        else:
            call = local_op(node.bound_rule, node.call, strategy, self._grid, self._coordinate, operands)
        overwritten = self._overwritten_operands(task)
        if overwritten and call.function is node.call.op:
            return self._run_in_place(task, node, call, operands, overwritten)
        if not task.is_view:
            self._flush_foreach()
        is_from_table = isinstance(call.function, fx.Node)
        if is_from_table:
            call = call._replace(function=call_entry, args=(call.function, *call.args))
        function = self._wrapped(call, node, instruction.node)
        result = self._program.call_function(function, call.args, call.kwargs)
        # The compiler would drop a check.
        result.meta[EAGER] = (
            node.draws or function is upload or is_from_table or is_check(instruction, self._tasks.graph)
        )
        result.meta[VIEW] = task.is_view
        result.meta[SECOND_RUN] = node.phase == RECOMPUTE and bool(node.origin.checkpoints)
        result.meta[CALL] = node.call
        has_kernel = node.call.op in KERNELS and node.call.out.device.type == "cuda"
        if has_kernel and not call.kwargs and set(result.all_input_nodes) == set(operands):
            result.meta[KERNEL] = call.function
        returns = node.call.returns
        return list(_tensor_results(result, returns[0] if len(returns) == 1 else returns))

    def _overwritten_operands(self, task: Task) -> list[int]:
        """Returns the indices of the operands that the task's results are written over."""
        overwritten = []
        for result in task.writes:
            if result in self._ledger.overwrites and (
                result in self._ledger.in_donated or not self._compiling
            ):
                overwritten.append(task.reads.index(self._ledger.overwrites[result]))
        return overwritten

    def _wrapped(self, call: LocalOp, node: Node, number: int) -> Function:
        """Returns the function to call for an op that does not work in place."""
        function = call.function
        if node.draws:
            return seeded(function, number, node.call.out.device)
        if function is torch.ops.aten._to_copy.default:
            source, target = node.call.operands[0].device, node.call.out.device
            if source.type == "cpu" and target.type == "cuda":
                return upload
        if node.is_view or self._compiling or getattr(function, "namespace", None) == "aten":
            return function
        return IMPLEMENTATIONS.get(function) or with_fresh_results(function)

    def _reshard_locally(self, task: Task, step: ReshardStep) -> fx.Node:
        (operand,), (result,) = task.reads, task.writes
        meta, args = self._tasks.meta(operand), [self._operand(operand)]
        reshard: Function
        if self._table and (meta.symbolic_shape or time_axis(self._grid) in step.axes):
            reshard = call_entry
            args.insert(0, self._table.for_step(local_function, meta, step))
        else:
            reshard = local_function(step, meta, self._grid, self._coordinate)
        function = reshard
        if task.is_view:
            self._unknown_strides.add(result)
        else:
            self._flush_foreach()
            strides = self._tasks.strides(result)

            def reshard_with_strides(*args: Any) -> Tensor:
                return conform(reshard(*args), strides)

            function = with_fresh_results(reshard_with_strides)
        node = self._program.call_function(named(function, step.kind), tuple(args))
        node.meta[VIEW] = True
        node.meta[EAGER] = reshard is call_entry
        return node

    def _run_in_place(
        self, task: Task, node: Node, call: LocalOp, operands: list[fx.Node], overwritten: list[int]
    ) -> Sequence[fx.Node]:
        row = IN_PLACE[node.call.op]
        # An op on lists takes no Python number, and no broadcast, in a tensor's place.
        tensor_count = len([each for each in parameters_of(node.call.op) if each.takes_tensors])
        operands_are_alike = list(node.call.operands) == [node.call.out] * tensor_count
        updates_donated = overwritten == [0] and task.writes[0] in self._ledger.in_donated
        if row.into is None or (row.each and operands_are_alike and updates_donated):
            return self._add_to_foreach(task, node, call, operands, overwritten)
        self._flush_foreach()
        kwargs = {**call.kwargs, parameters_of(row.into)[-1].name: operands[overwritten[0]]}
        result = mark_eager(self._program.call_function(row.into, call.args, kwargs))
        result.meta[CALL] = node.call
        return [result]

    def _add_to_foreach(
        self, task: Task, node: Node, call: LocalOp, operands: list[fx.Node], overwritten: list[int]
    ) -> Sequence[fx.Node]:
        row = IN_PLACE[node.call.op]
        assert row.each is not None
        targets = [indices[0] for indices in row.targets] if row.targets else [0]
        # The op on lists overwrites all its targets, so it gets a copy of any that is still needed.
        copied = [index for index in targets if index not in overwritten]
        if copied:
            self._flush_foreach()
        for index in copied:
            operands[index] = mark_eager(self._program.call_function(torch.clone, (operands[index],)))

        result = node.call.out
        foreach = ForeachCall(row.each, call.args[len(operands) :], call.kwargs, result.dtype, result.device)
        owners = [self._ledger.owner[tensor] for tensor in task.reads]
        if pending := self._pending_foreach:
            overwrites_what_it_reads = any(owners[index] in pending.read_owners for index in overwritten)
            if pending.can_merge_with(foreach) and not overwrites_what_it_reads:
                foreach = pending
            else:
                self._flush_foreach()
        foreach.operands.append(tuple(operands))
        foreach.written.update(task.writes)
        foreach.read_owners.update(owners)
        self._pending_foreach = foreach
        if copied:
            self._flush_foreach()
        return [operands[index] for index in targets]

    def _flush_foreach(self) -> None:
        """Writes the pending call on lists, if there is one.

        Only views may go ahead of it: an op could read what it writes, or need the memory that it frees.
        """
        if self._pending_foreach:
            self._pending_foreach.write(self._program)
            self._pending_foreach = None


def _tensor_results(node: fx.Node, returned: Any) -> Iterator[fx.Node]:
    """Yields a node for each tensor in what `node` returns, which `returned` describes."""
    if isinstance(returned, Meta):
        yield node
    elif isinstance(returned, tuple):
        for index, item in enumerate(returned):
            if isinstance(item, Meta | tuple):
                yield from _tensor_results(node.graph.call_function(operator.getitem, (node, index)), item)

"""Writes a timeline as one rank's `torch.fx` graph.

The program takes a link and a list of inputs, which it empties so that each can be freed after its last use.
`link.start(description, flat)` begins a collective, and its node's `meta["sent"]` describes `flat`.
`link.wait(started)` gives the result. `link.commit()` comes before any donated input is overwritten.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from funcpar._torch.memory import share_memory
from funcpar._torch.ops import Op, parameters_of
from funcpar.core.layout import Coordinate, Grid, conform
from funcpar.core.meta import Meta
from funcpar.core.transfer import to_device
from funcpar.ir.graph import Node, leaves
from funcpar.ir.schedule import Run
from funcpar.ir.timeline import COMMIT, START, WAIT, Task, Timeline
from funcpar.lower.buckets import Member, packing
from funcpar.lower.seeding import seeded
from funcpar.ops.constraint import constrain_op
from funcpar.ops.prepared import KERNELS, CallSite
from funcpar.rules.in_place import IN_PLACE
from funcpar.rules.interpreter import LocalOp, local_op
from funcpar.rules.notation import Call
from funcpar.rules.reshard import RESHARDS, Step, step_code

EAGER, VIEW = "eager", "view"
"""Flags in a node's `meta`: it must not be compiled; it is not worth compiling."""
CALL = "call"
"""The key in a node's `meta` of the graph's call, of which the node runs this rank's piece."""


def lower(timeline: Timeline, coordinate: Coordinate, compiling: bool = False) -> fx.Graph:
    """The program of the rank at `coordinate`. If `compiling`, the compiler reuses temporaries."""
    return _Lowering(timeline, coordinate, compiling).program


def lower_route(steps: Sequence[Step], meta: Meta, grid: Grid, coordinate: Coordinate) -> fx.Graph:
    """The program that reshards one value."""
    program = fx.Graph()
    link = program.placeholder("link")
    x = program.call_method("pop", (program.placeholder("inputs"),))
    for step in steps:
        if RESHARDS[step.kind].collective:
            (x,) = _start(link, [Member(step, meta)], [x], grid, coordinate)()
        else:
            x = _call(program, step_code(step, meta, grid, coordinate).before, step.kind, x)
    program.output([x])
    return program


def _call(program: fx.Graph, function: Callable[..., Any], name: str, *args: Any) -> fx.Node:
    def call(*args: Any) -> Any:
        return function(*args)

    call.__name__ = call.__qualname__ = name
    return _eager(program.call_function(call, args))


def _eager(node: fx.Node) -> fx.Node:
    node.meta[EAGER] = True
    return node


def _items(node: fx.Node, count: int) -> list[fx.Node]:
    return [node.graph.call_function(operator.getitem, (node, i)) for i in range(count)]


def _start(
    link: fx.Node,
    members: Sequence[Member],
    pieces: Sequence[fx.Node],
    grid: Grid,
    coordinate: Coordinate,
    spent: bool = False,
) -> Callable[[], list[fx.Node]]:
    """Starts a collective, and returns the function that awaits it."""
    program, (pack, exchange, unpack, sent) = link.graph, packing(members, grid, coordinate, spent)
    started = program.call_method("start", (link, tuple(exchange), _call(program, pack, "pack", *pieces)))
    started.meta["sent"] = sent
    return lambda: _items(
        _call(program, unpack, "unpack", program.call_method("wait", (link, started))), len(members)
    )


class _Update(NamedTuple):
    """Calls of one op in a row, each in place, that become one call on lists."""

    function: Callable[..., Any]
    options: Any
    """All that the calls share: the arguments that are no tensors."""
    rows: list[tuple[Any, ...]]
    results: set[int]
    read: set[int]
    """The tensors that the calls write, and the owners of those that they read."""


class _Lowering:
    def __init__(self, timeline: Timeline, coordinate: Coordinate, compiling: bool) -> None:
        self._tasks = tasks = timeline.tasks
        self._grid, self._coordinate = tasks.setting.grid, coordinate
        self._overwrites, self._in_donated = timeline.ledger.overwrites, timeline.ledger.in_donated
        self._owner = timeline.ledger.owner
        self._compiling = compiling
        self.program = program = fx.Graph()
        link, inputs = program.placeholder("link"), program.placeholder("inputs")
        self._nodes = {i: program.call_method("pop", (inputs,)) for i in reversed(range(tasks.inputs))}
        self._loose = set(self._nodes)
        """The tensors whose strides may not be the captured ones."""
        self._update: _Update | None = None
        for tensor in range(tasks.inputs * compiling):  # compiled code is made for one set of strides
            _eager(self._conformed(tensor))

        waits = {}
        for kind, bucket in (event.act for event in timeline.events):
            if kind == COMMIT:
                program.call_method("commit", (link,))
            elif kind == START:
                self._flush()
                members = [Member(t.step, tasks.meta(t.reads[0]), tasks.strides(t.reads[0])) for t in bucket]
                pieces, spent = (
                    [self._nodes[t.reads[0]] for t in bucket],
                    bucket[0].writes[0] in self._overwrites,
                )
                waits[bucket[0].writes] = _start(link, members, pieces, self._grid, coordinate, spent)
            elif kind == WAIT:
                self._flush()
                results = [task.writes[0] for task in bucket]
                self._nodes.update(zip(results, waits.pop(bucket[0].writes)()))
                self._loose.update(results)
            else:
                self._nodes.update(zip(bucket[0].writes, self._local(bucket[0]), strict=True))
        self._flush()
        program.output([self._nodes[tensor] for tensor in tasks.outputs])

    def _conformed(self, tensor: int) -> fx.Node:
        if tensor in self._loose:
            self._loose.remove(tensor)
            arguments = self._nodes[tensor], self._tasks.strides(tensor)
            self._nodes[tensor] = self.program.call_function(conform, arguments)
            self._nodes[tensor].meta[VIEW] = True
        return self._nodes[tensor]

    def _local(self, task: Task) -> Sequence[fx.Node]:
        if self._update and not self._update.results.isdisjoint(task.reads):
            self._flush()
        if not isinstance(run := task.instruction, Run):
            return [self._slice(task)]
        node = self._tasks.graph.nodes[run.node]
        operands = [self._conformed(tensor) for tensor in task.reads]
        if node.call.op is constrain_op:
            return operands
        call = local_op(node.bound, node.call, run.strategy, self._grid, self._coordinate, operands)
        replaced = [
            task.reads.index(self._overwrites[new])
            for new in task.writes
            if new in self._overwrites and (new in self._in_donated or not self._compiling)
        ]
        if replaced and call.function is node.call.op:
            return self._in_place(task, node, call, operands, replaced)
        if not task.is_view:
            self._flush()
        function, args, kwargs = call
        uploads = function is torch.ops.aten._to_copy.default and _is_upload(node.call)
        if node.draws:
            function = seeded(function, run.node, node.call.out.device)
        elif uploads:
            function = _uploaded
        elif not (task.is_view or self._compiling or getattr(function, "namespace", None) == "aten"):
            function = _unshared(function)
            if node.call.op in KERNELS and node.call.out.device.type == "cuda" and args and not kwargs:
                function = _prepared(node.call.op, function, args)
        result = self.program.call_function(function, args, kwargs)
        result.meta |= {EAGER: node.draws or uploads or not task.writes, VIEW: task.is_view, CALL: node.call}
        returns = node.call.returns
        return list(_results(result, returns[0] if len(returns) == 1 else returns))

    def _slice(self, task: Task) -> fx.Node:
        (old,), (new,), tasks = task.reads, task.writes, self._tasks
        take = step_code(task.step, tasks.meta(old), self._grid, self._coordinate).before
        if task.is_view:
            self._loose.add(new)
        else:
            self._flush()
            strides, view = tasks.strides(new), take
            take = _unshared(lambda x: conform(view(x), strides))
        node = _call(self.program, take, task.step.kind, self._nodes[old])
        node.meta |= {EAGER: False, VIEW: True}
        return node

    def _in_place(
        self, task: Task, node: Node, call: LocalOp, operands: list[fx.Node], replaced: list[int]
    ) -> Sequence[fx.Node]:
        row, (_, args, kwargs) = IN_PLACE[node.call.op], call
        # The op on lists takes no Python number, and no broadcast, in a tensor's place.
        tensors = [p for p in parameters_of(node.call.op) if p.takes_tensors]
        alike = list(node.call.operands) == [node.call.out] * len(tensors)
        if row.into and not (row.each and alike and replaced == [0] and task.writes[0] in self._in_donated):
            self._flush()
            kwargs = {**kwargs, parameters_of(row.into)[-1].name: operands[replaced[0]]}
            result = _eager(self.program.call_function(row.into, args, kwargs))
            result.meta[CALL] = node.call
            return [result]
        assert row.each is not None
        written = [places[0] for places in row.targets] if row.targets else [0]
        if copied := [at for at in written if at not in replaced]:
            self._flush()
        for at in copied:
            operands[at] = _eager(self.program.call_function(torch.clone, (operands[at],)))
        options = args[len(operands) :], kwargs, node.call.out.dtype, node.call.out.device
        if self._update and (
            (self._update.function, repr(self._update.options)) != (row.each, repr(options))
            or any(self._owner[task.reads[at]] in self._update.read for at in replaced)
        ):
            self._flush()
        self._update = self._update or _Update(row.each, options, [], set(), set())
        self._update.read.update(self._owner[tensor] for tensor in task.reads)
        self._update.rows.append(tuple(operands))
        self._update.results.update(task.writes)
        if copied:
            self._flush()
        return [operands[at] for at in written]

    def _flush(self) -> None:
        """Writes the pending update. Only views may pass it: an op could read what it writes, or need the
        memory that it frees."""
        if self._update:
            function, (args, kwargs, *_), rows, *_ = self._update
            _eager(self.program.call_function(function, (*map(list, zip(*rows)), *args), kwargs))
            self._update = None


def _results(node: fx.Node, returned: Any) -> Iterator[fx.Node]:
    if isinstance(returned, Meta):
        yield node
    elif isinstance(returned, tuple):
        for i, item in enumerate(returned):
            if isinstance(item, Meta | tuple):
                yield from _results(node.graph.call_function(operator.getitem, (node, i)), item)


def _unshared(function: Callable[..., Any]) -> Callable[..., Any]:
    """Results may be overwritten, and only ATen's ops are trusted never to return an operand's memory."""

    def own(x: Any, others: list[Tensor]) -> Any:
        if isinstance(x, tuple | list):
            return tuple(own(item, others) for item in x)
        if isinstance(x, Tensor):
            others.append(x := x.clone() if any(share_memory(x, other) for other in others) else x)
        return x

    def call(*args: Any, **kwargs: Any) -> Any:
        operands = [x for x in leaves((args, tuple(kwargs.values()))) if isinstance(x, Tensor)]
        return own(function(*args, **kwargs), operands)

    call.__name__ = call.__qualname__ = function.__name__.replace(".", "_").strip("<>") + "_"
    return call


def _prepared(op: Op, function: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """A fused op's call, with its launches prepared for this place in the program."""
    site = CallSite(op, function, [at for at, arg in enumerate(args) if isinstance(arg, fx.Node)])

    def call(*args: Any) -> Any:  # fx can name a function, but not a bound method
        return site.call(*args)

    call.__name__ = call.__qualname__ = function.__name__
    return call


def _is_upload(copy: Call) -> bool:
    return (copy.operands[0].device.type, copy.out.device.type) == ("cpu", "cuda")


def _uploaded(x: Tensor, *, device: torch.device, **options: Any) -> Tensor:
    """`aten._to_copy` from the host to a GPU, which does not wait for the GPU."""
    return to_device(torch.ops.aten._to_copy.default(x, **options), device)

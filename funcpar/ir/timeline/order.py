"""Turns the positions of buckets into an order of acts.

Ops keep the schedule's order, and a position is a task's number in it. A collective floats between the op
that makes its operand and the op that needs its result. Views float with it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from funcpar.ir.graph import UPDATE
from funcpar.ir.timeline.tasks import COMMIT, RUN, START, WAIT, Act, Tasks


class Bucket(NamedTuple):
    members: tuple[int, ...]
    start: int
    wait: int


class Order(NamedTuple):
    acts: list[Act]
    positions: list[int]


class Dependencies:
    def __init__(self, tasks: Tasks) -> None:
        self.tasks, every = tasks, tasks.tasks
        self.maker = {tensor: at for at, task in enumerate(every) for tensor in task.writes}
        self.collectives = [at for at, task in enumerate(every) if task.is_collective]
        self.floats = [task.is_view or task.is_collective for task in every]
        # A weight's cast goes with the gather that it feeds.
        used_by_ops = {x for task in every if not task.is_collective for x in task.reads} | set(tasks.outputs)
        for at in self.collectives:
            if (feeder := self.maker.get(tensor := every[at].reads[0])) is not None:
                reads, writes = every[feeder].reads, every[feeder].writes
                if len(reads) == len(writes) == 1 and reads[0] < tasks.inputs and tensor not in used_by_ops:
                    self.floats[feeder] = True

    def unmoved(self) -> list[Bucket]:
        """Each collective alone, started and awaited where the schedule has it."""
        return [Bucket((at,), at, at) for at in self.collectives]

    def order(self, buckets: Sequence[Bucket]) -> Order:
        """Whatever an act needs comes before it, so no choice of positions can give a wrong order."""
        tasks, every = self.tasks, self.tasks.tasks
        bucket_of = {member: bucket for bucket in buckets for member in bucket.members}
        due: dict[int, list[tuple[str, Bucket]]] = defaultdict(list)
        for bucket in sorted(buckets, key=lambda bucket: bucket.wait):
            due[bucket.start].append((START, bucket))
        for bucket in buckets:  # before the other starts, which frees its buffers sooner
            due[bucket.wait].insert(len(due[bucket.wait]) * (bucket.wait == bucket.start), (WAIT, bucket))
        acts: list[Act] = []
        positions: list[int] = []
        done: set[tuple[str, int]] = set()

        def emit(kind: str, members: tuple[int, ...]) -> None:
            pending = [(kind, members)]
            while pending:
                kind, members = pending[-1]
                if (kind, members[0]) in done:
                    pending.pop()
                elif missing := [each for each in before(kind, members) if (each[0], each[1][0]) not in done]:
                    pending += reversed(missing)
                else:
                    done.add((kind, members[0]))
                    acts.append(Act(kind, tuple([every[member] for member in members])))

        def before(kind: str, members: tuple[int, ...]) -> list[tuple[str, tuple[int, ...]]]:
            return (
                [(START, members)] if kind == WAIT else makers([x for m in members for x in every[m].reads])
            )

        def makers(tensors: Sequence[int]) -> list[tuple[str, tuple[int, ...]]]:
            found = [self.maker[tensor] for tensor in tensors if tensor >= tasks.inputs]
            return [(WAIT, bucket_of[at].members) if at in bucket_of else (RUN, (at,)) for at in found]

        # Until the update begins a failure, such as an index out of range, must cost the caller nothing.
        updates = (at for at, task in enumerate(every) if not self.floats[at] and tasks.phase(task) == UPDATE)
        commit = next(updates, 0) if tasks.donated else None
        for at in range(len(every) + 1):
            if at == commit:
                acts.append(Act(COMMIT))
            for kind, bucket in due.get(at, ()):
                emit(kind, bucket.members)
            if at == len(every):
                for each in makers(tasks.outputs):
                    emit(*each)
            elif not self.floats[at]:
                emit(RUN, (at,))
            positions += [at] * (len(acts) - len(positions))
        return Order(acts, positions)

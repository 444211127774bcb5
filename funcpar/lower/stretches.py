"""Cuts a timeline at the edges of its loops. Each stretch becomes one program."""

from typing import NamedTuple

from funcpar.ir.timeline import LOOP_END, LOOP_START, Action, Timeline


class Stretch(NamedTuple):
    """The actions of a loop, or of all that runs before, between or after loops. Tensors go by number."""

    actions: list[Action]
    is_loop: bool
    inputs: tuple[int, ...]
    """The tensors that its program is given. A loop's include its totals, which it changes in place."""
    outputs: tuple[int, ...]
    totals: tuple[int, ...] = ()
    """The totals of the next loop, which this stretch allocates. They are among its outputs."""


def stretches_of(timeline: Timeline) -> list[Stretch]:
    tasks = timeline.tasks
    parts: list[list[Action]] = [[]]
    for event in timeline.events:
        if event.action.kind in (LOOP_START, LOOP_END):
            parts.append([])
        else:
            parts[-1].append(event.action)
    if len(parts) == 1:
        return [Stretch(parts[0], False, tuple(range(tasks.input_count)), tasks.outputs)]

    last_first: list[Stretch] = []
    needed = set(tasks.outputs)
    totals: set[int] = set()
    for number, actions in reversed(list(enumerate(parts))):
        read = {tensor for action in actions for task in action.tasks for tensor in task.reads}
        written = {tensor for action in actions for task in action.tasks for tensor in task.writes}
        if number % 2:
            totals = written.intersection(tasks.totals)
            stretch = Stretch(actions, True, tuple(sorted(read - written | totals)), ())
        else:
            outputs = tuple(sorted(written & needed | totals))
            stretch = Stretch(actions, False, tuple(sorted(read - written)), outputs, tuple(sorted(totals)))
        needed.update(stretch.inputs)
        last_first.append(stretch)
    return last_first[::-1]

"""Folds what a model repeats: names that differ only in a number, and blocks that do the same in turn."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from funcpar.core.spec import P
from funcpar.ir.graph import BACKWARD, RECOMPUTE, UPDATE
from funcpar.report.course import RESHARD, Course, Work

Tree = dict[str, tuple[str, P]]
"""Tensors' shapes and specs, by their keys."""
_NUMBER = re.compile(r"(?<![A-Za-z0-9])(0|[1-9][0-9]{0,8})(?![A-Za-z0-9])")


def fold_names(items: Iterable[tuple[str, Hashable]]) -> list[tuple[str, list[int]]]:
    """Joins items that are equal but for numbers in their names, as in `h.{0..5}.bias`.

    Gives each joint name with its items' positions, in the order of their first appearance.
    """
    groups: dict[tuple[tuple[str, ...], Hashable], list[int]] = defaultdict(list)
    for at, (name, rest) in enumerate(items):
        groups[_parts(name), rest].append(at)
    # Innermost first, and one place at a time, so that a name stands for exactly the product of its sets.
    for place in reversed(range(1, max((len(parts) for parts, _ in groups), default=0), 2)):
        alike: dict[
            tuple[tuple[str, ...], tuple[str, ...], Hashable], list[tuple[tuple[str, ...], list[int]]]
        ]
        alike = defaultdict(list)
        for (parts, rest), members in groups.items():
            alike[parts[:place], parts[place + 1 :], rest].append((parts[place : place + 1], members))
        groups = {}
        for (before, after, rest), found in alike.items():
            numbers = [int(number) for middle, _ in found for number in middle]
            parts = (*before, show_numbers(numbers), *after) if numbers else before
            groups[parts, rest] = sorted(at for _, members in found for at in members)
    return [("".join(parts), members) for (parts, _), members in groups.items()]


def _parts(name: str) -> tuple[str, ...]:
    """Text and numbers in turn. `block_1` is a repeat, but `ln_1` inside it is no repeat of `ln_2`."""
    first, *rest = _NUMBER.split(name)
    parts = [first]
    for number, text in zip(rest[::2], rest[1::2]):
        if len(parts) > 1 and parts[-1].endswith("_"):
            parts[-1] += number + text
        else:
            parts += [number, text]
    return tuple(parts)


def trees_of(
    tensors: Iterable[tuple[str, str, P]], shown: dict[str, Tree]
) -> Iterator[tuple[str, Tree, str]]:
    """Each innermost dict of tensors by its name, with the name of an equal one in `shown`, which it adds
    to. Any other tensor is a tree of one."""
    trees: dict[str, Tree] = defaultdict(dict)
    for name, shape, spec in tensors:
        at = max(name.rfind('["'), 0) if name.endswith('"]') else len(name)
        trees[name[:at]][name[at:]] = shape, spec
    for root, tree in trees.items():
        twin = next((other for other in shown if len(tree) > 1 and shown[other] == tree), "")
        shown.update({} if twin else {root: tree})
        yield root, tree, twin


def fold_tree(tree: Tree) -> list[tuple[str, tuple[str, P], int]]:
    """Each joint key, with its tensors' shape and spec and their number."""
    values = list(tree.values())
    return [(key, values[members[0]], len(members)) for key, members in fold_names(tree.items())]


def show_numbers(numbers: Iterable[int]) -> str:
    """`3`, or a set such as `{0..5,7}`."""
    ordered, parts = sorted(set(numbers)), list[str]()
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts.append(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]))
    return parts[0] if len(ordered) == 1 else f"{{{','.join(parts)}}}"


def blocks_of(modules: Iterable[str]) -> dict[str, str]:
    """The numbered block that each module is in, if any: the outermost one with many siblings."""

    def candidates(module: str) -> list[tuple[str, str]]:
        return [(module[: match.start()], module[: match.end()]) for match in _NUMBER.finditer(module)]

    found = {module: candidates(module) for module in modules}
    siblings = Counter(family for family, _ in set(itertools.chain(*found.values())))
    return {
        module: max(each, key=lambda pair: min(siblings[pair[0]], 5))[1]
        for module, each in found.items()
        if each
    }


class Fold(NamedTuple):
    """A stretch of time that shows nothing new."""

    start: float
    end: float
    label: str
    short_label: str


def folds_of(course: Course) -> list[Fold]:
    """Stretches of blocks that each run the same ops, and cause the same kinds of collective, as an earlier
    one. The update, which has no blocks, is folded in the same proportion."""
    blocks = blocks_of({work.site.module for work in course.work})
    turns: list[tuple[tuple[str, bool], list[Work]]] = []
    for work in (work for work in course.work if work.name != RESHARD):
        turn = blocks.get(work.site.module, ""), work.phase in (RECOMPUTE, BACKWARD)
        turns += [] if turns and turns[-1][0] == turn else [(turn, [])]
        turns[-1][1].append(work)
    caused = defaultdict(set)
    for transfer in course.transfers:
        for cause in transfer.causes:
            caused[blocks.get(cause.site.module)].add((transfer.kind, transfer.axes, cause.bytes))

    seen, repeats = set[Hashable](), []
    for (block, backward), ops in turns:
        # Times are differences of sums, so they agree only to rounding.
        done = tuple((work.name, work.phase, f"{work.end - work.start:.3g}") for work in ops)
        signature = _NUMBER.sub("", block), backward, done, frozenset(caused[block])
        repeats.append((bool(block) and signature in seen, block, ops[0].start, ops[-1].end))
        seen.add(signature)

    folds = []
    for repeated, group in itertools.groupby(repeats, lambda turn: turn[0]):
        stretch = list(group)
        if repeated and len(names := dict.fromkeys(block for _, block, _, _ in stretch)) > 1:
            label = ", ".join(name for name, _ in fold_names((name, None) for name in names))
            folds.append(Fold(stretch[0][2], stretch[-1][3], label, f"{len(names)} more"))
    return folds + _fold_of_update(course, folds)


def _fold_of_update(course: Course, folds: Sequence[Fold]) -> list[Fold]:
    update = [work for work in course.work if work.phase == UPDATE and work.name != RESHARD]
    if not folds or not update or update[0].start < folds[-1].end:
        return []
    start, end = update[0].start, update[-1].end
    shown = 1 - sum(fold.end - fold.start for fold in folds) / start
    return [Fold(start + (end - start) * shown, end, "the rest of the update", "rest")] if shown < 0.5 else []

"""Folds what a model repeats in a report: names that differ in a number, and blocks that act alike."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from funcpar.core.layout import Shape
from funcpar.core.spec import P
from funcpar.ir.graph import BACKWARD, RECOMPUTE, UPDATE
from funcpar.planner.plan.events import RESHARD, CallEvents, OpEvent
from funcpar.planner.plan.tensors import PlannedTensor

TreeLeaf = tuple[Shape, torch.dtype, P]
Tree = dict[str, TreeLeaf]
"""The shapes, dtypes and specs of the tensors in one dict, by their keys."""

_NameParts = tuple[str, ...]
"""A name cut at its numbers: text at the even indices, and numbers at the odd ones."""
_Groups = dict[tuple[_NameParts, Hashable], list[int]]

_NUMBER = re.compile(r"(?<![A-Za-z0-9])(0|[1-9][0-9]{0,8})(?![A-Za-z0-9])")
_MANY_SIBLINGS = 5


def fold_names(items: Iterable[tuple[str, Hashable]]) -> list[tuple[str, list[int]]]:
    """Joins pairs of a name and a value that are equal but for numbers in the names, as in `h.{0..5}.bias`.

    Returns each joint name with its items' positions, in the order of their first appearance.
    """
    groups: _Groups = defaultdict(list)
    for position, (name, value) in enumerate(items):
        groups[_cut_at_numbers(name), value].append(position)
    # Innermost first, and one number at a time, so that a name stands for exactly the product of its sets.
    longest = max((len(parts) for parts, _ in groups), default=0)
    for index in reversed(range(1, longest, 2)):
        groups = _fold_at(groups, index)
    return [("".join(parts), positions) for (parts, _), positions in groups.items()]


def joint_names(names: Iterable[str]) -> str:
    """Lists the names, with those that differ only in numbers joined."""
    return ", ".join(name for name, _ in fold_names((name, None) for name in names))


def _fold_at(groups: _Groups, index: int) -> _Groups:
    """Joins the groups whose names differ only in the number at this index of their parts."""
    numbers: dict[Hashable, list[int]] = defaultdict(list)
    positions: dict[tuple[_NameParts, _NameParts, Hashable], list[int]] = defaultdict(list)
    for (parts, value), members in groups.items():
        key = (parts[:index], parts[index + 1 :], value)
        positions[key] += members
        if index < len(parts):
            numbers[key].append(int(parts[index]))
    folded: _Groups = {}
    for key, members in positions.items():
        before, after, value = key
        parts = (*before, show_numbers(numbers[key]), *after) if numbers[key] else before
        folded[parts, value] = sorted(members)
    return folded


def _cut_at_numbers(name: str) -> _NameParts:
    """Only the first number may follow an underscore: `block_1` repeats, but its `ln_1` is no `ln_2`."""
    first, *rest = _NUMBER.split(name)
    parts = [first]
    for number, text in zip(rest[::2], rest[1::2]):
        if len(parts) > 1 and parts[-1].endswith("_"):
            parts[-1] += number + text
        else:
            parts += [number, text]
    return tuple(parts)


class NamedTree(NamedTuple):
    """One dict of tensors among a call's arguments or results. Any other tensor is a tree of one."""

    root: str
    tree: Tree
    same_as: str
    """The root of an equal tree that has been shown before, or empty."""


def trees_of(tensors: Iterable[PlannedTensor], shown: dict[str, Tree]) -> Iterator[NamedTree]:
    """Groups tensors by the innermost dict that holds them. Each new tree is added to `shown`."""
    trees: dict[str, Tree] = defaultdict(dict)
    for name, shape, dtype, spec in tensors:
        key_start = max(name.rfind('["'), 0) if name.endswith('"]') else len(name)
        trees[name[:key_start]][name[key_start:]] = shape, dtype, spec
    for root, tree in trees.items():
        same_as = next((other for other in shown if len(tree) > 1 and shown[other] == tree), "")
        if not same_as:
            shown[root] = tree
        yield NamedTree(root, tree, same_as)


def fold_tree(tree: Tree) -> list[tuple[str, TreeLeaf, int]]:
    """Returns each joint key of a tree, with what its tensors have in common, and how many they are."""
    values = list(tree.values())
    return [(key, values[positions[0]], len(positions)) for key, positions in fold_names(tree.items())]


def show_numbers(numbers: Iterable[int]) -> str:
    """Writes one number as `3`, and several as a set such as `{0..5,7}`."""
    ordered = sorted(set(numbers))
    if len(ordered) == 1:
        return str(ordered[0])
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    ranges = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join(ranges) + "}"


def blocks_of(modules: Iterable[str]) -> dict[str, str]:
    """Returns the numbered block that each module is in, if any: the outermost one with many siblings."""
    family_of: dict[str, str] = {}  # `h.` for the block `h.3`
    enclosing: dict[str, list[str]] = defaultdict(list)
    for module in modules:
        for match in _NUMBER.finditer(module):
            block = module[: match.end()]
            family_of[block] = module[: match.start()]
            enclosing[module].append(block)
    family_sizes = Counter(family_of.values())

    def sibling_count(block: str) -> int:
        return min(family_sizes[family_of[block]], _MANY_SIBLINGS)

    return {module: max(blocks, key=sibling_count) for module, blocks in enclosing.items()}


class FoldedSpan(NamedTuple):
    """A stretch of a call's time that the page may hide, because it shows nothing new."""

    start: float
    end: float
    label: str
    short_label: str


class _BlockVisit(NamedTuple):
    """The ops that one block runs in a row, in one direction."""

    block: str
    ops: list[OpEvent]
    is_repeat: bool
    """Whether an earlier block ran the same ops, and caused the same kinds of collective."""


def folds_of(events: CallEvents) -> list[FoldedSpan]:
    """Returns the stretches in which several blocks in a row repeat what an earlier block did.

    The update, which has no blocks, is folded in the same proportion.
    """
    folds = []
    for is_repeat, group in itertools.groupby(_block_visits(events), lambda visit: visit.is_repeat):
        visits = list(group)
        blocks = dict.fromkeys(visit.block for visit in visits)
        if is_repeat and len(blocks) > 1:
            start, end = visits[0].ops[0].start, visits[-1].ops[-1].end
            folds.append(FoldedSpan(start, end, joint_names(blocks), f"{len(blocks)} more"))
    return folds + _fold_of_update(events, folds)


def _block_visits(events: CallEvents) -> Iterator[_BlockVisit]:
    blocks = blocks_of({op.site.module for op in events.ops})
    collectives_of_block = defaultdict(set)
    for transfer in events.collectives:
        for cause in transfer.causes:
            collectives_of_block[blocks.get(cause.site.module)].add(
                (transfer.kind, transfer.axes, cause.bytes)
            )

    def block_and_direction(op: OpEvent) -> tuple[str, bool]:
        return blocks.get(op.site.module, ""), op.phase in (RECOMPUTE, BACKWARD)

    seen: set[Hashable] = set()
    without_reshards = [op for op in events.ops if op.name != RESHARD]
    for (block, is_backward), group in itertools.groupby(without_reshards, block_and_direction):
        ops = list(group)
        # Times are differences of sums, so they agree only to rounding.
        work = tuple((op.name, op.phase, f"{op.end - op.start:.3g}") for op in ops)
        behaviour = (_NUMBER.sub("", block), is_backward, work, frozenset(collectives_of_block[block]))
        yield _BlockVisit(block, ops, is_repeat=bool(block) and behaviour in seen)
        seen.add(behaviour)


def _fold_of_update(events: CallEvents, folds: Sequence[FoldedSpan]) -> list[FoldedSpan]:
    update = [op for op in events.ops if op.phase == UPDATE and op.name != RESHARD]
    if not folds or not update or update[0].start < folds[-1].end:
        return []
    start, end = update[0].start, update[-1].end
    share_shown = 1 - sum(fold.end - fold.start for fold in folds) / start
    if share_shown >= 0.5:
        return []
    return [FoldedSpan(start + (end - start) * share_shown, end, "the rest of the update", "rest")]

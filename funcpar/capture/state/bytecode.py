"""Reads from a function's bytecode which variables it uses, and which part of each.

In `options["scale"] * x`, only one item of `options` is used. A form that is not known here counts as a
use of the whole value, which is always safe.
"""

import dis
import functools
from collections import defaultdict
from types import CodeType
from typing import Any, NamedTuple


class Step(NamedTuple):
    """`.key` or `[key]`."""

    is_attribute: bool
    key: Any


Path = tuple[Step, ...]
"""The steps that directly follow a load. Whatever they lead to may be used in any way."""


class Uses(NamedTuple):
    """What one code object reads or assigns, in any of its branches."""

    globals: dict[str, set[Path]]
    cells: dict[str, set[Path]]
    """Its free variables, with their uses in the functions that it defines."""
    attributes: dict[int, tuple[str, Path]]
    """By the offset of the instruction that loads one."""
    names: frozenset[str]
    """All that could name an attribute, strings for `getattr` included."""
    imports: frozenset[str]


_LOADS_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_USES_ITEM = {"BINARY_SUBSCR", "STORE_SUBSCR"}
_USES_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_USES_CELL = {"LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    global_paths: dict[str, set[Path]] = defaultdict(set)
    cell_paths: dict[str, set[Path]] = defaultdict(set)
    attributes, imports = {}, set()
    for at, instruction in enumerate(instructions):
        opname, name = instruction.opname, instruction.argval
        path = _path_from(instructions, at + 1) if opname.startswith("LOAD") else ()
        if opname in _USES_GLOBAL:
            global_paths[name].add(path)
        elif opname in _USES_CELL:
            cell_paths[name].add(path)
        elif opname in _LOADS_ATTRIBUTE:
            attributes[instruction.offset] = name, path
        elif opname == "IMPORT_NAME":
            imports.add(name)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for name, paths in uses_of(inner).cells.items():
                cell_paths[name] |= paths
    strings = [text for text in code.co_consts if isinstance(text, str) and text.isidentifier()]
    return Uses(
        globals=dict(global_paths),
        cells={name: paths for name, paths in cell_paths.items() if name in code.co_freevars},
        attributes=attributes,
        names=frozenset([*code.co_names, *strings, code.co_name]),
        imports=frozenset(imports),
    )


def _path_from(instructions: list[dis.Instruction], at: int) -> Path:
    steps = []
    while at + 1 < len(instructions):
        first, second = instructions[at : at + 2]
        if first.opname in _LOADS_ATTRIBUTE or first.opname == "STORE_ATTR":
            steps.append(Step(True, first.argval))
            at += 1
        elif first.opname == "LOAD_CONST" and type(first.argval) in (str, int) and _uses_item(second):
            steps.append(Step(False, first.argval))
            at += 2
        else:
            break
        if instructions[at - 1].opname.startswith("STORE"):
            break
    return tuple(steps)


def _uses_item(instruction: dis.Instruction) -> bool:
    is_subscript = instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"  # since Python 3.14
    return is_subscript or instruction.opname in _USES_ITEM

"""Reads from a function's bytecode which variables it uses, and which part of each.

In `options["scale"] * x`, only one item of `options` is used. A form that is not known here counts as a
use of the whole value, which is always safe.
"""

import dis
import functools
from collections import defaultdict
from types import CodeType
from typing import Any, NamedTuple


class Selector(NamedTuple):
    """One `.key` or `[key]` in a function's code, with a constant key."""

    is_attribute: bool
    key: Any


Path = tuple[Selector, ...]
"""A path lists the accesses that directly follow a load. Whatever they lead to may be used in any way."""


class AttributeLoad(NamedTuple):
    """An instruction that loads an attribute, with what the code then selects from it."""

    name: str
    path: Path
    """The accesses that follow the attribute."""


class Uses(NamedTuple):
    """All that one code object reads or assigns, in any of its branches."""

    globals: dict[str, set[Path]]
    """The paths by which it uses each global variable."""
    cells: dict[str, set[Path]]
    """The paths by which it, or a function that it defines, uses each variable of its closure."""
    attribute_loads: dict[int, AttributeLoad]
    """The attributes that it loads, by the offset of the instruction."""
    names: frozenset[str]
    """All names in it that could be an attribute's, including strings, which `getattr` may be given."""
    imports: frozenset[str]


_LOADS_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_USES_ITEM = {"BINARY_SUBSCR", "STORE_SUBSCR"}
_USES_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_USES_CELL = {"LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    """Returns the variables, attributes and modules that a code object's instructions name."""
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    global_paths: dict[str, set[Path]] = defaultdict(set)
    cell_paths: dict[str, set[Path]] = defaultdict(set)
    attribute_loads = {}
    imports = set()
    for index, instruction in enumerate(instructions):
        opname, name = instruction.opname, instruction.argval
        path = _path_from(instructions, index + 1) if opname.startswith("LOAD") else ()
        if opname in _USES_GLOBAL:
            global_paths[name].add(path)
        elif opname in _USES_CELL:
            cell_paths[name].add(path)
        elif opname in _LOADS_ATTRIBUTE:
            attribute_loads[instruction.offset] = AttributeLoad(name, path)
        elif opname == "IMPORT_NAME":
            imports.add(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for name, paths in uses_of(constant).cells.items():
                cell_paths[name] |= paths
    strings = [text for text in code.co_consts if isinstance(text, str) and text.isidentifier()]
    return Uses(
        globals=dict(global_paths),
        cells={name: paths for name, paths in cell_paths.items() if name in code.co_freevars},
        attribute_loads=attribute_loads,
        names=frozenset([*code.co_names, *strings, code.co_name]),
        imports=frozenset(imports),
    )


def _path_from(instructions: list[dis.Instruction], index: int) -> Path:
    """Returns the accesses that start at this instruction. An assignment is the last of them."""
    path = []
    while index + 1 < len(instructions):
        first, second = instructions[index : index + 2]
        if first.opname in _LOADS_ATTRIBUTE or first.opname == "STORE_ATTR":
            path.append(Selector(is_attribute=True, key=first.argval))
            index += 1
        elif first.opname == "LOAD_CONST" and type(first.argval) in (str, int) and _uses_item(second):
            path.append(Selector(is_attribute=False, key=first.argval))
            index += 2
        else:
            break
        if instructions[index - 1].opname.startswith("STORE"):
            break
    return tuple(path)


def _uses_item(instruction: dis.Instruction) -> bool:
    is_subscript = instruction.opname == "BINARY_OP" and instruction.argrepr == "[]"  # Since Python 3.14.
    return is_subscript or instruction.opname in _USES_ITEM

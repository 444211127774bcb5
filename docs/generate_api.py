"""Writes `api.md` from the signatures and docstrings of the public names.

python docs/generate_api.py
"""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import funcpar
from funcpar.api.shard_module import ShardedForward
from funcpar.api.sharded import Sharded
from funcpar.integrations import hf, lightning

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

<!-- Written by `python docs/generate_api.py`. Edit the docstrings, not this page. -->

These names are public, and [keep their meaning](../CONTRIBUTING.md#compatibility). All others are private.
"""
SECTIONS = {
    "Sharding": ["shard", "shard_module", "Mesh", "P", "Strided", "constrain", "gather", "from_local"],
    "Plans": ["Plan", "load_plan", "Hardware"],
    "Checkpoints": ["save", "load"],
    "Optimizers": ["optim"],
    "Fused ops": ["ops", "nn", "random", "warmup"],
    "Rules and costs": ["register_rule", "check_rule", "strategies", "profile"],
    "Errors": ["Error"],
}
RETURNED = {"shard": ("sharded", Sharded), "shard_module": ("module.forward", ShardedForward)}
"""Private classes with public methods, by the function that makes them."""
INTERNAL = {"op_time", "within_node", "link", "collective_time", "extra_repr"}
INTERNAL |= {"is_simulated", "position", "check_world"}
INTERNAL |= {"create_accelerator_and_postprocess"}
INTERNAL |= {"Plan.schedule", "Plan.hardware", "Plan.memory_limit"}
"""Methods that are not for users: those that only funcpar's own stages or PyTorch call."""
NOT_BUILT_BY_USERS = {"Plan"}
CALLED_BY_A_LIBRARY = {"Strategy"}
"""The classes whose methods only another library calls."""


def definition(value: Any) -> Any:
    """Parses a class's or function's source, since a live signature's text differs between versions of
    PyTorch."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def signature(name: str, function: ast.FunctionDef) -> str:
    """Returns the function's signature without its annotations, whose aliases are private."""
    arguments = function.args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = re.sub(r"^self\b(, /)?(, )?", "", ast.unparse(arguments))
    return f"`{name}({text})`"


def prose(name: str, docstring: str | None) -> str:
    """Returns a docstring as Markdown, with its `Args:` as a list."""
    if not docstring:
        raise ValueError(f"{name} is public, and needs a docstring.")
    text, _, arguments = inspect.cleandoc(docstring).partition("\nArgs:\n")
    items = (item.partition(": ") for item in re.split(r"\n(?=\w)", textwrap.dedent(arguments)) if item)
    listed = [f"- `{argument}`: {' '.join(words.split())}" for argument, _, words in items]
    return "\n".join([text, *listed]).strip() + "\n"


def class_body(kind: type) -> list[ast.stmt]:
    """Returns a class's statements, with the definition of each method that another module supplies."""
    body = []
    for node in definition(kind).body:
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation).startswith("ClassVar[Callable"):
            node = definition(getattr(kind, ast.unparse(node.target)))
        body.append(node)
    return body


def members(owner: str, body: list[ast.stmt]) -> Iterator[str]:
    """Yields a list item for each public method and property, and for each field that has a docstring."""
    for node, following in itertools.pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            name, docstring = f"{owner}.{node.name}", ast.get_docstring(node)
            if node.name in INTERNAL or name in INTERNAL or owner in CALLED_BY_A_LIBRARY:
                continue
            is_property = "property" in map(ast.unparse, node.decorator_list)
            head = f"`{name}`" if is_property else signature(name, node)
        elif isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
            name, docstring = f"{owner}.{ast.unparse(node.target)}", ast.literal_eval(following.value)
            head = f"`{name}`"
        else:
            continue
        yield f"- {head}: {' '.join(prose(name, docstring).split())}"


def constructor(name: str, kind: type, body: list[ast.stmt]) -> str | None:
    """Returns the signature that builds the class, or None if users do not build it."""
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            return signature(name, node)
    fields = [node for node in body if isinstance(node, ast.AnnAssign)]
    written = [ast.unparse(f.target) + (f"={ast.unparse(f.value)}" if f.value else "") for f in fields]
    if not written or name in NOT_BUILT_BY_USERS:
        return None
    by_keyword = all(p.kind is p.KEYWORD_ONLY for p in inspect.signature(kind).parameters.values())
    return f"`{name}({', '.join(['*'] * by_keyword + written)})`"


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`\n"
    if inspect.ismodule(value):
        yield prose(name, value.__doc__)
        for inner in value.__all__:
            yield from entry(f"{name}.{inner}", getattr(value, inner))
        return
    node = definition(value)
    if inspect.isclass(value):
        body = class_body(value)
        head, listed = constructor(name, value, body), list(members(value.__name__, body))
    else:
        head, listed = signature(name, node), []
    if name in RETURNED:
        owner, kind = RETURNED[name]
        listed = list(members(owner, definition(kind).body))
    if head:
        yield f"{head}\n"
    yield prose(name, ast.get_docstring(node))
    if listed:
        yield "\n".join(["Members:" if inspect.isclass(value) else "The result has:", "", *listed, ""])


def page() -> str:
    if differing := set(funcpar.__all__) ^ {name for names in SECTIONS.values() for name in names}:
        raise ValueError(f"SECTIONS and funcpar.__all__ differ in {sorted(differing)}.")
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}\n")
        for name in names:
            parts += entry(name, getattr(funcpar, name))
    parts.append("## Integrations\n")
    for name in hf.__all__:
        parts += entry(f"integrations.hf.{name}", getattr(hf, name))
    parts += entry("integrations.lightning.Strategy", lightning.Strategy)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

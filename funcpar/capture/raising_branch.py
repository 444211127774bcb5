"""Recognises a branch that can only raise, as in `if (x < 0).any(): raise ValueError(...)` or an `assert`.

The bytecode says where a test leads if it is true and if it is false. The source says what stands there.
"""

import ast
import dis
import functools
import linecache
from types import FrameType
from typing import Any, NamedTuple

_FILLERS = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL")
_TESTS_BEFORE_JUMP = ("TO_BOOL", "COMPARE_OP")
"""Since Python 3.13 these ask for an object's truth, and the jump that follows does not."""
_STARTS_FAILED_ASSERT = ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT")
_ERRORS = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)
"""Other exceptions, such as `StopIteration`, may be a way to leave a loop."""


class RaisingBranch(NamedTuple):
    """The side of a running test that does nothing but raise an error."""

    is_taken_if: bool
    error_type: type[Exception]
    statements: list[ast.stmt]
    variables: dict[str, Any]
    """A copy of the frame's global and local variables."""

    def run(self) -> None:
        """Raises the branch's error, and leaves the frame as it is."""
        exec(compile(ast.Module(self.statements, []), "<a failed check>", "exec"), self.variables)


def raising_branch(frame: FrameType, is_calling: bool) -> RaisingBranch | None:
    """Returns the branch if the frame is testing a truth value, and exactly one outcome leads to an error.

    Args:
        is_calling: Whether the frame is still calling the function that returns the value.
    """
    starts = _branch_starts(frame, is_calling)
    found = {truth: each for truth, start in starts.items() if (each := _up_to_raise(frame, start))}
    if len(found) != 1:
        return None
    [(truth, statements)] = found.items()
    last = statements[-1]
    assert isinstance(last, ast.Raise)
    named = last.exc.func if isinstance(last.exc, ast.Call) else last.exc
    if not isinstance(named, ast.Name | ast.Attribute):
        return None
    variables = {**frame.f_globals, **frame.f_locals}
    try:
        error_type = eval(ast.unparse(named), variables)
    except NameError:  # The branch itself assigns it.
        return None
    if error_type is not Exception and not (isinstance(error_type, type) and issubclass(error_type, _ERRORS)):
        return None
    return RaisingBranch(truth, error_type, statements, variables)


def may_catch(frame: FrameType) -> bool:
    """Returns whether the frame is inside a `try` that may go on after an error."""
    for node in _statements(frame):
        if not isinstance(node, ast.Try):
            continue
        is_inside = node.lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0)
        if is_inside and not all(isinstance(handler.body[-1], ast.Raise) for handler in node.handlers):
            return True
    return False


def _branch_starts(frame: FrameType, is_calling: bool) -> dict[bool, dis.Instruction]:
    """Returns the next instruction for each outcome of the running test, or nothing if no test is running."""
    instructions = list(dis.get_instructions(frame.f_code))
    running = max(each.offset for each in instructions if each.offset <= frame.f_lasti)
    code = [each for each in instructions if each.opname not in _FILLERS]
    rest = [each for each in code if each.offset >= running]
    if is_calling and rest[0].opname == "CALL":
        del rest[0]
        if rest[0].opname == "TO_BOOL":
            del rest[0]
    elif rest[0].opname in _TESTS_BEFORE_JUMP:
        del rest[0]
    jump = rest[0]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return {}
    jumps_if = jump.opname.endswith("TRUE")
    return {jumps_if: next(each for each in code if each.offset >= jump.argval), not jumps_if: rest[1]}


def _up_to_raise(frame: FrameType, start: dis.Instruction) -> list[ast.stmt] | None:
    """Returns the statements from an instruction on, if they are any assignments and then a `raise`."""
    if start.positions is None or start.positions.col_offset is None:
        return None
    place = start.positions.lineno, start.positions.col_offset
    for parent in _statements(frame):
        for block in (getattr(parent, "body", []), getattr(parent, "orelse", [])):
            ahead = [each for each in block if (each.end_lineno, each.end_col_offset) > place]
            if not ahead or (ahead[0].lineno, ahead[0].col_offset) > place:
                continue
            if isinstance(ahead[0], ast.Assert) and start.opname in _STARTS_FAILED_ASSERT:
                message = ast.unparse(ahead[0].msg) if ahead[0].msg else ""
                return ast.parse(f"raise AssertionError({message})").body
            for count, statement in enumerate(ahead, 1):
                if isinstance(statement, ast.Raise):
                    return ahead[:count]
                if not _assigns_variables(statement):
                    break
    return None


def _assigns_variables(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and all(isinstance(each, ast.Name) for each in statement.targets)


def _statements(frame: FrameType) -> list[ast.stmt]:
    """Returns all statements in the frame's source file, at any depth. Without the source there are none."""
    return _parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> list[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:  # The file has been edited since it was imported.
        return []

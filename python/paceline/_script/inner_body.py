"""What the source of the inner loop shows."""

import ast
import functools
from types import CodeType, FrameType
from typing import NamedTuple

from paceline._script.source import loops_around

# None of these reads or changes a gradient, unless its arguments name one.
_HARMLESS_CALLS = {"item", "detach", "cpu", "float", "int", "len", "print", "append", "sum"}
_HARMLESS_CALLS |= {"mean", "argmax", "size", "time", "perf_counter", "monotonic", "set_postfix"}
_HARMLESS_CONTEXTS = {"autocast", "record_function", "enable_grad", "nullcontext"}


class Place(NamedTuple):
    frame: int
    code: CodeType
    line: int


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _name_of(node) in _HARMLESS_CALLS
    is_of_gradient = isinstance(node, ast.Attribute) and "grad" in node.attr
    return not is_of_gradient and not isinstance(node, ast.Yield | ast.YieldFrom | ast.Await)


def _is_harmless_with(statement: ast.stmt) -> bool:
    """Leaving any other context may do anything."""
    return isinstance(statement, ast.With) and all(
        isinstance(call := item.context_expr, ast.Call) and _name_of(call) in _HARMLESS_CONTEXTS
        for item in statement.items
    )


def _after(block: list[ast.stmt], line: int) -> list[ast.stmt] | None:
    """The statements that may follow the one at that line. None if that is not a plain call of
    backward(), or is inside a loop or a `try`."""
    for place, statement in enumerate(block):
        if not statement.lineno <= line <= (statement.end_lineno or 0):
            continue
        rest = block[place + 1 :]
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            is_backward = getattr(call.func, "attr", "") == "backward"
            inner = (each for part in (*call.args, *call.keywords) for each in ast.walk(part))
            has_another = any(getattr(each, "attr", "") == "backward" for each in inner)
            return rest if is_backward and not has_another else None
        if not (isinstance(statement, ast.If) or _is_harmless_with(statement)):
            return None
        for branch in getattr(statement, "body", []), getattr(statement, "orelse", []):
            if (within := _after(branch, line)) is not None:
                return within + rest
        return None
    return None


@functools.lru_cache(256)
def _ends_turn(code: CodeType, loop_line: int, line: int) -> bool:
    loop = next(iter(loops_around(code, line)), None)
    if not isinstance(loop, ast.For) or not loop.lineno <= loop_line < loop.body[0].lineno:
        return False
    # Whatever hands the batches on may have code of its own.
    calls = {_name_of(each) for each in ast.walk(loop.iter) if isinstance(each, ast.Call)}
    rest = _after(loop.body, line) if calls <= {"enumerate"} else None
    return rest is not None and all(_is_harmless(n) for each in rest for n in ast.walk(each))


def place_of(frame: FrameType) -> Place:
    return Place(id(frame), frame.f_code, frame.f_lineno)


def ends_turn(loop: Place, call: Place) -> bool:
    """Tells whether nothing that could see a gradient lies between a call of backward() and the
    next turn of the loop that has asked for the batch. In any doubt it is False."""
    return loop[:2] == call[:2] and _ends_turn(call.code, loop.line, call.line)

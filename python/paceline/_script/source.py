"""The script's own functions and running frames, with their syntax trees."""

import ast
import functools
import inspect
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    "-packages/",
    "<frozen ",
    os.path.dirname(os.path.dirname(__file__)),
)

Loop = ast.For | ast.While


def frames() -> Iterator[FrameType]:
    """From the inside out."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("paceline."):
            yield frame
        frame = frame.f_back


def callers() -> Iterator[FrameType]:
    """The same without generators, which only hand their items on."""
    return (each for each in frames() if not each.f_code.co_flags & inspect.CO_GENERATOR)


def locals_of(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    copy = dict(own)
    # Before Python 3.13 the frame keeps this snapshot, and with it a micro-batch's memory.
    # A fourth reference to it is the script's, from locals().
    if type(own) is dict and sys.gettrace() is None and sys.getrefcount(own) <= 3:
        own.clear()
    return copy


def is_of_script(value: Any) -> bool:
    """Tells whether the script has defined this function, or this object's class."""
    name = value.__module__ if inspect.isfunction(value) else type(value).__module__
    path = getattr(sys.modules.get(name), "__file__", "") or ""
    return name != "builtins" and not any(each in path for each in _LIBRARIES)


@functools.cache
def _blocks_in(path: str) -> list[Loop | ast.FunctionDef]:
    """Outer ones come first."""
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(path)))))
    except (SyntaxError, ValueError):
        nodes = []
    return [each for each in nodes if isinstance(each, Loop | ast.FunctionDef)]


def is_readable(code: CodeType) -> bool:
    """A script that comes from standard input has no source."""
    return bool(linecache.getlines(code.co_filename))


def is_in_library(code: CodeType) -> bool:
    return any(each in code.co_filename for each in _LIBRARIES)


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """None for a library's function, and for a generator, whose body a call does not run."""
    if is_in_library(code) or code.co_flags & inspect.CO_GENERATOR:
        return None
    for each in _blocks_in(code.co_filename):
        if isinstance(each, ast.FunctionDef) and each.name == code.co_name:
            first = each.decorator_list[0] if each.decorator_list else each
            if first.lineno == code.co_firstlineno:
                return each
    return None


def body_lines(loop: Loop) -> range:
    return range(loop.body[0].lineno, (loop.body[-1].end_lineno or 0) + 1)


def loops_around(code: CodeType, *lines: int) -> list[Loop]:
    """The loops of this code that have all the lines, from the inside out."""
    blocks = reversed(_blocks_in(code.co_filename))
    own = (e for e in blocks if isinstance(e, Loop) and e.lineno >= code.co_firstlineno)
    return [
        each for each in own if each.lineno <= min(lines) and max(lines) < body_lines(each).stop
    ]


def running_loop() -> tuple[ast.For, FrameType] | None:
    """The `for` statement that is asking for its next item, through any generators."""
    frame = next(callers(), None)
    if frame is None:
        return None
    for each in _blocks_in(frame.f_code.co_filename):
        if isinstance(each, ast.For) and each.lineno <= frame.f_lineno < each.body[0].lineno:
            return each, frame
    return None

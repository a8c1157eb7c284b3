"""The script's own functions and running frames, with their syntax trees."""

import ast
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
    os.path.dirname(os.path.dirname(__file__)),
)


def frames() -> Iterator[FrameType]:
    """From the inside out."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("paceline."):
            yield frame
        frame = frame.f_back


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


class Files:
    """Parses each file once."""

    def __init__(self) -> None:
        self._blocks: dict[str, list[ast.For | ast.FunctionDef]] = {}

    def _blocks_of(self, code: CodeType) -> list[ast.For | ast.FunctionDef]:
        if (path := code.co_filename) not in self._blocks:
            try:
                nodes = list(ast.walk(ast.parse("".join(linecache.getlines(path)))))
            except (SyntaxError, ValueError):
                nodes = []
            self._blocks[path] = [e for e in nodes if isinstance(e, ast.For | ast.FunctionDef)]
        return self._blocks[path]

    def definition_of(self, code: CodeType) -> ast.FunctionDef | None:
        """None for a library's function, and for a generator, whose body a call does not run."""
        is_library = any(each in code.co_filename for each in _LIBRARIES)
        if is_library or code.co_flags & inspect.CO_GENERATOR:
            return None
        for each in self._blocks_of(code):
            if isinstance(each, ast.FunctionDef) and each.name == code.co_name:
                first = each.decorator_list[0] if each.decorator_list else each
                if first.lineno == code.co_firstlineno:
                    return each
        return None

    def running_loop(self) -> tuple[ast.For, FrameType] | None:
        """The `for` statement that is asking for its next item, through any generators."""
        frame = next((f for f in frames() if not f.f_code.co_flags & inspect.CO_GENERATOR), None)
        if frame is None:
            return None
        for each in self._blocks_of(frame.f_code):
            if isinstance(each, ast.For) and each.lineno <= frame.f_lineno < each.body[0].lineno:
                return each, frame
        return None

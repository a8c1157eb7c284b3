"""The script's functions that are running, with their variables and their source."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cached_property
from types import FrameType
from typing import Any

from paceline._guards.dataflow import variable_of

Block = ast.For | ast.FunctionDef

_MISSING = object()


class Frame:
    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self.code, self.line = frame.f_code, frame.f_lineno

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]

    @cached_property
    def _locals(self) -> dict[str, Any]:
        own = self._frame.f_locals
        if not self.code.co_flags & inspect.CO_OPTIMIZED:
            return own
        copy = dict(own)
        # Before Python 3.13 the frame keeps this snapshot, and with it a micro-batch's memory.
        if type(own) is dict and sys.gettrace() is None:
            own.clear()
        return copy

    def value_of(self, variable: str) -> Any:
        """It runs none of the script's code, as a property would."""
        name, *attributes = variable.split(".")
        value = self._locals.get(name, self._frame.f_globals.get(name, _MISSING))
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, _MISSING)
        return value

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        """Those that span the running line, from the outside in."""
        lines = linecache.getlines(self.code.co_filename, self._frame.f_globals)
        try:
            nodes = ast.walk(ast.parse("".join(lines)))
        except (SyntaxError, ValueError):
            return []
        spans = ((e, getattr(e, "lineno", 0), getattr(e, "end_lineno", 0)) for e in nodes)
        return [node for node, first, last in spans if first <= self.line <= last]

    @property
    def blocks(self) -> list[Block]:
        """The loops that it is in and its function, from the inside out."""
        found: list[Block] = []
        for node in self._nodes:
            if isinstance(node, ast.For | ast.FunctionDef):
                found = [node] if isinstance(node, ast.FunctionDef) else [node, *found]
        return found

    def arguments_that_hold(self, values: list[Any]) -> list[str]:
        """Names the variables by which the running call has passed them, where that is clear."""
        calls = [each for each in self._nodes if isinstance(each, ast.Call)] if values else []
        arguments = [a for c in calls for a in (*c.args, *(each.value for each in c.keywords))]
        holders = ([each for each in arguments if self._may_hold(each, v)] for v in values)
        return [name for each in holders if len(each) == 1 and (name := variable_of(each[0]))]

    def _may_hold(self, argument: ast.expr, value: Any) -> bool:
        if name := variable_of(argument):
            return self.value_of(name) is value
        if isinstance(argument, ast.Constant):
            return argument.value is value
        # Python shares small integers, so any expression may have given this very one.
        return isinstance(value, int)


def script_frames() -> Iterator[Frame]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("paceline."):
            yield Frame(frame)
        frame = frame.f_back

"""Follows the loop in which a script makes its steps, and tells when a turn of it ends."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from paceline._script import source


def _no_trace(*_: object) -> None:
    """Python calls a frame's own trace function only while there is a global one."""


class Turns:
    """The loop is the innermost one around both a step's passes and its update."""

    def __init__(self) -> None:
        self._lines_at_passes: dict[int, tuple[CodeType, int]] = {}
        self._loop: tuple[CodeType, range] | None = None
        self._traced: tuple[FrameType, Any, Any] | None = None

    def note_passes(self) -> None:
        self._lines_at_passes = {id(f.f_code): (f.f_code, f.f_lineno) for f in source.callers()}

    def note_update(self) -> None:
        self._loop = None
        for frame in source.callers():
            code, earlier = self._lines_at_passes.get(id(frame.f_code), (None, 0))
            if code and (loop := source.loop_around(code, earlier, frame.f_lineno)):
                self._loop = code, source.body_lines(loop)
                return

    @property
    def has_loop(self) -> bool:
        return self._loop is not None

    @property
    def has_source(self) -> bool:
        own = (code for code, _ in self._lines_at_passes.values() if not source.is_in_library(code))
        return all(map(source.is_readable, own))

    def _frame_in_loop(self) -> FrameType | None:
        code, lines = self._loop or (None, range(0))
        return next((f for f in source.callers() if f.f_code is code and f.f_lineno in lines), None)

    def is_in_loop(self) -> bool:
        return self._frame_in_loop() is not None

    def call_at_end_of_turn(self, function: Callable[[], None]) -> None:
        """Tracing slows the script down, so it lasts only until then. A debugger's goes on."""
        self.cancel()
        if self._loop is None or (frame := self._frame_in_loop()) is None:
            return
        lines, theirs = self._loop[1], frame.f_trace

        def trace(frame: FrameType, event: str, argument: Any) -> None:
            if event == "return" or (event == "line" and frame.f_lineno not in lines):
                self.cancel()
                function()
            if theirs is not None:
                theirs(frame, event, argument)

        self._traced, frame.f_trace = (frame, trace, theirs), trace
        # The tracer of coverage.py calls a frame's function only once it has been set like this.
        sys.settrace(sys.gettrace() or _no_trace)

    def cancel(self) -> None:
        if self._traced is not None:
            (frame, ours, theirs), self._traced = self._traced, None
            if frame.f_trace is ours:
                frame.f_trace = theirs
            if sys.gettrace() is _no_trace:
                sys.settrace(None)

"""Follows the loops in which a script makes its steps, and tells when a turn of one ends."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from paceline._script import source

Lines = dict[int, tuple[CodeType, int]]


class _Loop(NamedTuple):
    code: CodeType
    first_line: int
    body: range

    def has(self, line: int) -> bool:
        return self.first_line <= line < self.body.stop

    def running_frame(self) -> FrameType | None:
        frames = source.frames()
        return next((f for f in frames if f.f_code is self.code and self.has(f.f_lineno)), None)


def _no_trace(*_: object) -> None:
    """Python calls a frame's own trace function only while there is a global one."""


def lines_now() -> Lines:
    return {id(each.f_code): (each.f_code, each.f_lineno) for each in source.frames()}


class Turns:
    """The loops are those around both a step's passes and its update.

    One in which the job is made, as over the folds of the data, does not count.
    """

    def __init__(self, at_start: Lines) -> None:
        self._at_start = at_start
        self._at_passes: Lines = {}
        # From the inside out.
        self._loops: list[_Loop] = []
        self._traced: tuple[FrameType, Any, Any] | None = None

    def note_passes(self) -> None:
        self._at_passes = lines_now()

    def note_update(self) -> None:
        """Without a loop, as in a comprehension, a call of the step's function is a turn."""
        both = [(key, *place) for key, place in lines_now().items() if key in self._at_passes]
        self._loops = []
        for key, code, line in both:
            for each in source.loops_around(code, self._at_passes[key][1], line):
                loop = _Loop(code, each.lineno, source.body_lines(each))
                self._loops += [] if loop.has(self._at_start.get(key, (code, 0))[1]) else [loop]
        own = (code for _, code, _ in both if not source.is_in_library(code))
        if not self._loops and (function := next(own, None)):
            self._loops = [_Loop(function, 0, range(sys.maxsize))]

    @property
    def has_loop(self) -> bool:
        return bool(self._loops)

    @property
    def has_source(self) -> bool:
        own = (code for code, _ in self._at_passes.values() if not source.is_in_library(code))
        return all(map(source.is_readable, own))

    def is_in_loop(self) -> bool:
        return self.has_loop and self._loops[0].running_frame() is not None

    def call_at_end_of_turn(self, function: Callable[[], None], outermost: bool) -> None:
        """Tracing slows the script down, so it lasts only until then. A debugger's goes on."""
        self.cancel()
        loop = self._loops[-1 if outermost else 0]
        if (frame := loop.running_frame()) is None:
            return
        theirs = frame.f_trace

        def trace(frame: FrameType, event: str, argument: Any) -> None:
            if event == "return" or (event == "line" and frame.f_lineno not in loop.body):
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

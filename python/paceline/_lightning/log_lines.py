"""Holds the lines for the loggers back, and has one worker write them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from paceline._adapters.packing import what_travels
from paceline._adapters.patching import replaced, wrap
from paceline._adapters.sharing import sharing


class LogLines:
    def __init__(self, loggers: list[Any]) -> None:
        self._loggers = loggers
        self._writers = [each.log_metrics for each in loggers]
        self.waiting: list[list[Any]] = []
        """Each has its logger's number, its values and its step."""
        self.holds_back = False
        for number, logger in enumerate(loggers):
            wrap(logger, "log_metrics", functools.partial(self._on_line, number))

    def _on_line(
        self, logger: int, stock: Callable[..., None], metrics: Any, step: Any = None
    ) -> None:
        if self.holds_back:
            self.waiting.append([logger, dict(metrics), step])
        else:
            stock(metrics, step)

    @contextlib.contextmanager
    def taken(self) -> Iterator[list[list[Any]]]:
        """The list has the lines of the block once that has ended. Images and the like, which
        cannot travel, stay with this worker."""
        lines: list[list[Any]] = []
        own: list[list[Any]] = []
        with replaced(self, waiting=own, holds_back=True):
            yield lines
        for logger, values, step in own:
            if len(plain := what_travels(values)) == len(values):
                lines.append([logger, plain, step])
            else:
                self._writers[logger](values, step)

    def write(self) -> None:
        """A worker that dies in one logger leaves only that one's lines to be written again."""
        lines, self.waiting = self.waiting, []

        def write_for(logger: int) -> None:
            for number, values, step in lines:
                if number == logger:
                    self._writers[logger](values, step)
            self._loggers[logger].save()

        for logger in sorted({each[0] for each in lines}):
            sharing.once(f"lines for logger {logger}", functools.partial(write_for, logger))

"""Puts the script's schedulers at any step: in async mode a worker's steps are not in a row."""

import copy
import warnings
from typing import Any, NamedTuple

from paceline._errors import Error
from paceline._frameworks.base import Stateful


class _Snapshot(NamedTuple):
    step: int
    values: list[Any]


class Schedule:
    """Many schedulers work from their last rate, so they move step by step from a snapshot."""

    def __init__(self, schedulers: list[Any], parts: list[Stateful]) -> None:
        self._schedulers = schedulers
        self._parts = parts
        self._first = _Snapshot(0, self.snapshot())
        # Snapshot n lasts until the next n with as many trailing zeros, so they thin out with age.
        self._snapshots: dict[int, _Snapshot] = {}
        self._moves = 0
        self._habit: bool | None = None

    def snapshot(self) -> list[Any]:
        return [copy.deepcopy(part.get()) for part in self._parts]

    def restore(self, values: list[Any]) -> None:
        for part, value in zip(self._parts, copy.deepcopy(values), strict=True):
            part.set(value)

    def move_to(self, step: int) -> None:
        if not self._schedulers:
            return
        earlier = (each for each in self._snapshots.values() if each.step <= step)
        start = max(earlier, key=lambda each: each.step, default=self._first)
        self.restore(start.values)
        for _ in range(start.step, step):
            for scheduler in self._schedulers:
                scheduler.step()
        self._moves += 1
        self._snapshots[self._moves & -self._moves] = _Snapshot(step, self.snapshot())

    def note_habit(self, has_moved: bool) -> None:
        """Of a step with an update. A scheduler that is meant for epochs would run out at once."""
        if self._habit is None and not has_moved:
            warnings.warn(
                "the script has not stepped its scheduler, but async mode moves that once for each "
                "step; give it a length in steps, and call scheduler.step() in each",
                stacklevel=1,
            )
        if self._habit not in (None, has_moved):
            raise Error(
                "the script steps its scheduler in only some steps, but async mode moves that once "
                "for each; give it a length in steps, and call scheduler.step() in each"
            )
        self._habit = has_moved

"""Puts the script's schedulers at any step: in async mode a worker's steps are not in a row."""

import copy
import warnings
from typing import Any, NamedTuple

from paceline._errors import Error
from paceline._frameworks.base import Holder


class _Mark(NamedTuple):
    step: int
    values: list[Any]


class Schedule:
    """Many schedulers work from their last rate, so they move one step at a time, from a mark."""

    def __init__(self, schedulers: list[Any], holders: list[Holder]) -> None:
        self._schedulers = schedulers
        self._holders = holders
        self._first = _Mark(0, self.remember())
        # Mark n is kept until the next with as many trailing zeros, so they thin out with age.
        self._marks: dict[int, _Mark] = {}
        self._made = 0
        self._habit: bool | None = None

    def remember(self) -> list[Any]:
        return [copy.deepcopy(holder.get()) for holder in self._holders]

    def restore(self, values: list[Any]) -> None:
        for holder, value in zip(self._holders, copy.deepcopy(values), strict=True):
            holder.set(value)

    def move_to(self, step: int) -> None:
        if not self._schedulers:
            return
        earlier = (mark for mark in self._marks.values() if mark.step <= step)
        start = max(earlier, key=lambda mark: mark.step, default=self._first)
        self.restore(start.values)
        for _ in range(start.step, step):
            for scheduler in self._schedulers:
                scheduler.step()
        self._made += 1
        self._marks[self._made & -self._made] = _Mark(step, self.remember())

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

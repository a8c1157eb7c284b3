"""Puts the script's schedulers at any step: in async mode a worker's steps are not in a row."""

import copy
from typing import Any, NamedTuple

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
        # The step that the schedulers are at, if nothing but this class has changed them since.
        self._untouched_at: int | None = None

    @property
    def has_schedulers(self) -> bool:
        return bool(self._schedulers)

    def snapshot(self) -> list[Any]:
        return [copy.deepcopy(part.get()) for part in self._parts]

    def restore(self, values: list[Any]) -> None:
        self._untouched_at = None
        for part, value in zip(self._parts, copy.deepcopy(values), strict=True):
            part.set(value)

    def begin_step(self, step: int) -> None:
        """Hands the schedulers to the script."""
        if self._untouched_at is not None and self._untouched_at <= step:
            self._advance(step - self._untouched_at)
        else:
            self.move_to(step)
        self._untouched_at = None

    def move_to(self, step: int) -> None:
        if not self._schedulers:
            return
        earlier = (each for each in self._snapshots.values() if each.step <= step)
        start = max(earlier, key=lambda each: each.step, default=self._first)
        self.restore(start.values)
        self._advance(step - start.step)
        self._untouched_at = step
        self._moves += 1
        self._snapshots[self._moves & -self._moves] = _Snapshot(step, self.snapshot())

    def _advance(self, steps: int) -> None:
        for _ in range(steps):
            for scheduler in self._schedulers:
                scheduler.step()

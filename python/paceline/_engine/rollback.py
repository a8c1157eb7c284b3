"""Undoes what a caller does to the state in a step that has no result."""

import copy
from typing import Any

from paceline._frameworks.base import Stateful
from paceline._replica.replica import Replica

_WEIGHTS = ("model", "parameters", "(unsaved buffers)")


class Rollback:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._saved: list[tuple[Stateful, Any]] = []

    def save(self, with_weights: bool) -> None:
        """Of the optimizers it copies only the settings, since they are given no gradients."""
        replica = self._replica
        skipped = ["optimizer", "(inner optimizers)", *(() if with_weights else _WEIGHTS)]
        parts = [replica.framework.settings_of(each) for each in replica.optimizers]
        parts += [part for name, part in replica.state.parts.items() if name not in skipped]
        self._saved = [(part, copy.deepcopy(part.get())) for part in parts]

    @property
    def has_saved(self) -> bool:
        return bool(self._saved)

    def restore(self, keeps: bool = False) -> None:
        """If it `keeps` what it has saved, that can be restored again."""
        saved, self._saved = self._saved, self._saved if keeps else []
        for part, value in reversed(saved):
            with self._replica.loading():
                part.set(copy.deepcopy(value) if keeps else value)

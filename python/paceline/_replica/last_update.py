"""Keeps the trained state of a script that exits in an open step, after changing its model.

DataParallel cannot see where a script's loop ends, and nor can a Job whose iterator is kept in a
variable. Such a script may go on to load its best weights, or to convert its model.
"""

import contextlib
from enum import IntEnum
from typing import Any

from paceline._frameworks.hooks import hook_method, weak_hook
from paceline._replica import copies
from paceline._replica.replica import Replica


class _Kept(IntEnum):
    NOTHING = 0
    TENSORS = 1  # Pruning and conversions replace a model's tensors, and leave the old as they are.
    VALUES = 2


class LastUpdate:
    """The model is copied after each update, and the whole state just before a load.

    A copy goes before the next pass needs its memory. If the model has changed by then, as by a
    clamp, that is a part of the script's steps, and less is kept from then on.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica, self._framework = replica, replica.framework
        self._kept = _Kept.VALUES
        self._parts: dict[str, Any] = {}
        self._marks: list[int] = []
        self._updates = 0
        self.has_loaded = self._loads_in_steps = False
        self._version = replica.version
        for owner in (replica.model, *replica.optimizers):
            for name in self._framework.overwrite_names:
                hook_method(owner, name, weak_hook(self._before_load))

    @property
    def changes_in_steps(self) -> bool:
        return self._kept is not _Kept.VALUES

    def parts(self) -> dict[str, Any]:
        """Returns those that are to be saved in the place of the present ones."""
        return self._parts if self._version == self._replica.version else {}

    def drop(self) -> None:
        self._parts, self._marks = {}, []

    def after_update(self) -> None:
        self.drop()
        self._updates += 1
        self._loads_in_steps, self.has_loaded = self.has_loaded and self._updates > 1, False
        if self._kept is not _Kept.NOTHING:
            self._marks = self._read_marks()
            self._keep(self._replica.state.values({"model"}), self._kept is _Kept.VALUES)

    def before_passes(self) -> None:
        """The script trains on. Changes through `.data` are looked for in ever fewer steps."""
        # A load that only some steps have, as on a plateau, is no reason to keep less.
        may_tell = self._marks and self.parts() and (self._loads_in_steps or not self.has_loaded)
        if may_tell and (self._updates.bit_count() == 1 or self._marks != self._read_marks()):
            now = self._replica.state.values({"model"})["model"]
            if not copies.have_equal_tensors(self._parts["model"], now, self._framework):
                self._kept = _Kept(self._kept - 1)
        self.drop()

    def _read_marks(self) -> list[int]:
        return self._framework.versions_of(list(self._replica.weights.values()))

    def _before_load(self, *_: object) -> None:
        """A load that comes in every step is a part of it."""
        replica = self._replica
        if replica.is_loading or self.has_loaded:
            return
        self.has_loaded = True
        if not self._loads_in_steps:
            copied = self.parts() if self._kept is _Kept.VALUES else {}
            others = replica.state.values(replica.state.parts.keys() - self.parts().keys())
            self._keep(others | ({} if copied else self.parts()), True, to_host=True)
            self._parts |= copied

    def _keep(self, values: dict[str, Any], copies_values: bool, to_host: bool = False) -> None:
        self._version = self._replica.version
        # The frameworks raise RuntimeError for a lack of memory.
        with contextlib.suppress(MemoryError, RuntimeError):
            if copies_values:
                self._parts = copies.copied(values, self._framework, to_host)
            else:
                self._parts = copies.mapped(values, self._framework, lambda each: each.detach())

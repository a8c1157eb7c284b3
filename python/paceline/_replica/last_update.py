"""Keeps the trained state of a script that exits in an open step, after changing its model.

DataParallel cannot see where a script's loop ends, and nor can a Job whose iterator is kept in a
variable. Such a script may go on to load its best weights, or to convert its model.
"""

import contextlib
from typing import Any

from paceline._errors import Refusal
from paceline._frameworks.hooks import hook_method, weak_hook
from paceline._replica import copies
from paceline._replica.replica import Replica
from paceline._script.turns import Turns


class LastUpdate:
    """The model is copied after each update, and the whole state just before a load.

    A copy goes before the next pass needs its memory. If the model has changed by then, as by a
    clamp, that is a part of the script's steps. From then on the copy is made where a turn of the
    script's loop ends.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica, self._framework = replica, replica.framework
        self._turns = Turns()
        self._changes_after_updates = False
        self._parts: dict[str, Any] = {}
        self._marks: list[int] = []
        self._updates = 0
        self._has_loaded = self._loads_in_steps = False
        self._version = replica.version
        for owner in (replica.model, *replica.optimizers):
            for name in self._framework.overwrite_names:
                hook_method(owner, name, weak_hook(self._before_load))

    def parts(self) -> dict[str, Any]:
        """Returns those that are to be saved in the place of the present ones."""
        return self._parts if self._version == self._replica.version else {}

    def drop(self) -> None:
        self._turns.cancel()
        self._parts, self._marks = {}, []

    def before_forward(self) -> None:
        """The copy must outlast whatever the script computes after its loop."""
        if not self._has_loaded and self._turns.is_in_loop():
            self._check_and_drop()

    def before_passes(self) -> None:
        self._check_and_drop()
        self._turns.note_passes()

    def after_update(self) -> None:
        self.drop()
        self._updates += 1
        self._loads_in_steps, self._has_loaded = self._has_loaded and self._updates > 1, False
        self._turns.note_update()
        if self._changes_after_updates and self._turns.has_loop:
            self._turns.call_at_end_of_turn(self._after_turn)
        else:
            self._marks = self._read_marks()
            self._keep(self._replica.state.values({"model"}))

    def _after_turn(self) -> None:
        """A load that only some steps have, as on a plateau, is no part of the last one."""
        if self._loads_in_steps or not self._has_loaded:
            self._keep(self._replica.state.values({"model"}))

    def _check_and_drop(self) -> None:
        """The script trains on. Changes through `.data` are looked for in ever fewer steps."""
        may_tell = self._marks and self.parts() and (self._loads_in_steps or not self._has_loaded)
        if may_tell and (self._updates.bit_count() == 1 or self._marks != self._read_marks()):
            now = self._replica.state.values({"model"})["model"]
            if not copies.have_equal_tensors(self._parts["model"], now, self._framework):
                self._changes_after_updates = True
                self._check_has_source()
        self.drop()

    def _check_has_source(self) -> None:
        if not self._turns.has_loop and not self._turns.has_source:
            raise Refusal(
                "the script changes its model after optimizer.step(), and has no source from "
                "which the job could tell where its last step ends; run it from a file"
            )

    def _read_marks(self) -> list[int]:
        return self._framework.versions_of(list(self._replica.weights.values()))

    def _before_load(self, *_: object) -> None:
        """A load that comes in every step is a part of it."""
        replica = self._replica
        if replica.is_loading or self._has_loaded:
            return
        self._has_loaded = True
        if not self._loads_in_steps:
            copied = self.parts()
            self._keep(replica.state.values(replica.state.parts.keys() - copied), to_host=True)
            self._parts |= copied

    def _keep(self, values: dict[str, Any], to_host: bool = False) -> None:
        self._version = self._replica.version
        # The frameworks raise RuntimeError for a lack of memory.
        with contextlib.suppress(MemoryError, RuntimeError):
            self._parts = copies.copied(values, self._framework, to_host)

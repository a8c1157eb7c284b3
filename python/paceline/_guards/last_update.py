"""Keeps the trained state of a script that exits in an open step, after changing its model.

DataParallel cannot see where a script's loop ends, and nor can a Job whose iterator is kept in a
variable. Such a script may go on to load its best weights, or to convert its model.
"""

import contextlib
from enum import Enum, auto
from typing import Any

from paceline._errors import Refusal
from paceline._frameworks.hooks import hook_method, weak_hook
from paceline._replica import copies
from paceline._replica.replica import Replica
from paceline._script.turns import Lines, Turns


class _Copied(Enum):
    AFTER_UPDATE = auto()
    AFTER_INNERMOST_TURN = auto()
    AFTER_OUTERMOST_TURN = auto()


class LastUpdate:
    """The model is copied after each update, and the whole state just before a load.

    A copy lasts until the next step's passes, since a forward pass need not lead to one. If the
    model has changed by then, as by a clamp, that is a part of the script's steps.
    From then on the copy is made where a turn of the
    script's loop ends: of the innermost if the first step has such a change, and of the outermost
    if it comes later, as at the end of an epoch.
    """

    def __init__(self, replica: Replica, at_start: Lines) -> None:
        self._replica, self._framework = replica, replica.framework
        self._turns = Turns(at_start)
        self._when = _Copied.AFTER_UPDATE
        self._parts: dict[str, Any] = {}
        self._marks: list[object] = []
        self._updates = 0
        self._has_loaded = self._loads_in_steps = self._compares_all = False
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
        """The pass will change the buffers, so the model is compared now."""
        if not self._has_loaded and self._turns.is_in_loop() and self._has_changed():
            self._copy_later_from_now_on()
            self._copy_model()

    def before_passes(self) -> None:
        if self._has_changed():
            self._copy_later_from_now_on()
        self.drop()
        self._turns.note_passes()

    def after_update(self) -> None:
        self.drop()
        self._updates += 1
        self._compares_all = self._updates.bit_count() == 1
        self._loads_in_steps, self._has_loaded = self._has_loaded and self._updates > 1, False
        self._turns.note_update()
        if self._when is _Copied.AFTER_UPDATE or not self._turns.has_loop:
            self._copy_model()
        else:
            outermost = self._when is _Copied.AFTER_OUTERMOST_TURN
            self._turns.call_at_end_of_turn(self._copy_model, outermost)

    def _copy_model(self) -> None:
        """A load that only some steps have, as on a plateau, is no part of the last one."""
        if self._loads_in_steps or not self._has_loaded:
            self._marks = self._read_marks()
            self._keep(self._replica.state.values({"model"}))

    def _has_changed(self) -> bool:
        """All values are compared only in ever fewer steps."""
        compares_all, self._compares_all = self._compares_all, False
        may_tell = self._marks and self.parts() and (self._loads_in_steps or not self._has_loaded)
        if not may_tell or not (compares_all or self._marks != self._read_marks()):
            return False
        now = self._replica.state.values({"model"})["model"]
        return not copies.have_equal_tensors(self._parts["model"], now, self._framework)

    def _copy_later_from_now_on(self) -> None:
        is_early = self._updates <= max(2, len(self._replica.optimizers))
        is_first = is_early and self._when is _Copied.AFTER_UPDATE
        self._when = _Copied.AFTER_INNERMOST_TURN if is_first else _Copied.AFTER_OUTERMOST_TURN
        if not self._turns.has_source:
            raise Refusal(
                "the script changes its model after optimizer.step(), and has no source from "
                "which the job could tell where its last step ends; run it from a file"
            )

    def _read_marks(self) -> list[object]:
        """A change through `.data` shows only in the values."""
        versions = self._framework.versions_of(list(self._replica.weights.values()))
        return [versions, self._replica.gradients.fingerprint()]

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

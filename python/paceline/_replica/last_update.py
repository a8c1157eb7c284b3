"""Keeps the trained state of a script that exits in an open step, after changing its model.

DataParallel cannot see where a script's loop ends, and nor can a Job whose iterator is kept in a
variable. Such a script may go on to load its best weights, or to convert its model.
"""

import contextlib
from typing import Any

from paceline._frameworks.base import Tensor
from paceline._frameworks.hooks import hook_method, weak_hook
from paceline._replica import copies
from paceline._replica.replica import Replica

_COMPARED_BYTES = 1024


class LastUpdate:
    """The state is copied just before a load or a conversion. With `copies_model`, the model is
    also copied after each update, since nothing announces a change in place.

    That ends once the script has changed its weights and then trained on, as after a clamp. Such a
    change is a part of its steps.
    """

    def __init__(self, replica: Replica, copies_model: bool) -> None:
        self._replica, self._framework = replica, replica.framework
        self._copies_model = copies_model
        self._parts: dict[str, Any] = {}
        self._weights: list[bytes] = []
        self._has_all_parts = self._changes_in_steps = False
        self._calls: set[str] = set()
        self._last_calls: set[str] = set()
        self._version = replica.version
        names = self._framework.overwrite_names
        for owner in (replica.model, *replica.optimizers):
            for name in names:
                hook_method(owner, name, weak_hook(self._before_overwrite, name))

    def parts(self) -> dict[str, Any]:
        """Returns those that are to be saved in the place of the present ones."""
        return self._parts if self._version == self._replica.version else {}

    def drop(self) -> None:
        self._parts, self._has_all_parts = {}, False

    def after_update(self) -> None:
        self.drop()
        if self._copies_model:
            self._copy({"model"}, [])

    def before_passes(self) -> None:
        """The script trains on."""
        if self._copies_model and self.parts():
            self._changes_in_steps = self._weights != self._read_weights()
        self._last_calls, self._calls = self._calls, set()
        self.drop()

    def _before_overwrite(self, name: str, *_: object) -> None:
        """A call that comes in every step, as of `model.to(device)`, is not worth a copy."""
        replica = self._replica
        if replica.is_loading:
            return
        self._calls.add(name)
        if name not in self._last_calls and not (self._has_all_parts and self.parts()):
            kept = self.parts()
            self._copy(set(replica.state.parts), [] if self._copies_model else self._buffer_pairs())
            self._parts, self._has_all_parts = self._parts | kept, True

    def _buffer_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """A forward pass since the last step must not change the buffers that are saved."""
        return [(each.place.find(), each.copy) for each in self._replica.buffers.combined]

    def _copy(self, names: set[str], pairs: list[tuple[Tensor, Tensor]]) -> None:
        if self._changes_in_steps:
            return
        self._version = self._replica.version
        self._weights = self._read_weights() if self._copies_model else []
        # The frameworks raise RuntimeError for a lack of memory.
        with contextlib.suppress(MemoryError, RuntimeError):
            values = copies.substituted(self._replica.state.values(names), self._framework, pairs)
            self._parts = copies.copied(values, self._framework, to_host=True)

    def _read_weights(self) -> list[bytes]:
        weights = (each.tensor for each in self._replica.gradients.parameters)
        return self._framework.bytes_of([e for e in weights if e.is_contiguous()], _COMPARED_BYTES)

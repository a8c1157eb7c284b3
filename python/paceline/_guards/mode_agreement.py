"""Finds workers that compute one step with other modules in train mode, other weights frozen, or
other values in their modules' attributes.

Each adds hashes of those, and their negatives, to a segment that takes the maximum.
"""

import ctypes
import zlib

from paceline._binding import abi
from paceline._binding.abi import Role
from paceline._errors import Refusal
from paceline._replica.replica import Replica

_THOROUGH_GAP = 16
_NAMES_SHOWN = 6
# It is below every hash and its negative, and so leaves the maximum to the others.
_LOWEST = -(2**32)


class ModeAgreement:
    def __init__(self, replica: Replica) -> None:
        self._handle, self._modes = replica.handle, replica.modes
        self._attributes = replica.attributes
        self._segment = replica.handle.add_segment("(modes)", Role.MAXIMUM, "int64", (4,))
        self._hashes = (ctypes.c_int64 * 4)()
        self._train_mode = self._frozen = ""
        self._is_due = self._reads_again = False
        # A script that changes the modes in its passes may well let them depend on the data.
        self._is_comparable = not replica.handle.is_async

    def begin_passes(self, step: int) -> None:
        """Reading a large model's flags again takes time, so most steps do without."""
        modes, previous = self._modes, self._train_mode
        self._train_mode, self._is_due = modes.in_last_passes, not self._handle.is_async
        is_thorough = self._is_comparable and (step < _THOROUGH_GAP or step % _THOROUGH_GAP == 0)
        self._frozen = modes.requires_grad() if is_thorough else ""
        self._reads_again = is_thorough or self._train_mode != previous

    def end_pass(self) -> None:
        """Only a step's first pass on each worker is looked at."""
        if not self._is_due:
            return
        self._is_due, modes = False, self._modes
        before = self._train_mode + self._frozen
        if self._reads_again and self._is_comparable:
            frozen = modes.requires_grad() if self._frozen else ""
            self._is_comparable = before == modes.train_mode() + frozen
        of_attributes = zlib.crc32(self._attributes.text().encode(errors="replace"))
        of_modes = zlib.crc32(before.encode())
        pair = [of_modes, -of_modes] if self._is_comparable else [_LOWEST] * 2
        self._hashes[:] = [*pair, of_attributes, -of_attributes]
        self._handle.call(abi.pace_add, self._segment, self._hashes)

    def check(self) -> None:
        self._hashes[:] = [0] * 4
        self._handle.call(abi.pace_read, self._segment, self._hashes, None)
        if self._hashes[0] > -self._hashes[1]:
            raise Refusal(
                "the workers have computed this step with different modules in train mode, or "
                "different parameters frozen; change those alike on every worker, and call "
                "model.train() after a validation on the leader"
            )
        if self._hashes[2] > -self._hashes[3]:
            names = ", ".join(each.name for each in self._attributes.changed()[:_NAMES_SHOWN])
            raise Refusal(
                "the workers have computed this step with different values in a module's attribute "
                f"(this one has changed {names or 'none'}); change it alike on every worker, or if "
                'it does not affect the training, give Job(..., buffers={"NAME": "local"})'
            )

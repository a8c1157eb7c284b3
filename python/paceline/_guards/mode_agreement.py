"""Finds workers that compute one step with other modules in train mode, or other weights frozen.

Each adds a hash of its modes, and the negative of that, to a segment that takes the maximum.
"""

import ctypes
import zlib

from paceline._binding import abi
from paceline._binding.abi import Role
from paceline._errors import Refusal
from paceline._replica.replica import Replica

_THOROUGH_GAP = 16


class ModeAgreement:
    def __init__(self, replica: Replica) -> None:
        self._handle, self._modes = replica.handle, replica.modes
        self._segment = replica.handle.add_segment("(modes)", Role.MAXIMUM, "int64", (2,))
        self._hashes = (ctypes.c_int64 * 2)()
        self._train_mode = self._frozen = ""
        self._is_due = self._reads_again = False
        # A script that changes the modes in its passes may well let them depend on the data.
        self._is_comparable = not replica.handle.is_async

    def begin_passes(self, step: int) -> None:
        """Reading a large model's flags again takes time, so most steps do without."""
        modes, previous = self._modes, self._train_mode
        self._train_mode, self._is_due = modes.in_last_passes, self._is_comparable
        is_thorough = self._is_due and (step < _THOROUGH_GAP or step % _THOROUGH_GAP == 0)
        self._frozen = modes.requires_grad() if is_thorough else ""
        self._reads_again = is_thorough or self._train_mode != previous

    def end_pass(self) -> None:
        """Only a step's first pass on each worker is looked at."""
        if not self._is_due:
            return
        self._is_due, modes = False, self._modes
        before = self._train_mode + self._frozen
        if self._reads_again:
            frozen = modes.requires_grad() if self._frozen else ""
            self._is_comparable = before == modes.train_mode() + frozen
        if self._is_comparable:
            number = zlib.crc32(before.encode())
            self._hashes[:] = [number, -number]
            self._handle.call(abi.pace_add, self._segment, self._hashes)

    def check(self) -> None:
        self._hashes[:] = [0, 0]
        self._handle.call(abi.pace_read, self._segment, self._hashes, None)
        if self._hashes[0] != -self._hashes[1]:
            raise Refusal(
                "the workers have computed this step with different modules in train mode, or "
                "different parameters frozen; change those alike on every worker, and call "
                "model.train() after a validation on the leader"
            )

"""Finds workers that compute one step with other modules in train mode, or other weights frozen.

Each adds a hash of its modes, and the negative of that, to a segment that takes the maximum.
"""

import ctypes
import zlib

from paceline._binding import abi
from paceline._binding.abi import Role
from paceline._errors import Refusal
from paceline._replica.replica import Replica


class ModeAgreement:
    def __init__(self, replica: Replica) -> None:
        self._handle, self._modes = replica.handle, replica.modes
        self._segment = replica.handle.add_segment("(modes)", Role.MAXIMUM, "int64", (2,))
        self._hashes = (ctypes.c_int64 * 2)()
        self._before: str | None = None
        # A script that changes the modes in its passes may well let them depend on the data.
        self._is_comparable = not replica.handle.is_async

    def _text(self) -> str:
        return self._modes.train_mode() + self._modes.requires_grad()

    def begin_passes(self) -> None:
        self._before = self._text() if self._is_comparable else None

    def end_pass(self) -> None:
        """Only a step's first pass on each worker is looked at."""
        before, self._before = self._before, None
        if before is None:
            return
        self._is_comparable = before == self._text()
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

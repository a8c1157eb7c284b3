"""A pace_table: some segments, and where the script has a tensor for each."""

import ctypes
from array import array
from collections.abc import Iterable

from paceline._binding import abi


class Table:
    def __init__(self, segments: list[int]) -> None:
        self._segments, self._addresses = array("I", segments), array("Q", [0] * len(segments))
        self._table = abi.Table(count=len(segments))
        self._table.segments = ctypes.cast(self._segments.buffer_info()[0], _SEGMENTS)
        self._table.data = ctypes.cast(self._addresses.buffer_info()[0], _ADDRESSES)
        # A view keeps the array from moving, and refuses another length.
        self._view = memoryview(self._addresses)

    def at(self, addresses: Iterable[int]) -> abi.Table:
        """Takes 0 for a segment that is left out. The caller keeps the tensors alive."""
        self._view[:] = array("Q", addresses)
        return self._table


_SEGMENTS, _ADDRESSES = ctypes.POINTER(ctypes.c_uint32), ctypes.POINTER(ctypes.c_void_p)

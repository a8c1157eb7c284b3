"""Places in a stream's shards that a worker has passed, for whoever opens the shard next.

A mark's digest shows a shard that does not repeat itself, and its state spares the skipping.
"""

import functools
import struct
from typing import NamedTuple

import numpy as np

from paceline._binding import abi
from paceline._binding.handle import Handle

# Every step carries a mark for each reader.
_MOST_BYTES, _MOST_BYTES_TOGETHER = 2048, 2**18
_HEAD = struct.Struct("<QQQ12sI")
_NO_MARK = np.iinfo("int64").min


class Mark(NamedTuple):
    epoch: int
    shard: int
    chunk: int
    digest: str
    """Of some samples of that chunk."""
    state: bytes
    """The source's before that chunk, encoded, or empty."""


@functools.lru_cache(1024)
def _decode(encoded: bytes) -> Mark:
    epoch, shard, chunk, digest, _ = _HEAD.unpack_from(encoded)
    return Mark(epoch, shard, chunk, digest.decode(), encoded[_HEAD.size :])


class Marks:
    """Each reader's newest mark, as of the last step's result. Async mode keeps none."""

    def __init__(self, handle: Handle, readers: int) -> None:
        self._handle = handle
        self._size = min(_MOST_BYTES, _MOST_BYTES_TOGETHER // readers) // 8 * 8
        self._table = np.empty((readers, self._size // 8), "int64")
        self._segment = handle.add_segment("(marks)", abi.Role.MAXIMUM, "int64", self._table.shape)
        self.encoded: dict[int, bytes] = {}

    def get(self, reader: int) -> Mark | None:
        encoded = self.encoded.get(reader)
        return None if encoded is None else _decode(encoded)

    def is_news(self, reader: int, mark: Mark) -> bool:
        known = self.get(reader)
        return (known is None or known[:3] != mark[:3]) and not self._handle.is_async

    def add(self, reader: int, mark: Mark) -> None:
        """Adds to the open pass. No other slot has this reader's row, so its maximum is this."""
        state = mark.state if _HEAD.size + len(mark.state) <= self._size else b""
        encoded = _HEAD.pack(*mark[:3], mark.digest.encode(), len(state)) + state
        self._table.fill(_NO_MARK)
        self._table[reader] = np.frombuffer(encoded.ljust(self._size, b"\0"), "int64")
        self._handle.call(abi.pace_add, self._segment, self._table.ctypes.data)

    def read_result(self) -> None:
        self._table[:, 0] = _NO_MARK
        self._handle.call(abi.pace_read, self._segment, self._table.ctypes.data, None)
        for reader, epoch in enumerate(self._table[:, 0].tolist()):
            if epoch != _NO_MARK:
                row = self._table[reader].tobytes()
                encoded = row[: _HEAD.size + _HEAD.unpack_from(row)[-1]]
                self.encoded = self.encoded | {reader: encoded}

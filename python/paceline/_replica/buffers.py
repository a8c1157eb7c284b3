"""Moves buffers into a slot's contribution, and out of a step's result."""

import ctypes
from typing import NamedTuple

from paceline._binding import abi, dtypes
from paceline._binding.abi import Role
from paceline._binding.handle import Handle
from paceline._errors import Error
from paceline._frameworks.base import Buffer, Framework, Tensor

# These are the segments that a forward pass has changed, with their new values.
BufferChanges = list[tuple[int, bytes]]


class _Tracked(NamedTuple):
    buffer: Buffer
    segment: int
    copy: Tensor


class Buffers:
    """Keeps a snapshot from the start of the step, since every slot must start from that."""

    def __init__(self, handle: Handle, framework: Framework, buffers: list[Buffer]) -> None:
        self._handle = handle
        self._framework = framework
        self._tracked: list[_Tracked] = []
        for buffer in buffers:
            tensor = getattr(buffer.owner, buffer.attribute)
            dtype, shape = framework.dtype_of(tensor), tuple(tensor.shape)
            is_combined = not dtype.startswith(("float8", "uint64"))
            if is_combined and 0 not in shape and framework.decompose(tensor) is None:
                role = Role.AVERAGE if dtype in dtypes.FLOATS else Role.MAXIMUM
                segment = handle.add_segment(buffer.name, role, dtype, shape)
                copy = framework.empty(dtype, shape, framework.gpu_of(tensor))
                self._tracked.append(_Tracked(buffer, segment, copy))
        self._snapshot: list[bytes] = []

    def _current(self, tracked: _Tracked) -> Tensor:
        tensor = getattr(tracked.buffer.owner, tracked.buffer.attribute)
        if tensor is None or (tensor.shape, tensor.dtype) != (
            tracked.copy.shape,
            tracked.copy.dtype,
        ):
            raise Error(
                f"the shape or type of the buffer {tracked.buffer.name} has changed since the job "
                "was made; keep them fixed, or register it as not persistent"
            )
        return tensor

    def snapshot(self) -> None:
        for each in self._tracked:
            self._framework.assign(each.copy, self._current(each))
        self._snapshot = self._framework.bytes_of([each.copy for each in self._tracked])

    def take_changes(self) -> BufferChanges:
        """Restores the snapshot, and returns the values that differed from it."""
        changes = []
        values = self._framework.bytes_of([self._current(each) for each in self._tracked])
        for each, value, before in zip(self._tracked, values, self._snapshot, strict=True):
            if value != before:
                changes.append((each.segment, value))
                self._framework.assign(self._current(each), each.copy)
        return changes

    def add(self, changes: BufferChanges) -> None:
        for segment, value in changes:
            self._handle.call(abi.pace_add, segment, value)

    def read_result(self) -> None:
        framework, touched = self._framework, ctypes.c_bool()
        for each in self._tracked:
            value = framework.empty(
                framework.dtype_of(each.copy), each.copy.shape, framework.gpu_of(each.copy)
            )
            self._handle.call(abi.pace_read, each.segment, value.data_ptr(), touched)
            if touched:
                framework.assign(self._current(each), value)

    def segments(self) -> list[tuple[int, Buffer]]:
        return [(each.segment, each.buffer) for each in self._tracked]

    def copies(self) -> list[tuple[Buffer, Tensor]]:
        return [(each.buffer, self._current(each).clone()) for each in self._tracked]

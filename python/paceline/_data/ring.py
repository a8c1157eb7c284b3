"""Shared buffers in which a loader hands over its tensors, so that the worker copies nothing.

The script gets views of a buffer. The loader fills that again only once all of them are gone, and
the GPU has read them. While a script keeps too many, tensors come through the socket.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

from paceline._binding import dtypes
from paceline._frameworks.base import Form, Framework, Tensor
from paceline._process.forks import before_fork

_MOST_BUFFERS = 6
# Less than this fits into the socket's own buffer.
_LEAST_BYTES = 64 * 1024
_ALIGNMENT = 64


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Filled(NamedTuple):
    number: int
    new_file: int | None
    """The descriptor of a buffer that the worker has not seen. The receiver closes it."""


class Filler:
    """The loader's side."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._buffers: dict[int, mmap.mmap] = {}
        self._free = set(range(_MOST_BUFFERS if framework.has_views else 0))

    def take_back(self, free: list[int], to_replace: list[int]) -> None:
        self._free.update(free)
        for number in to_replace:
            del self._buffers[number]

    def fill(self, tensors: list[Tensor]) -> Filled | None:
        memories = list(map(self._framework.memory_of, tensors))
        size = sum(_aligned(len(each)) for each in memories)
        if size < _LEAST_BYTES or not self._free:
            return None
        number, new_file = min(self._free), None
        if len(self._buffers.get(number, b"")) < size:
            new_file = os.memfd_create("paceline-batch")
            # Batches of text vary in size.
            os.ftruncate(new_file, size + size // 4)
            self._buffers[number] = mmap.mmap(new_file, 0)
        offset = 0
        for memory in memories:
            self._buffers[number][offset : offset + len(memory)] = memory
            offset += _aligned(len(memory))
        self._free.remove(number)
        return Filled(number, new_file)


class _Mapping(mmap.mmap):
    """Unlike its base, it can be referred to weakly before it is unmapped."""


class Views:
    """Makes the tensors of one answer, in their order."""

    def __init__(self, framework: Framework, memory: object) -> None:
        self._framework, self._memory, self._offset = framework, memory, 0

    def next_tensor(self, dtype: str, shape: tuple[int, ...]) -> Tensor:
        (view,) = self._framework.views_of(self._memory, [self._offset], [Form(dtype, shape)])
        self._offset += _aligned(view.numel() * dtypes.ITEM_SIZES[dtype])
        return view


class Reader:
    """The worker's side."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._buffers: dict[int, _Mapping] = {}
        self._lent: dict[int, Callable[[], object]] = {}
        self._in_use_by_gpu: dict[int, Callable[[], bool]] = {}
        self._forked: set[int] = set()
        before_fork(self._note_fork)

    def _note_fork(self) -> None:
        """A child may read them for as long as it lives, so they are never filled again."""
        self._forked |= {number for number, memory in self._lent.items() if memory() is not None}

    def open(self, filled: Filled) -> Views:
        if filled.new_file is not None:
            with open(filled.new_file, "r+b", buffering=0) as file:
                mapping = self._buffers[filled.number] = _Mapping(file.fileno(), 0)
            self._framework.pin(mapping)
        mapping = self._buffers[filled.number]
        memory = (ctypes.c_char * len(mapping)).from_buffer(mapping)
        self._lent[filled.number] = weakref.ref(memory)
        return Views(self._framework, memory)

    def take_free(self) -> tuple[list[int], list[int]]:
        """The buffers that have come free since the last call, and those of them to replace."""
        for number in [number for number, memory in self._lent.items() if memory() is None]:
            del self._lent[number]
            self._in_use_by_gpu[number] = self._framework.mark_stream()
        free = [number for number, is_done in self._in_use_by_gpu.items() if is_done()]
        for number in free:
            del self._in_use_by_gpu[number]
        to_replace = sorted(self._forked.intersection(free))
        self._forked.difference_update(free)
        return free, to_replace

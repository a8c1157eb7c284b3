"""A pace_group and its tasks, whose failures become exceptions."""

import ctypes
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from paceline._binding import abi
from paceline._binding.library import WAIT_MS
from paceline._errors import Error


def _raise(status: int, text: bytes) -> None:
    kind = {abi.INVALID: ValueError, abi.NO_MEMORY: MemoryError}.get(status, Error)
    raise kind(text.decode(errors="replace"))


class Task:
    def __init__(self, pointer: ctypes.c_void_p) -> None:
        self._pointer = pointer
        # At exit, another thread may still be waiting for the task.
        weakref.finalize(self, abi.pace_task_free, pointer).atexit = False

    def poll(self, timeout_ms: int) -> bool:
        """Returns whether the task is done. Even an endless wait returns soon, for signals."""
        status = abi.pace_task_wait(self._pointer, timeout_ms)
        if status < 0:
            _raise(status, abi.pace_task_error(self._pointer))
        return bool(status == abi.OK)

    def source(self) -> int:
        return int(abi.pace_task_source(self._pointer))


class Group:
    """A group has no finalizer, because a script that fails must not look as if it had left."""

    def __init__(self, pointer: ctypes.c_void_p) -> None:
        self._pointer: ctypes.c_void_p | None = pointer
        self._lock = threading.RLock()
        # Remembering that the library is set to the host saves a small operation two calls.
        self._is_on_host = False
        self.rank = int(abi.pace_group_rank(pointer))
        self.size = int(abi.pace_group_size(pointer))

    def _check(self, status: int) -> None:
        if status < 0:
            _raise(status, abi.pace_group_error(self._pointer))

    def subset(self, ranks: list[int]) -> "Group":
        pointer = ctypes.c_void_p()
        listed = (ctypes.c_uint32 * len(ranks))(*ranks)
        with self._lock:
            self._check(abi.pace_group_subset(self._pointer, listed, len(ranks), pointer))
        return Group(pointer)

    def start(
        self,
        function: Callable[..., int],
        arguments: tuple[Any, ...],
        place: tuple[int, int] | None,
        deadline: float,
    ) -> Task:
        """`place` is the GPU of the arguments, and the stream that computes them."""
        pointer = ctypes.c_void_p()
        with self._lock:
            if self._pointer is None:
                raise Error("this group has been destroyed; make a new one")
            if place is not None or not self._is_on_host:
                gpu, stream = place or (-1, None)
                self._check(abi.pace_group_set_gpu(self._pointer, gpu))
                abi.pace_group_set_stream(self._pointer, stream)
                self._is_on_host = place is None
            while (status := function(self._pointer, *arguments, pointer)) == abi.AGAIN:
                if time.monotonic() > deadline:
                    raise Error("no earlier operation ends; `paceline status` shows who is late")
            self._check(status)
        return Task(pointer)

    def close(self, failure: str | None = None) -> None:
        with self._lock:
            if failure is not None:
                abi.pace_group_abort(self._pointer, failure.encode(errors="replace"))
            abi.pace_group_free(self._pointer)
            self._pointer = None


@functools.cache
def world_group() -> Group:
    """Returns the group of all workers, which lasts as long as the process."""
    pointer = ctypes.c_void_p()
    status = abi.pace_group_new(pointer)
    if status < 0:
        text = abi.pace_group_error(pointer)
        abi.pace_group_free(pointer)
        _raise(status, text)
    abi.pace_group_set_wait_ms(pointer, WAIT_MS)
    return Group(pointer)

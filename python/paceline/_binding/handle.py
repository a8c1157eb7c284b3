"""A pace_job, whose failures become exceptions."""

import ctypes
import functools
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any

from paceline._binding import abi, dtypes
from paceline._binding.library import WAIT_MS, uint64_array
from paceline._errors import Error, Stopped


def checked_integer(name: str, value: Any, least: int = 1, bits: int = 64) -> int:
    """Checks an argument's range, because ctypes would wrap a number that does not fit."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; give a whole number") from None
    if not least <= number < 2**bits:
        raise ValueError(f"{name} is {number}; it must be at least {least}, and below 2^{bits}")
    return number


class Handle:
    def __init__(self, **options: int) -> None:
        self._job = ctypes.c_void_p()
        self._pid = os.getpid()
        self._epochs = options.get("epochs", 0)
        self.has_started = False
        """Then the library takes no more of the job's description."""
        settings = abi.Options(manual_state=True, merge_slots=True, wait_ms=WAIT_MS, **options)
        status = abi.pace_job_new(settings, self._job)
        # At exit, generators that are being closed still use the job.
        weakref.finalize(self, abi.pace_job_free, self._job).atexit = False
        if status == abi.INVALID:
            raise ValueError(self._error())
        self._check(status)

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def name(self) -> bytes:
        return bytes(self.query(abi.pace_job_name))

    @property
    def length(self) -> int:
        """The job's steps, or the epochs of a sharded stream that has no limit on them."""
        return int(self.query(abi.pace_job_total_steps)) or self._epochs

    @functools.cached_property
    def is_async(self) -> bool:
        return bool(self.query(abi.pace_job_is_async))

    @functools.cached_property
    def has_local_steps(self) -> bool:
        return bool(self.query(abi.pace_job_local_steps))

    def query(self, function: Callable[..., Any]) -> Any:
        """Calls a function that cannot fail, and so returns no status."""
        return function(self._job)

    def call(self, function: Callable[..., int], *arguments: Any) -> int:
        status = function(self._job, *arguments)
        return status if status == abi.OK else self._check(status)

    def add_segment(self, name: str, role: int, dtype: str, shape: tuple[int, ...]) -> int:
        segment = ctypes.c_uint32()
        described = (dtypes.CODES[dtype], len(shape), uint64_array(shape))
        self.call(abi.pace_segment_add, name.encode(), role, *described, segment)
        return segment.value

    def describe(self, topic: int, name: str, value: str) -> None:
        texts = (text.replace("\0", " ").encode(errors="replace") for text in (name, value))
        self.call(abi.pace_job_describe, topic, *texts)

    def _error(self) -> str:
        return str(abi.pace_job_error(self._job).decode(errors="replace"))

    def _check(self, status: int) -> int:
        if status == abi.STOPPED:
            raise Stopped(self._error())
        if status == abi.NO_MEMORY:
            raise MemoryError(self._error())
        if status < 0:
            raise Error(self._error())
        return status


def total_steps(samples: int, batch_size: int, epochs: int, drop_last: bool = False) -> int:
    """The steps of a job with these settings, as a schedule needs them before the job exists."""
    handle = Handle(
        samples=checked_integer("samples", samples),
        batch_size=checked_integer("batch_size", batch_size, bits=32),
        epochs=checked_integer("epochs", epochs),
        drop_last=drop_last,
    )
    return int(handle.query(abi.pace_job_total_steps))

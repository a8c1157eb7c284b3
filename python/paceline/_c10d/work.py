"""Tasks as PyTorch's Work, and the threads that complete their futures."""

import atexit
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from paceline._binding import abi
from paceline._binding.group import Task
from paceline._binding.library import WAIT_MS
from paceline._errors import Error

_exiting = threading.Event()
_completers: set["Completer"] = set()
os.register_at_fork(after_in_child=_completers.clear)


@dataclass
class PendingOp:
    """The tasks that one call of torch.distributed has started, and the tensors that they use."""

    name: str
    results: list[Any]
    timeout: float
    stream: Any = None  # A GPU's results are written on this stream.
    tasks: list[Task] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)  # The library writes to these.
    finalizers: list[Callable[[], object]] = field(default_factory=list)

    def finalize(self) -> None:
        if not self.finalizers:
            return
        on_stream = torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext()
        with on_stream, torch.inference_mode(any(map(torch.is_inference, self.outputs))):
            for finalizer in self.finalizers:
                finalizer()


class Work(distributed.Work):
    """`before` finishes what was started earlier, as scripts for NCCL and barriers expect."""

    def __init__(
        self, pending: PendingOp, completer: "Completer", before: Callable[["Work"], None]
    ) -> None:
        super().__init__()
        self._pending = pending
        self._completer = completer
        self._before = before
        self._lock = threading.Lock()
        self._done = False
        self._error: Exception | None = None
        self._future: Any = None

    def poll(self, timeout_ms: int) -> bool:
        if self._done:
            return True
        try:
            if not all(task.poll(timeout_ms) for task in self._pending.tasks):
                return False
            with self._lock:
                if not self._done:
                    self._pending.finalize()
                    self._done = True
        except (RuntimeError, ValueError, MemoryError) as error:
            self._error, self._done = error, True
        return True

    def finish(self, seconds: float | None = None) -> None:
        """Only a wait without a time-out of its own can be part of a deadlock."""
        limit = self._pending.timeout if seconds is None else seconds
        deadline = time.monotonic() + limit
        left = limit
        while not self.poll(abi.FOREVER if seconds is None else _milliseconds(left)):
            if _exiting.is_set() and isinstance(threading.current_thread(), Completer):
                raise Error("the script is exiting")
            if (left := deadline - time.monotonic()) <= 0:
                raise Error(
                    f"{self._pending.name} has timed out after {limit:g} seconds; see with "
                    "`paceline status` who is late, or give it a longer timeout"
                )

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.finish(timeout.total_seconds() if timeout else None)
        if self._error is not None:
            raise self._error
        self._before(self)
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if (stream := self._pending.stream) is not None:
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def is_completed(self) -> bool:
        return self.poll(0)

    def is_success(self) -> bool:
        return self.poll(0) and self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Any]:
        self.wait()
        return self._pending.results

    def source_rank(self) -> int:
        return self._pending.tasks[0].source()

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is None:
            stream = self._pending.stream
            promise: Any = torch.futures.Future(devices=[stream.device] if stream else None)
            # PyTorch's C++ sees a failure only if a callback has raised it.
            self._future = promise.then(lambda done: done.value())
            self._completer.add(lambda: self._complete(promise))
        return self._future

    def _complete(self, promise: Any) -> None:
        stream = self._pending.stream
        if stream is not None:
            # A new thread is on GPU 0, and would make a context there when it leaves the stream.
            torch.cuda.set_device(stream.device)
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            try:
                results = self.result()
            except (RuntimeError, ValueError, MemoryError) as error:
                promise.set_exception(error)
            else:
                promise.set_result(results)


def _milliseconds(seconds: float) -> int:
    return min(WAIT_MS, int(seconds * 1000) + 1)


class Completer(threading.Thread):
    """Completes futures in order. The thread starts with the first future."""

    def __init__(self, once: bool = False) -> None:
        super().__init__(name="paceline-futures", daemon=True)
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._once = once
        self._closed = False

    def add(self, complete: Callable[[], None]) -> None:
        with self._lock:
            # A future's callback may wait for a new future, as DDP's PowerSGD hook does.
            now = self._closed or _exiting.is_set() or threading.current_thread() is self
            if not now:
                self._queue.put(complete)
            if not now and self.ident is None:
                _completers.add(self)
                self.start()
        if now:
            complete()
        elif self._once:
            self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._queue.put(None)

    def run(self) -> None:
        for complete in iter(self._queue.get, None):
            complete()
            del complete
        _completers.discard(self)


@atexit.register
def _join_completers() -> None:
    """A thread that is inside PyTorch while Python shuts down would abort the process."""
    _exiting.set()
    for completer in list(_completers):
        completer.close()
        completer.join()

"""Forked processes that load slots ahead of time.

They only save time. Whatever one fails to deliver the worker loads itself, which also gives an
error in the user's dataset its own traceback.
"""

import io
import os
import pickle
import queue
import select
import signal
import socket
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from paceline._frameworks.base import Framework

# The slots that one loader is asked for at a time.
DEPTH = 2


class Order(NamedTuple):
    step: int
    slot: int
    seed: int
    indices: list[int]


Load = Callable[[Order], Any]


class _Line:
    """Carries pickles between a worker and its own child. Tensors go straight into place."""

    def __init__(self, end: socket.socket, framework: Framework) -> None:
        self.end = end
        self._framework = framework

    def pack(self, value: Any) -> list[Any]:
        framework, tensors = self._framework, []

        class Pickler(pickle.Pickler):
            def persistent_id(self, item: Any) -> Any:
                if not framework.is_plain_tensor(item) or framework.take_apart(item) is not None:
                    return None
                if framework.problem_with(item) or not item.is_contiguous():
                    return None
                tensors.append(item)
                return framework.dtype_of(item), tuple(item.shape)

        head = io.BytesIO()
        Pickler(head, pickle.HIGHEST_PROTOCOL).dump(value)
        return [head.getvalue(), *tensors]

    def send(self, packed: list[Any]) -> None:
        head, *tensors = packed
        self.end.sendall(len(head).to_bytes(8, "little") + head, socket.MSG_NOSIGNAL)
        for tensor in tensors:
            self.end.sendall(self._framework.memory_of(tensor), socket.MSG_NOSIGNAL)

    def _fill(self, memory: memoryview) -> memoryview:
        rest = memory
        while rest:
            count = self.end.recv_into(rest)
            if count == 0:
                raise EOFError("it has died")
            rest = rest[count:]
        return memory

    def receive(self) -> Any:
        framework, fill = self._framework, self._fill

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, description: Any) -> Any:
                tensor = framework.empty(*description)
                fill(framework.memory_of(tensor))
                return tensor

        size = int.from_bytes(fill(memoryview(bytearray(8))), "little")
        return Unpickler(io.BytesIO(fill(memoryview(bytearray(size))))).load()


def _serve(line: _Line, load: Load, framework: Framework) -> NoReturn:
    orders: queue.SimpleQueue[Order] = queue.SimpleQueue()

    def listen() -> None:
        """Ends the process with the worker, even if the dataset is stuck."""
        try:
            while True:
                orders.put(line.receive())
        finally:
            os._exit(0)

    # These reach the whole process group, and the worker still needs data while it hands over.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    framework.enter_child()
    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            packed = line.pack((None, load(orders.get())))
        except Exception as error:
            packed = line.pack((f"{type(error).__name__}: {error}", None))
        sys.stdout.flush()
        line.send(packed)


def _end(pid: int, parent: int, end: socket.socket) -> None:
    end.close()
    if os.getpid() != parent:
        return
    try:
        # The script may have reaped it, and then the number is no longer ours.
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    except ChildProcessError:
        pass


class _Loader:
    def __init__(self, load: Load, framework: Framework, others: list["_Loader"]) -> None:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)
        theirs.setblocking(True)
        sys.stdout.flush()
        sys.stderr.flush()
        pid = os.fork()
        if pid == 0:
            try:
                for end in (ours, *(other.line.end for other in others)):
                    end.close()
                _serve(_Line(theirs, framework), load, framework)
            finally:
                os._exit(1)
        theirs.close()
        self.line: _Line = _Line(ours, framework)
        self.asked: deque[Order] = deque()
        self.end = weakref.finalize(self, _end, pid, os.getpid(), ours)

    def ask(self, order: Order) -> None:
        self.asked.append(order)
        self.line.send(self.line.pack(order))

    def has_answer(self) -> bool:
        poll = select.poll()
        poll.register(self.line.end, select.POLLIN)
        return bool(poll.poll(0))

    def take(self) -> tuple[Order, str | None, Any]:
        return (self.asked.popleft(), *self.line.receive())


class Loaders:
    def __init__(self, count: int, load: Load, framework: Framework) -> None:
        self.count = count
        self._load = load
        self._framework = framework
        self._loaders: list[_Loader] = []

    def close(self) -> None:
        while self._loaders:
            self._loaders.pop().end()

    def get(self, wanted: list[Order]) -> Any:
        """The data of the first order. The others will probably be wanted next."""
        try:
            problem, data = self._fetch(wanted)
        except (EOFError, ConnectionError):
            self.close()
            problem = "a loader has died"
        except BaseException:
            # An answer may be half read.
            self.close()
            raise
        if problem is not None:
            data = self._load(wanted[0])
            warnings.warn(f"this worker has loaded a slot itself, since {problem}", stacklevel=1)
        return data

    def _fetch(self, wanted: list[Order]) -> tuple[str | None, Any]:
        while len(self._loaders) < self.count:
            self._loaders.append(_Loader(self._load, self._framework, self._loaders))
        for loader in self._loaders:
            while loader.asked and loader.asked[0] not in wanted and loader.has_answer():
                loader.take()
        for order in wanted:
            idlest = min(self._loaders, key=lambda loader: len(loader.asked))
            has_room = order is wanted[0] or len(idlest.asked) < DEPTH
            if has_room and not any(order in loader.asked for loader in self._loaders):
                idlest.ask(order)
        source = next(loader for loader in self._loaders if wanted[0] in loader.asked)
        while True:
            order, error, data = source.take()
            if order == wanted[0]:
                return error and f"a loader failed with {error}", data

"""Forked processes that load slots ahead of time.

They only save time. What one fails to deliver is asked of new ones. If those fail too, the worker
loads it itself, which gives an error in the user's dataset its own traceback. It then forks no
more, because new loaders would share any file that the dataset has opened.
"""

import io
import os
import pickle
import queue
import select
import signal
import socket
import struct
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from paceline._data import ring
from paceline._frameworks.base import Framework, Tensor

# A loader has at most this many slots requested ahead.
PREFETCH_DEPTH = 2
_ATTEMPTS = 3
_HEADER, _NO_BUFFER = struct.Struct("<Qq"), -1  # The size of a pickle, and its tensors' buffer.


class Request(NamedTuple):
    step: int
    slot: int
    seed: int
    indices: list[int]


Load = Callable[[Any], Any]


class Routing(NamedTuple):
    """For data that is read from front to back, where a loader keeps its place."""

    lane: Callable[[Any], int]
    """The requests of one lane go to one loader."""
    complete: Callable[[Any], Any]
    """Makes what is loaded of a request, as late as possible."""


class _NextTensor:
    """Stands in a pickle for a tensor whose bytes follow it."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, framework: Framework) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._framework = framework
        self.tensors: list[Tensor] = []

    def reducer_override(self, item: Any) -> Any:
        """Unlike persistent_id(), this is not called for each number, text and list."""
        framework = self._framework
        if not framework.is_plain_tensor(item) or framework.decompose(item) is not None:
            return NotImplemented
        if framework.problem_with(item) or not item.is_contiguous():
            return NotImplemented
        self.tensors.append(item)
        return _NextTensor, (framework.dtype_of(item), tuple(item.shape))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, next_tensor: Callable[..., Tensor]) -> None:
        super().__init__(file)
        self._next_tensor = next_tensor

    def find_class(self, module: str, name: str) -> Any:
        is_tensor = (module, name) == (__name__, _NextTensor.__name__)
        return self._next_tensor if is_tensor else super().find_class(module, name)


class _Channel:
    """Carries pickles between a worker and its own child. Tensors go straight into place."""

    def __init__(self, end: socket.socket, framework: Framework) -> None:
        self.socket = end
        self.ring = ring.Reader(framework)
        self._framework = framework

    def pack(self, value: Any) -> list[Any]:
        pickler = _Pickler(head := io.BytesIO(), self._framework)
        pickler.dump(value)
        return [head.getvalue(), *pickler.tensors]

    def send(self, packed: list[Any], filled: ring.Filled | None = None) -> None:
        """`filled` is the buffer that has the tensors."""
        head, *tensors = packed
        number, new_file = filled or (_NO_BUFFER, None)
        files = [] if new_file is None else [new_file]
        # socket.send_fds() would drop the flag.
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", e)) for e in files]
        self.socket.sendmsg([_HEADER.pack(len(head), number)], rights, socket.MSG_NOSIGNAL)
        deque(map(os.close, files), 0)
        self.socket.sendall(head, socket.MSG_NOSIGNAL)
        for tensor in [] if filled else tensors:
            self.socket.sendall(self._framework.memory_of(tensor), socket.MSG_NOSIGNAL)

    def _fill(self, memory: memoryview) -> memoryview:
        rest = memory
        while rest:
            count = self.socket.recv_into(rest)
            if count == 0:
                raise EOFError("it has died")
            rest = rest[count:]
        return memory

    def _next_tensor(self, dtype: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._framework.empty(dtype, shape)
        self._fill(self._framework.memory_of(tensor))
        return tensor

    def receive(self) -> Any:
        header, files, flags, _ = socket.recv_fds(self.socket, _HEADER.size, 1)
        # A descriptor is cut off if the process has too many open.
        if len(header) < _HEADER.size or flags & socket.MSG_CTRUNC:
            raise EOFError("it has died")
        size, number = _HEADER.unpack(header)
        next_tensor = self._next_tensor
        if number != _NO_BUFFER:
            next_tensor = self.ring.open(ring.Filled(number, next(iter(files), None))).next_tensor
        head = io.BytesIO(self._fill(memoryview(bytearray(size))))
        return _Unpickler(head, next_tensor).load()


def _serve(channel: _Channel, load: Load, framework: Framework) -> NoReturn:
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        """Ends the process with the worker, even if the dataset is stuck."""
        try:
            while True:
                requests.put(channel.receive())
        finally:
            os._exit(0)

    # These signals reach the whole process group, and a worker needs data while it hands over.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    framework.enter_child()
    threading.Thread(target=listen, daemon=True).start()
    filler = ring.Filler(framework)
    while True:
        request, free = requests.get()
        filler.take_back(*free)
        try:
            packed = channel.pack((None, load(request)))
        except Exception as error:
            packed = channel.pack((f"{type(error).__name__}: {error}", None))
        sys.stdout.flush()
        channel.send(packed, filler.fill(packed[1:]))


def _terminate(pid: int, parent: int, end: socket.socket) -> None:
    end.close()
    if os.getpid() != parent:
        return
    try:
        # The script may have reaped the loader, and then its pid is no longer ours.
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    except ChildProcessError:
        pass


# A loader that inherited one of these would hide the worker's death from another.
_workers_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class _Loader:
    def __init__(self, load: Load, framework: Framework) -> None:
        ours, theirs = socket.socketpair()
        _workers_ends.add(ours)
        ours.setblocking(True)
        theirs.setblocking(True)
        sys.stdout.flush()
        sys.stderr.flush()
        pid = os.fork()
        if pid == 0:
            try:
                for end in list(_workers_ends):
                    end.close()
                _serve(_Channel(theirs, framework), load, framework)
            finally:
                os._exit(1)
        theirs.close()
        self.channel: _Channel = _Channel(ours, framework)
        self.pending: deque[Any] = deque()
        self.terminate = weakref.finalize(self, _terminate, pid, os.getpid(), ours)

    def submit(self, request: Any, message: Any) -> None:
        self.pending.append(request)
        self.channel.send(self.channel.pack((message, self.channel.ring.take_free())))

    def has_answer(self) -> bool:
        poll = select.poll()
        poll.register(self.channel.socket, select.POLLIN)
        return bool(poll.poll(0))

    def take(self) -> tuple[Any, str | None, Any]:
        return (self.pending.popleft(), *self.channel.receive())


class Loaders:
    def __init__(
        self, count: int, load: Load, framework: Framework, routing: Routing | None = None
    ) -> None:
        self.count, self.depth = count, PREFETCH_DEPTH
        self._routing = routing
        self._load = load
        self._framework = framework
        self._loaders: list[_Loader] = []
        self.has_given_up = False

    def close(self) -> None:
        while self._loaders:
            self._loaders.pop().terminate()

    def get(self, wanted: list[Any]) -> Any:
        """Returns the data of the first request, and prefetches for the others."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                problem, data = self._fetch(wanted)
            except (EOFError, ConnectionError):
                problem = "a loader has died"
            except BaseException:
                # An answer may be half read.
                self.close()
                raise
            if problem is None:
                return data
            self.close()
            if attempt == 1:
                warnings.warn(f"this worker starts new loaders, since {problem}", stacklevel=1)
            # Without prefetching, a bad sample of a later slot cannot cost this one.
            wanted = wanted[:1]
        self.give_up()
        data = self._load(self._message(wanted[0]))
        warnings.warn(f"this worker now loads all its slots itself, since {problem}", stacklevel=1)
        return data

    def give_up(self) -> None:
        self.count, self.has_given_up = 0, True

    def _message(self, request: Any) -> Any:
        return request if self._routing is None else self._routing.complete(request)

    def _choose(self, request: Any) -> _Loader:
        if self._routing is None:
            return min(self._loaders, key=lambda loader: len(loader.pending))
        return self._loaders[self._routing.lane(request) % self.count]

    def _fetch(self, wanted: list[Any]) -> tuple[str | None, Any]:
        while len(self._loaders) < self.count:
            self._loaders.append(_Loader(self._load, self._framework))
        for loader in self._loaders:
            while loader.pending and loader.pending[0] not in wanted and loader.has_answer():
                loader.take()
        pending = [each for loader in self._loaders for each in loader.pending]
        for request in (each for each in wanted if each not in pending):
            loader = self._choose(request)
            if request is wanted[0] or len(loader.pending) < self.depth:
                loader.submit(request, self._message(request))
        source = next(loader for loader in self._loaders if wanted[0] in loader.pending)
        while True:
            request, error, data = source.take()
            if request == wanted[0]:
                return error and f"a loader failed with {error}", data

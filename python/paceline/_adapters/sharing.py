"""Work that happens once for the whole job, and work that the workers divide.

One worker is the *main* one, which a script takes for rank 0. It has the progress bar and the
loggers, and writes the files. That is whoever ran the last call of `once`, which the coordinator
gives to the leader if it can, and to another worker if that one dies in it.

A script may make a call on the main worker alone, so every map here has a name.
"""

import contextlib
import ctypes
import functools
import os
import struct
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from paceline._adapters.packing import pack, unpack
from paceline._binding import abi
from paceline._binding.library import memory_at
from paceline._data import rng
from paceline._data.rng import Purpose
from paceline._engine.engine import Engine
from paceline._engine.map import exchange, preserving_modes_and_buffers
from paceline._frameworks.torch import Torch
from paceline._process.environment import is_supervised

# A map's values may have 4 MiB together, and are kept in the job's database.
_MOST_INLINE_BYTES = 2**18
_MOST_ONCE_BYTES = 2**21
_ID = struct.Struct("<2Q")
_INLINE, _OBJECT, _GONE = b"i", b"o", b"g"


class Reporters:
    """An adapter's progress bar and loggers. A *run* says where those write, as a plain dict."""

    def on_role(self, is_main: bool) -> None:
        """Tells the framework whether this worker is rank 0."""

    def run(self) -> dict[str, Any]:
        """Is called on the main worker."""
        return {}

    def adopt(self, run: dict[str, Any]) -> None:
        """Is called on every worker."""

    def start(self, run: dict[str, Any]) -> None:
        """Goes on with the run on this worker."""

    def stop(self) -> None:
        """Another worker has become the main one."""


class Once(NamedTuple):
    value: Any
    has_run_here: bool


class Shared:
    """The values of a shared map. Each call has several parts, which are fetched when needed."""

    def __init__(self, load: Callable[[int, int], Any], count: int) -> None:
        self._load, self._count = load, count

    def part(self, number: int) -> Iterator[Any]:
        return (self._load(call, number) for call in range(self._count))


class Sharing:
    def __init__(self) -> None:
        self.is_main = not is_supervised() or os.environ.get("PACELINE_LEADER") == "1"
        self.began_as_main = self.is_main
        self._reporters = Reporters()
        self._engine: Engine | None = None
        self._seed = self._series = 0
        self._is_alone = self._has_left = self._must_finish = self.has_trained = False
        self.awaits_update = False
        """With local steps a map merges the nodes, which cannot be done before a step's update."""
        self._own_name = uuid.uuid4().hex
        self._main_name = ""
        self._run: dict[str, Any] = {}
        self._uses: Counter[str] = Counter()

    @property
    def has_job(self) -> bool:
        return self._engine is not None

    @property
    def is_shared(self) -> bool:
        return self._engine is not None and not (
            self._is_alone or self._has_left or self.awaits_update
        )

    def _merge(self) -> bool:
        """Returns False if the step has been discarded instead."""
        assert self._engine is not None
        self._engine.merge()
        return self._engine.waiter.merged is None or not self._engine.in_discarded_step

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """The other workers are not at this point, so nothing inside it is shared."""
        was, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = was

    # The main worker

    def use(self, reporters: Reporters, has_begun: bool) -> None:
        """Call it before the hooks that begin the training. In a job that has begun, no worker is
        the main one until it has the job's state, which says where the loggers write."""
        self._reporters = reporters
        self._set_role(self.is_main and not has_begun)

    def begin(self, engine: Engine, seed: int) -> None:
        self._engine, self._seed = engine, seed
        if self.is_main:
            self._main_name, self._run = self._own_name, self._reporters.run()

    def leave(self) -> None:
        """After an exception, the hooks that clean up run on this worker alone."""
        self._has_left = True

    def end_training(self) -> None:
        """The main worker may have been lost in the last step, or have yet to be chosen."""
        self.once("the training's end", lambda: None)
        self.has_trained = True

    def insist_on_finishing(self) -> None:
        """From now on the job fails if it loses its main worker."""
        was, self._must_finish = self._must_finish, True
        if self.is_main and not was:
            self._tell_broker()

    def _tell_broker(self) -> None:
        if self._must_finish and self._engine is not None:
            self._engine.replica.handle.call(abi.pace_job_must_finish)

    def begin_step(self) -> None:
        self._uses.clear()
        self.awaits_update = False

    def _set_role(self, is_main: bool) -> None:
        self.is_main = is_main
        self._reporters.on_role(is_main)

    def _become_main(self) -> None:
        if not self.is_main:
            self._set_role(True)
            self._tell_broker()
            self._reporters.start(self._run)

    def follow_leader(self, is_leader: bool) -> None:
        """Hands the role over without a map, and so without a merge of local steps."""
        if is_leader and not self.is_main:
            self._become_main()
            self._main_name = self._own_name
        elif not is_leader:
            self._resign()

    def _resign(self) -> None:
        if self.is_main:
            self._reporters.stop()
            self._set_role(False)

    def get(self) -> list[Any]:
        return [self._main_name, self._run]

    def set(self, value: list[Any]) -> None:
        self._main_name, self._run = value
        if self._main_name != self._own_name:
            self._resign()
        self._reporters.adopt(self._run)

    # Maps

    def _name(self, name: str) -> str:
        self._uses[name] += 1
        return f"{name} {self._uses[name]}"

    def _exchange(self, name: str, count: int, run: Callable[[int], bytes]) -> list[bytes]:
        assert self._engine is not None
        self._engine.waiter.wait(
            abi.pace_map_begin_named, name.encode(errors="replace"), count, True
        )
        with self.alone():
            return exchange(self._engine, run, count)

    def once(self, name: str, action: Callable[[], Any]) -> Once:
        """Every worker gets the value, or None in the place of one that is too large."""
        if not self.is_shared:
            return Once(action() if self.is_main else None, self.is_main)
        if not self._merge():
            return Once(None, False)
        has_run_here = False

        def run(_: int) -> bytes:
            nonlocal has_run_here
            has_run_here = True
            with rng.preserved(Torch()):
                self._become_main()
                result = action()
                self._main_name, self._run = self._own_name, self._run | self._reporters.run()
                value = pack(name, [self.get(), result])
            return value if len(value) <= _MOST_ONCE_BYTES else pack(name, [self.get(), None])

        (packed,) = self._exchange(self._name(f"once {name}"), 1, run)
        main, value = unpack(packed)
        self.set(main)
        return Once(value, has_run_here)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """For the other workers' turn at hooks that the main one has called in `once`."""
        with self.alone(), rng.preserved(Torch()):
            yield

    def agree(self, name: str, value: Any) -> Any:
        """Returns the leader's value."""
        return next(self.share(name, 1, lambda _: [value], is_pure=True).part(0))

    def share(
        self,
        name: str,
        count: int,
        function: Callable[[int], Sequence[Any]],
        is_pure: bool = False,
        goes_on: bool = False,
    ) -> Shared:
        """The leader runs the first call. Large parts stay on their worker's node, and a worker
        that cannot get one runs its call again. With `goes_on`, the last map's stay too."""
        if self._engine is None or not (self.is_shared and self._merge()):
            latest = functools.lru_cache(None)(function)
            return Shared(lambda call, part: latest(call)[part], count)
        engine, name = self._engine, self._name(name)
        step_seed = self._seed if engine.step is None else engine.step.info.seed
        if not goes_on:
            number = zlib.crc32(name.encode(errors="replace"))
            self._series = rng.derive(step_seed, Purpose.MAP, number)
        series = self._series
        kept: dict[tuple[int, int], bytes] = {}

        def compute(call: int) -> list[bytes]:
            with contextlib.ExitStack() as stack:
                if not is_pure:
                    stack.enter_context(self.repeating())
                    stack.enter_context(preserving_modes_and_buffers(engine.replica))
                    rng.seed_all(engine.replica.framework, step_seed, Purpose.MAP, call)
                    rng.seed_each(engine.generators, step_seed, Purpose.MAP, call)
                return [pack(name, each) for each in function(call)]

        def run(call: int) -> bytes:
            parts, stored = compute(call), []
            for number, each in enumerate(parts):
                stored.append(_store(engine, series, each, _MOST_INLINE_BYTES // count))
                kept.update({(call, number): each} if stored[-1] == _GONE else {})
            return b"".join(struct.pack("<I", len(each)) + each for each in stored)

        values = [list(_split(each)) for each in self._exchange(name, count, run)]
        rng.seed_each(engine.generators, step_seed, Purpose.MAP, count)

        def load(call: int, part: int) -> Any:
            data = kept.pop((call, part), None) or _fetch(engine, values[call][part])
            if data is None:
                kept.update({(call, n): each for n, each in enumerate(compute(call)) if n >= part})
                data = kept.pop((call, part))
            return unpack(data)

        return Shared(load, count)


def _store(engine: Engine, series: int, data: bytes, room: int) -> bytes:
    if len(data) <= room:
        return _INLINE + data
    object_id = (ctypes.c_uint64 * 2)()
    is_put = engine.waiter.wait(abi.pace_object_put, series, data, len(data), object_id)
    return _OBJECT + _ID.pack(*object_id) if is_put else _GONE


def _split(value: bytes) -> Iterator[bytes]:
    while value:
        end = 4 + int.from_bytes(value[:4], "little")
        yield value[4:end]
        value = value[end:]


def _fetch(engine: Engine, stored: bytes) -> bytes | None:
    if not stored.startswith(_OBJECT):
        return stored[1:] or None
    object_id = (ctypes.c_uint64 * 2)(*_ID.unpack(stored[1:]))
    data, size = ctypes.c_void_p(), ctypes.c_size_t()
    if not engine.waiter.wait(abi.pace_object_get, object_id, data, size):
        return None
    return bytes(memory_at(data.value or 0, size.value))


sharing = Sharing()
"""A process has one job."""

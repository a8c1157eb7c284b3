"""Reads one shard of a stream, and opens it again after a failure.

It reads in chunks of a fixed size, with the generators seeded for each. So a source that draws
random numbers gives the same samples whoever reads it, and wherever that one begins.
"""

import contextlib
import itertools
import math
import time
import warnings
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from paceline._data import digest, rng
from paceline._data.generators import own_generators
from paceline._data.marks import Mark
from paceline._data.rng import Purpose
from paceline._data.sharded_stream import ShardedStream
from paceline._errors import Error, Refusal
from paceline._frameworks.base import Framework
from paceline._replica import tree

CHUNK = 64
# A failed read is tried again after each of these pauses.
RETRY_SECONDS = (0.2, 1.0, 4.0)
# A mark is made after this much reading. One with a state bounds the skipping after it, and so
# comes sooner: once the reading has taken so many times as long as the last mark did.
_SECONDS_BETWEEN_MARKS = 0.1
_READING_PER_MARK = 20
_MARKS_KEPT = 256


class Shards:
    """What the cursors of one process share."""

    def __init__(self, stream: ShardedStream, framework: Framework, seed: int) -> None:
        self.stream, self.framework, self._seed = stream, framework, seed
        self._generators = own_generators({"read": stream.read}, framework)
        self.trusts_states = True

    def seed(self, *numbers: int) -> None:
        rng.seed_all(self.framework, self._seed, Purpose.SHARD, *numbers)
        rng.seed_each(self._generators, self._seed, Purpose.SHARD, *numbers)

    def digest_of(self, chunk: list[Any]) -> str:
        return digest.of_sample([chunk[0], chunk[len(chunk) // 2], chunk[-1]], self.framework)

    def refusal(self, shard: int, what: str) -> Refusal:
        return Refusal(
            f"the stream's shard {self.stream.name_of(shard)} {what}, so some samples would count "
            "twice and others never; let each shard give the same samples whenever it is read, "
            "leave the shuffling to the job, and start a new job for files that have changed"
        )


class _WrongStateError(Exception):
    """The source has not gone on where its state_dict() was taken."""


class Cursor:
    def __init__(
        self, shards: Shards, epoch: int, shard: int, length: int | None, chunks_kept: int = 1
    ) -> None:
        self._shards, self._epoch, self._shard, self._length = shards, epoch, shard, length
        self._chunks: deque[list[Any]] = deque(maxlen=chunks_kept)
        self._marks: deque[Mark] = deque(maxlen=_MARKS_KEPT)
        self._source: Any = None
        self._samples: Iterator[Any] | None = None
        self._restored: Mark | None = None
        self._uses_states = True
        # The chunks that have been kept, and those that the open source has given.
        self._kept = self._given = 0
        self._seconds_to_mark = 0.0
        self._place_to_mark: int | None = None
        self.retry_seconds: tuple[float, ...] = RETRY_SECONDS
        self.seen, self.is_whole = 0, False

    def begin_at(self, chunk: int, mark: Mark | None, seen: int) -> None:
        self._kept, self.seen = chunk, seen
        if mark is not None and mark[:2] == (self._epoch, self._shard) and mark.chunk <= chunk:
            self._marks.append(mark)

    def can_give(self, chunk: int) -> bool:
        return chunk >= self._kept - len(self._chunks)

    def chunk(self, number: int, begins_window: bool = True) -> list[Any]:
        """It is short at the shard's end, and empty after that.

        A reader that moves goes back to its window's beginning, so only there is a mark of use.
        """
        self._place_to_mark = number if begins_window else None
        while number >= self._kept and not self.is_whole:
            self._read_with_retries()
        return self._chunks[number - self._kept] if number < self._kept else []

    def mark_before(self, chunk: int) -> Mark | None:
        return next((each for each in reversed(self._marks) if each.chunk <= chunk), None)

    def _read_with_retries(self) -> None:
        """Reads a new chunk. To skip the earlier ones again is no progress."""
        pauses, kept = list(self.retry_seconds), self._kept
        while self._kept == kept and not self.is_whole:
            try:
                self._read_next()
            except _WrongStateError:
                self._shards.trusts_states = False
                warnings.warn(
                    "the stream's load_state_dict() does not go on where state_dict() was taken, "
                    "as with a shuffle buffer of its own, so the job skips samples instead",
                    stacklevel=1,
                )
            except Refusal:
                raise
            except Exception as error:
                # The state may be what fails, so the last attempt does without it.
                self._uses_states &= len(pauses) > 1
                if not pauses:
                    raise Error(
                        f"the stream's shard {self._shards.stream.name_of(self._shard)} cannot be "
                        f"read, in {len(self.retry_seconds) + 1} attempts: {type(error).__name__}: "
                        f"{error}; repair or restore it, and run the same command again"
                    ) from error
                time.sleep(pauses.pop(0))

    def _open(self) -> Iterator[Any]:
        shards = self._shards
        usable = (each for each in reversed(self._marks) if each.state and shards.trusts_states)
        self._restored = mark = next(usable, None) if self._uses_states else None
        shards.seed(self._epoch, self._shard)
        source: Any = shards.stream.read(shards.stream.shards[self._shard])
        self._source = source
        if not hasattr(self._source, "__iter__") or isinstance(self._source, str | bytes | dict):
            raise Refusal(
                f"the stream's read() has returned a {type(self._source).__name__}; let it yield "
                "the shard's samples, or return a list of them"
            )
        self._given = 0 if mark is None else mark.chunk
        if mark is not None:
            try:
                state = tree.decode(zlib.decompress(mark.state), shards.framework)
                source.load_state_dict(state)
            except Exception as error:
                raise _WrongStateError from error
        return iter(self._source)

    def _read_next(self) -> None:
        """Whatever cuts this short leaves the source closed."""
        samples, self._samples = self._samples, None
        samples = self._open() if samples is None else samples
        number, began = self._given, time.perf_counter()
        is_new = number >= self._kept and (not self._marks or self._marks[-1].chunk < number)
        is_due = is_new and number == self._place_to_mark and self._seconds_to_mark <= 0
        state = self._state() if is_due and number > 0 else b""
        reading_began = time.perf_counter()
        self._shards.seed(self._epoch, self._shard, number)
        chunk = list(itertools.islice(samples, CHUNK))
        self._check(number, chunk)
        reading = time.perf_counter() - reading_began
        self._seconds_to_mark -= reading
        if is_due and chunk:
            mark = Mark(self._epoch, self._shard, number, self._shards.digest_of(chunk), state)
            self._marks.append(mark)
            cost = time.perf_counter() - began - reading
            soon = _READING_PER_MARK * cost if self._has_states() else math.inf
            self._seconds_to_mark = min(soon, _SECONDS_BETWEEN_MARKS)
        if number >= self._kept:
            self._chunks.append(chunk)
            self._kept += 1
        self._given += 1
        self.seen, self.is_whole = max(self.seen, number * CHUNK + len(chunk)), len(chunk) < CHUNK
        self._samples, self._source = (None, None) if self.is_whole else (samples, self._source)

    def _has_states(self) -> bool:
        return self._shards.trusts_states and hasattr(self._source, "load_state_dict")

    def _state(self) -> bytes:
        if self._has_states():
            with contextlib.suppress(Exception):
                state = self._source.state_dict()
                return zlib.compress(tree.encode("the state", state, self._shards.framework))
        return b""

    def _check(self, number: int, chunk: list[Any]) -> None:
        is_again = bool(self._marks) and self._marks[-1].chunk >= number
        mark = next((e for e in self._marks if e.chunk == number), None) if is_again else None
        if mark and not (chunk and digest.agree(mark.digest, self._shards.digest_of(chunk))):
            if self._restored is not None:
                raise _WrongStateError
            raise self._shards.refusal(self._shard, "has given other samples than before")
        seen, is_whole = number * CHUNK + len(chunk), len(chunk) < CHUNK
        if is_whole and seen < max(self.seen, self._length or 0):
            # A connection that breaks may look like the end of a file.
            raise EOFError(f"it ends after {seen} samples, and has had more before")
        if self._length is not None and seen > self._length:
            raise self._shards.refusal(self._shard, f"has grown from {self._length} samples")

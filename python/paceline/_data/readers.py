"""The readers of a sharded stream that one process runs, in a worker or in a loader.

A reader shuffles its part of a shard in windows that begin at fixed places. So whoever takes it
over can make the same window again, and no buffer has to be saved.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from paceline._data import rng
from paceline._data.cursors import CHUNK, Cursor, Shards
from paceline._data.marks import Mark
from paceline._data.rng import Purpose


class Part(NamedTuple):
    """A reader's part of one shard: the samples `first`, `first + stride` and so on."""

    shard: int
    first: int
    stride: int
    length: int | None


class Request(NamedTuple):
    reader: int
    offset: int
    count_wanted: int
    is_whole_pass: bool = False
    """Then whoever reads the samples also collates them."""


class Start(NamedTuple):
    """Where a request begins, as far as the worker knows."""

    part: int
    taken: int
    mark: Mark | None
    seen: int
    """The samples that the shard is known to have."""


class Report(NamedTuple):
    shard: int
    seen: int
    is_whole: bool


class Reply(NamedTuple):
    samples: Any
    indices: list[tuple[int, int]]
    reports: list[Report]
    mark: Mark | None


class _Window(NamedTuple):
    """What is left of one, with each sample's number in the shard."""

    shard: int
    samples: list[Any]
    numbers: list[int]
    mark: Mark | None


class Readers:
    """Those of one epoch. A `window` of 0 keeps the samples in their order."""

    def __init__(
        self, shards: Shards, epoch: int, parts: list[list[Part]], window: int, seed: int
    ) -> None:
        self.shards, self.epoch, self.parts = shards, epoch, parts
        self._shuffles, self.window, self._seed = window > 0, window or CHUNK, seed
        # Unlike a Generator, this draws the same in every version of NumPy.
        self._shuffler = np.random.RandomState()
        self._readers: dict[int, _Reader] = {}
        self._cursors: weakref.WeakValueDictionary[int, Cursor] = weakref.WeakValueDictionary()

    def read(self, request: Request, start: Start) -> Reply:
        """A reader whose slot has moved stays open, as it may come back. One that raises goes."""
        reader = self._readers.pop(request.reader, None)
        if reader is None or reader.offset > request.offset or reader.part < start.part:
            reader = _Reader(self, self.parts[request.reader], request, start)
        reply = reader.take(request, start.part)
        self._readers[request.reader] = reader
        return reply

    def cursor(self, part: Part, chunk: int, mark: Mark | None, count: int, seen: int) -> Cursor:
        """Readers that take turns in a shard share a cursor while they are near each other."""
        shared = self._cursors.get(part.shard)
        if shared is not None and shared.can_give(chunk):
            return shared
        spread = 0 if part.stride == 1 else part.stride * (self.window + 3 * count) // CHUNK + 2
        made = Cursor(self.shards, self.epoch, part.shard, part.length, 1 + spread)
        made.begin_at(chunk, mark, seen)
        self._cursors[part.shard] = made
        return made

    def order(self, shard: int, first: int, size: int) -> Any:
        """Returns the order of the window that begins with that sample of the shard."""
        if not self._shuffles:
            return np.arange(size)
        seed = rng.derive(self._seed, Purpose.WINDOW, self.epoch, shard, first)
        self._shuffler.seed(seed >> 32)
        return self._shuffler.permutation(size)


class _Reader:
    def __init__(self, owner: Readers, parts: list[Part], request: Request, start: Start) -> None:
        self._owner, self._parts, self._count = owner, parts, request.count_wanted
        self.part = start.part
        """The one that is being read, which is ahead of what is taken."""
        self._taken = start.taken // owner.window * owner.window
        self.offset = request.offset - start.taken % owner.window
        self._mark, self._seen = start.mark, start.seen
        self._cursor: Cursor | None = None
        self._filling: list[Any] = []
        self._windows: deque[_Window] = deque()
        # The samples that have been read and not taken.
        self._buffered = 0
        self._reports: dict[int, Report] = {}

    def take(self, request: Request, known_part: int) -> Reply:
        count, before = request.count_wanted, self._buffered
        self._count = max(self._count, count)
        # Only reading shows whether the start is past a shard's end, which lowers the offset.
        while self._has_window() and self.offset < request.offset:
            self._pop(request.offset - self.offset)
        samples: list[Any] = []
        indices: list[tuple[int, int]] = []
        while len(samples) < count and self._has_window():
            taken = self._pop(count - len(samples))
            samples += taken.samples
            indices += [(taken.shard, number) for number in taken.numbers]
        # To see past the next batch tells all workers whether that ends the epoch. The next window
        # fills meanwhile, so that no step waits for a whole one.
        wanted = count + 1 + min(self._owner.window, before)
        while self._buffered < wanted and self.part < len(self._parts):
            self._read_chunk()
        self._reports = {part: each for part, each in self._reports.items() if part >= known_part}
        mark = self._windows[0].mark if self._windows else self._mark
        return Reply(samples, indices, list(self._reports.values()), mark)

    def _has_window(self) -> bool:
        while not self._windows and self.part < len(self._parts):
            self._read_chunk()
        return bool(self._windows)

    def _pop(self, most: int) -> _Window:
        """Takes samples out of the first window.

        If they went only with the whole window, the heap would grow and shrink, and Python would
        spend a tenth of its time on collecting garbage.
        """
        shard, samples, numbers, mark = self._windows[0]
        taken = _Window(shard, samples[:most], numbers[:most], mark)
        del samples[:most], numbers[:most]
        self.offset += len(taken.samples)
        self._buffered -= len(taken.samples)
        if not samples:
            self._windows.popleft()
        return taken

    def _read_chunk(self) -> None:
        owner, part = self._owner, self._parts[self.part]
        number, at = divmod(part.first + self._taken * part.stride, CHUNK)
        if self._cursor is None or not self._cursor.can_give(number):
            self._cursor = owner.cursor(part, number, self._mark, self._count, self._seen)
        cursor = self._cursor
        missing = owner.window - len(self._filling)
        begins_window = not self._filling or at + missing * part.stride < CHUNK
        new = cursor.chunk(number, begins_window)[at :: part.stride][:missing]
        if not self._filling:
            self._mark = cursor.mark_before(number) or self._mark
        self._filling += new
        self._taken += len(new)
        self._buffered += len(new)
        self._reports[self.part] = Report(part.shard, cursor.seen, cursor.is_whole)
        size = len(range(part.first, cursor.seen, part.stride))
        has_ended = cursor.is_whole and self._taken >= size
        if self._filling and (has_ended or len(self._filling) == owner.window):
            self._close_window(part)
        if has_ended:
            # The start may have been past an end that nobody had seen.
            self.offset -= self._taken - size
            self.part, self._taken, self._seen = self.part + 1, 0, 0
            self._cursor = self._mark = None

    def _close_window(self, part: Part) -> None:
        owner, samples, self._filling = self._owner, self._filling, []
        first = part.first + (self._taken - len(samples)) * part.stride
        order = owner.order(part.shard, first, len(samples))
        shuffled = [samples[each] for each in order.tolist()]
        numbers = (first + order * part.stride).tolist()
        self._windows.append(_Window(part.shard, shuffled, numbers, self._mark))

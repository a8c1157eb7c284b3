"""Finds workers whose own streams have the same items.

Streams in the same order show in their first batches. Streams that are shuffled apart show once
they have had enough samples in common.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paceline._data.own_marks import Opening, OwnMarks, Place
from paceline._errors import Refusal
from paceline._frameworks.base import Framework
from paceline._process.environment import rank, world_size

_OPENING_BATCHES, _WATCHED_BATCHES = 4, 512
_MOST_ARRAYS, _MOST_SAMPLES, _MOST_VALUES = 4, 32, 1024
# Data that repeats itself also meets the other ranks' by chance, about twice as often.
_LEAST_SHARED, _SHARED_PER_REPEAT = 40, 10


def _arrays_in(value: Any, framework: Framework) -> Iterator[Any]:
    if framework.is_readable(value) or (isinstance(value, np.ndarray) and value.dtype.kind != "O"):
        yield from [value] if len(value.shape) > 0 and 0 not in value.shape else []
    elif isinstance(value, Mapping | list | tuple):
        for item in list(value.values() if isinstance(value, Mapping) else value)[:_MOST_SAMPLES]:
            yield from _arrays_in(item, framework)


def _hash_samples(batch: Any, framework: Framework) -> tuple[int, ...]:
    arrays = list(_arrays_in(batch, framework))
    count = min(len(arrays[0]), _MOST_SAMPLES) if arrays else 0
    hashes = [0] * count
    for array in [each for each in arrays if len(each) == len(arrays[0])][:_MOST_ARRAYS]:
        rows = array[:count].reshape([count, -1])[:, :_MOST_VALUES]
        data = rows.tobytes() if isinstance(rows, np.ndarray) else framework.bytes_of([rows])[0]
        size = len(data) // count
        hashes = [zlib.crc32(data[n * size : (n + 1) * size], h) for n, h in enumerate(hashes)]
    return tuple(hashes)


def refusal(other: int) -> Refusal:
    return Refusal(
        f"the workers of rank {min(rank(), other)} and {max(rank(), other)} read the same items, "
        "so those would count more than once. Let each read its own part, as by rank() and "
        "world_size(), or give a Job a ShardedStream. If they draw at random, seed each rank apart"
    )


class Overlap:
    def __init__(self, marks: OwnMarks, framework: Framework) -> None:
        self._marks, self._framework = marks, framework
        self.opening = Opening()
        self.samples: tuple[int, ...] = ()
        self._digests: list[str] = []
        self._is_reseeded = False
        self._others = [each for each in range(world_size()) if each != rank()]
        self._uncompared = set(self._others)
        self._own: set[int] = set()
        self._theirs: dict[int, set[int]] = {}
        self._repeats = self._checks = 0

    @property
    def wants_digest(self) -> bool:
        return bool(self._others) and self.opening.batches < _OPENING_BATCHES

    def resume(self, opening: Opening, is_reseeded: bool) -> None:
        self.opening = opening._replace(batches=_OPENING_BATCHES)
        self._is_reseeded = is_reseeded

    def start_over(self) -> None:
        """Follows a change of this rank's seeds."""
        self.opening, self._is_reseeded = self.opening._replace(batches=0), True
        self._digests, self._own, self._theirs = [], set(), {}
        self._uncompared = set(self._others)

    def note(self, batch: Any, place: Place, digest: str) -> None:
        if self.wants_digest:
            self._digests.append(digest)
            self.opening = self.opening._replace(batches=len(self._digests))
            # Benchmarks give one dummy batch again and again.
            if not self.wants_digest and len(set(self._digests)) > 1:
                name = "reseeded" if self._is_reseeded else "first"
                hashed = zlib.crc32("".join(self._digests).encode()) or 1
                self.opening = self.opening._replace(**{name: hashed})
        self.samples = ()
        if self._others and place < (0, _WATCHED_BATCHES):
            self.samples = _hash_samples(batch, self._framework)
            self._repeats += len(self.samples) - len(set(self.samples) - self._own)
            self._own.update(self.samples)

    def find_twin(self) -> int | None:
        """Returns a rank whose first batches are this one's."""
        index = int(self._is_reseeded)
        if not self.opening[index] or self._checks > _WATCHED_BATCHES:
            return None
        for other in sorted(self._uncompared):
            theirs = self._marks.get(other).opening
            if theirs[index] == self.opening[index]:
                return other
            # A rank that had the same first batches is about to get its own seeds too.
            is_like_ours = index == 1 and theirs.first == self.opening.first
            if theirs[index] or (theirs.batches >= _OPENING_BATCHES and not is_like_ours):
                self._uncompared.discard(other)
        return None

    def check_samples(self, is_at_end: bool) -> None:
        """Looks at the last batch of one other rank, in turn."""
        self._checks += 1
        if not self._others or self._checks > _WATCHED_BATCHES:
            return
        other = self._others[self._checks % len(self._others)]
        theirs = self._theirs.setdefault(other, set())
        theirs.update(self._marks.get(other).samples)
        shared = len(theirs & self._own)
        is_all = is_at_end and self._repeats == 0 and 1 < shared == len(theirs)
        # Streams of random numbers are alike until they have been reseeded.
        is_settled = self._checks > 3 * _OPENING_BATCHES
        if is_all or (
            is_settled and shared >= max(_LEAST_SHARED, _SHARED_PER_REPEAT * self._repeats)
        ):
            raise refusal(other)

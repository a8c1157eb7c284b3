"""Data that is read from front to back, in shards."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from numbers import Integral
from typing import Any


class ShardedStream:
    """Samples in shards, such as files. Each counts once in every epoch, through any fault.

    `shards` is a sequence of names, URLs or numbers. `read(shard)` yields that shard's samples, the
    same each time. If what it returns has `state_dict()` and `load_state_dict()`, they spare a
    worker the skipping when it goes on in the middle of a shard.

    About `shuffle_buffer` samples are shuffled at a time, over all workers.
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        shuffle_buffer: int = 1000,
    ) -> None:
        if isinstance(shards, str | bytes | os.PathLike | Set | Mapping):
            raise TypeError(
                f"shards is a {type(shards).__name__}; give a list in a fixed order, such as "
                "sorted(glob.glob(pattern))"
            )
        if not callable(read):
            raise TypeError("read is not a function; give one that yields a shard's samples")
        self.shards: Sequence[Any] = list(shards)
        if not self.shards:
            raise ValueError("the stream has no shards; check the folder or the pattern")
        self.read = read
        if not isinstance(shuffle_buffer, Integral) or shuffle_buffer < 0:
            raise ValueError(f"shuffle_buffer is {shuffle_buffer!r}; give a whole number from 0")
        self.shuffle_buffer: int = int(shuffle_buffer)

    def __iter__(self) -> Iterator[Any]:
        """All samples in their order, as for an evaluation."""
        for shard in self.shards:
            yield from self.read(shard)

    def name_of(self, number: int) -> str:
        return _spell(self.shards[number]) or f"number {number}"


def _spell(shard: Any) -> str:
    """A URL's user and query may hold a key, and are left out."""
    if isinstance(shard, list | tuple):
        return ", ".join(filter(None, map(_spell, shard)))
    if not isinstance(shard, str | os.PathLike | Integral):
        return ""
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", str(shard))

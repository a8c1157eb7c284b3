"""The readers of a sharded stream that one worker uses, in its own process or in its loaders."""

from collections.abc import Callable, Iterator
from typing import Any

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._data.cursors import Shards
from paceline._data.loaders import Loaders, Routing
from paceline._data.marks import Marks
from paceline._data.readers import Part, Readers, Reply, Request, Start

_UNKNOWN_LENGTH = 2**64 - 1


class Reading:
    def __init__(
        self,
        handle: Handle,
        shards: Shards,
        marks: Marks,
        make_readers: Callable[[int, list[list[Part]]], Readers],
        collate: Callable[[list[Any], int, Request], Any],
        loaders: int,
    ) -> None:
        self._handle, self._marks = handle, marks
        self._make_readers, self._collate = make_readers, collate
        self._readers: Readers | None = None
        self._lanes: list[int] = []
        self._position = abi.Position()
        routing = Routing(lambda request: self._lanes[request.reader], self._with_start)
        self.loaders = Loaders(loaders, self._load, shards.framework, routing)

    def _parts_of(self, epoch: int, reader: int) -> Iterator[Part]:
        at, part = self._position, 0
        while self._handle.call(abi.pace_reader_shard, epoch, reader, part, at) == abi.OK:
            length = None if at.length == _UNKNOWN_LENGTH else at.length
            yield Part(at.shard, at.sample, at.stride, length)
            part += 1

    def enter_epoch(self, epoch: int) -> None:
        """Loaders cannot ask the library, so they are forked with each epoch's shards."""
        if self._readers is not None and self._readers.epoch == epoch:
            return
        self.loaders.close()
        count = self._handle.query(abi.pace_job_slots)
        parts = [list(self._parts_of(epoch, reader)) for reader in range(count)]
        self._readers = self._make_readers(epoch, parts)
        # Readers that share their only shard stay together, if that leaves no loader idle.
        groups = list(dict.fromkeys(each[0].shard for each in parts))
        stay_together = len(parts[0]) == 1 and len(groups) >= self.loaders.count
        shared = [groups.index(each[0].shard) for each in parts]
        self._lanes = shared if stay_together else list(range(count))

    def _with_start(self, request: Request) -> tuple[Request, Start | None]:
        assert self._readers is not None
        at, reader = self._position, request.reader
        place = (self._readers.epoch, reader, request.offset)
        if self._handle.call(abi.pace_reader_locate, *place, at) != abi.OK:
            return request, None
        return request, Start(at.part, at.sample // at.stride, self._marks.get(reader), at.seen)

    def _load(self, message: tuple[Request, Start | None]) -> Reply:
        assert self._readers is not None
        request, start = message
        reply = Reply([], [], [], None) if start is None else self._readers.read(request, start)
        if not (reply.indices and request.is_whole_pass):
            return reply
        return reply._replace(samples=self._collate(reply.samples, self._readers.epoch, request))

    def get(self, wanted: list[Request]) -> Reply:
        """Answers the first request, and prefetches for the others."""
        loaders = self.loaders
        reply: Reply = (
            loaders.get(wanted) if loaders.count else self._load(self._with_start(wanted[0]))
        )
        for report in reply.reports:
            self._handle.call(abi.pace_shard_report, *report)
        return reply

    def close(self) -> None:
        self.loaders.close()
        self._readers = None

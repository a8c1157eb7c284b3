"""A sharded stream as the engine's source. The library says where each reader is."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._data import digest, rng
from paceline._data.cursors import Cursor, Shards
from paceline._data.generators import own_generators
from paceline._data.loaders import PREFETCH_DEPTH, Loaders
from paceline._data.marks import Mark, Marks
from paceline._data.readers import Part, Readers, Request
from paceline._data.reading import Reading
from paceline._data.rng import Purpose
from paceline._data.sharded_stream import ShardedStream
from paceline._data.sources import Collate, Source
from paceline._errors import Error, Refusal
from paceline._frameworks.base import Framework, Stateful

PART = "(stream)"
_PROBED_SHARDS = 3


class Sharded(Source):
    def __init__(
        self,
        handle: Handle,
        framework: Framework,
        stream: ShardedStream,
        collate: Collate,
        loaders: int,
        seed: int,
        shuffles: bool,
    ) -> None:
        self._handle, self._framework, self._collate, self._seed = handle, framework, collate, seed
        self._count = int(handle.query(abi.pace_job_slots))
        self._buffer = stream.shuffle_buffer if shuffles else 0
        self._shards = Shards(stream, framework, seed)
        self._generators = own_generators({"collate": collate}, framework)
        self._marks = Marks(handle, self._count)
        self._sizes: list[int] = []
        self._unsent: list[tuple[int, Mark]] = []
        self._has_merged = False
        # Owed passes have readers of their own, so that neither kind has to go back.
        self._reading, self._late = (
            Reading(handle, self._shards, self._marks, self._make_readers, self._collated, count)
            for count in (loaders, min(loaders, 1))
        )
        self._loaders = self._reading.loaders
        self._probed = self._probe()

    # The state and the description

    def parts(self, owners: list[Any]) -> dict[str, Stateful]:
        def get() -> dict[str, Any]:
            return {"shuffle_buffer": self._buffer, "marks": self._marks.encoded}

        def load(saved: dict[str, Any]) -> None:
            if saved["shuffle_buffer"] != self._buffer:
                raise ValueError(
                    f"shuffle_buffer is {self._buffer} and was {saved['shuffle_buffer']}, so some "
                    "samples would count twice"
                )
            self._marks.encoded = saved["marks"]

        return {PART: Stateful(get, load)}

    def describe(self) -> None:
        stream = self._shards.stream
        # Each machine may keep the same files in another folder.
        names = [stream.name_of(each) for each in range(len(stream.shards))]
        folder = os.path.commonprefix(names).rpartition("/")[0]
        names = [each.replace(folder, "") for each in names]
        hashed = hashlib.blake2b(repr(names).encode(errors="replace"), digest_size=8).hexdigest()
        self._handle.describe(abi.Topic.DATA, "shards", hashed + self._probed)
        self._handle.describe(abi.Topic.SETTING, "shuffle_buffer", str(self._buffer))

    def _probe(self) -> str:
        """Shards are read where the steps will read them, so that no fork shares an open file."""
        loaders = Loaders(min(self._loaders.count, 1), self._probe_shards, self._framework)
        texts = loaders.get([0]) if loaders.count else self._probe_shards(0)
        loaders.close()
        if loaders.has_given_up:
            self._give_up_loaders()
        for shard, (first, second) in texts.items():
            if not digest.agree(first, second):
                raise self._shards.refusal(shard, "gives other samples each time")
        return "".join(first for first, _ in texts.values())

    def _give_up_loaders(self) -> None:
        """Once the worker has opened shards itself, a fork would share those files."""
        for each in (self._reading, self._late):
            each.loaders.close()
            each.loaders.give_up()

    def _probe_shards(self, _: object) -> dict[int, list[str]]:
        count = len(self._shards.stream.shards)
        chosen = sorted({n * (count - 1) // (_PROBED_SHARDS - 1) for n in range(_PROBED_SHARDS)})
        with rng.preserved(self._framework):
            return {shard: [self._digest_of_start(shard) for _ in range(2)] for shard in chosen}

    def _digest_of_start(self, shard: int) -> str:
        """The step that needs a shard that cannot be read names it."""
        cursor = Cursor(self._shards, 0, shard, None)
        cursor.retry_seconds = ()
        try:
            chunk = cursor.chunk(0)
        except Refusal:
            raise
        except Error:
            return digest.UNKNOWN
        return digest.of_sample(chunk, self._framework)

    # The steps

    def _make_readers(self, epoch: int, parts: list[list[Part]]) -> Readers:
        return Readers(self._shards, epoch, parts, -(-self._buffer // self._count), self._seed)

    def _collated(self, samples: list[Any], epoch: int, first: Request) -> Any:
        # The default one draws no random numbers.
        if self._collate != self._framework.collate:
            numbers = (Purpose.LOAD, epoch, first.reader, first.offset)
            rng.seed_all(self._framework, self._seed, *numbers)
            rng.seed_each(self._generators, self._seed, *numbers)
        return self._collate(samples)

    def _request(self, index: int, reader: int) -> Request:
        size = self._sizes[reader]
        return Request(reader, index * size, size, not self._has_merged)

    def _upcoming(self, batch: abi.Batch, index: int, reader: int) -> Iterator[Request]:
        """A worker usually keeps its slots from step to step. In async mode its next is unknown."""
        for _ in range(self._loaders.depth * self._loaders.count):
            reader += 1
            if reader == batch.end_slot and self._handle.is_async:
                return
            if reader == batch.end_slot:
                index, reader = index + 1, batch.first_slot
            yield self._request(index, reader)

    def fetch(self, step: abi.Step, batch: abi.Batch) -> tuple[Any, list[Any]]:
        """One pass's readers may be in several loaders, so the worker collates their samples."""
        is_late = batch.step != step.number and not self._handle.is_async
        reading = self._late if is_late else self._reading
        if self._loaders.has_given_up != self._late.loaders.has_given_up:
            self._give_up_loaders()
        reading.enter_epoch(batch.epoch)
        if not self._sizes:
            self._sizes = list(self._read_sizes(step))
        self._loaders.depth = PREFETCH_DEPTH * -(
            -(batch.end_slot - batch.first_slot) // max(1, self._loaders.count)
        )
        self._has_merged |= batch.slots > 1
        index, self._unsent = batch.offset // self._sizes[batch.slot], []
        samples, indices = [], []
        for reader in range(batch.slot, batch.slot + batch.slots):
            upcoming = () if is_late else self._upcoming(batch, index, reader)
            reply = reading.get([self._request(index, reader), *upcoming])
            if reply.mark and not is_late and self._marks.is_news(reader, reply.mark):
                self._unsent.append((reader, reply.mark))
            if not self._has_merged:
                return reply.samples, reply.indices
            samples += reply.samples
            indices += reply.indices
        first = self._request(index, batch.slot)
        return self._collated(samples, batch.epoch, first) if indices else None, indices

    def _read_sizes(self, step: abi.Step) -> Iterator[int]:
        for slot in range(self._count):
            self._handle.call(abi.pace_peek_batch, step.number, slot, peeked := abi.Batch())
            yield peeked.count

    def check_known(self, name: str, is_early: bool) -> None:
        if name == "ends_epoch" and is_early:
            raise Refusal(
                "step.ends_epoch is not known yet, as only reading shows where a stream ends; read "
                "it after the inner loop"
            )

    def read_ahead(self) -> None:
        self._handle.call(abi.pace_reader_wanted, wanted := abi.Position())
        self._reading.enter_epoch(0)
        self._reading.get([Request(wanted.reader, wanted.offset, 0)])

    def end_pass(self, has_weight: bool) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not has_weight:
            self._handle.call(abi.pace_backward, 0, 0)
        for each in unsent:
            self._marks.add(*each)

    def before_update(self, step: abi.Step) -> None:
        self._marks.read_result()

    def close(self) -> None:
        self._reading.close()
        self._late.close()

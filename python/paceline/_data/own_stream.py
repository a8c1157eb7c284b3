"""Reads a worker's own batches, and brings them back to a place after a restart.

The stream has the global generators to itself, seeded anew for each epoch. The seeds follow from
the script's own, so ranks that shuffle alike still do, and they are kept in the rank's mark.
"""

import contextlib
import copy
import random
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._data import digest, overlap, rng
from paceline._data.generators import own_generators
from paceline._data.own_marks import NEVER, Anchor, OwnMark, OwnMarks, Place, Trait
from paceline._data.rng import Purpose
from paceline._errors import Error
from paceline._frameworks.base import Framework
from paceline._process.environment import is_supervised, rank
from paceline._replica import tree

END = object()
# An anchor is made after this much reading, and after this many times what the last one has cost.
_SECONDS_BETWEEN_ANCHORS, _COSTS_BETWEEN_ANCHORS = 0.02, 20


class _Loaded(NamedTuple):
    """A stream whose state was loaded."""

    data: Any
    before: Any
    after_batch: bytes


def _peek(framework: Framework) -> tuple[int, ...]:
    """Returns each global generator's next number."""
    with rng.preserved(framework):
        return framework.draw(), random.getrandbits(31), int(np.random.randint(2**31))


class OwnStream:
    def __init__(self, handle: Handle, framework: Framework, seed: int = 0) -> None:
        self._handle, self._framework = handle, framework
        self._marks = OwnMarks(handle)
        self._overlap = overlap.Overlap(self._marks, framework)
        self._seeds = tuple(rng.derive(seed, each) >> 32 for each in _peek(framework))
        self._reseeded_at = NEVER
        self._generators: tuple[Any, ...] = ()
        self._data: Any = None
        self._batches: Iterator[Any] | None = None
        self._held: list[Any] = []
        self._loaded: _Loaded | None = None
        self._lacks_state = False
        self._failure: BaseException | None = None
        self._seconds_to_anchor = 0.0
        self.place = Place(-1, 0)
        """That of the next batch."""
        self.anchor = Anchor(self.place, digest.UNKNOWN, b"")
        self.traits = Trait(0)
        self.differs = False
        """It has not given the batch that it had given before the restart."""

    @property
    def position(self) -> int:
        return int(self._handle.query(abi.pace_job_position))

    # Reading

    def open(self, data: Iterable[Any], epoch: int) -> None:
        # Loader processes that lived on would make an epoch depend on those before it.
        persists = getattr(data, "persistent_workers", getattr(data, "_persistent_workers", False))
        if persists and is_supervised() and self._framework.is_loader(data):
            vars(data)["_iterator"] = None
        self._data, self._batches, self._held = data, None, []
        self.place = Place(epoch, 0)
        self._seed()

    def read(self) -> Any:
        """Returns END after the epoch's last batch."""
        place = self.place
        if not is_supervised():
            return self._next()
        began = time.perf_counter()
        is_due = place.number < 2 or self._seconds_to_anchor <= 0 or self._overlap.wants_digest
        is_due &= not self._held
        state = self._state() if is_due and place.number > 0 else b""
        cost = time.perf_counter() - began
        if (batch := self._next()) is END:
            return END
        read_at = time.perf_counter()
        self._seconds_to_anchor -= read_at - began
        if is_due:
            self.anchor = Anchor(place, digest.of_sample(batch, self._framework), state)
            cost += time.perf_counter() - read_at
            self._seconds_to_anchor = max(_SECONDS_BETWEEN_ANCHORS, _COSTS_BETWEEN_ANCHORS * cost)
        if place == (0, 0):
            self._state()
        self._overlap.note(batch, place, self.anchor.digest)
        return batch

    def _next(self) -> Any:
        if self._failure is not None:
            raise Error(
                "this worker's stream has raised an error, and cannot go on; let the error end "
                "the script, which is then started again at the same batch"
            ) from self._failure
        if self.place == self._reseeded_at and not self._held:
            self._seed()
        try:
            batch = self._held.pop() if self._held else self._draw()
            if self._loaded is not None and self.place.number == 0:
                batch = self._undo_load(self._loaded, batch)
        except BaseException as error:
            self._failure = error
            raise
        self.place = Place(self.place.epoch, self.place.number + (batch is not END))
        return batch

    def _undo_load(self, loaded: _Loaded, batch: Any) -> Any:
        """Some streams would begin every later epoch at the state that was loaded."""
        self._loaded = None
        if loaded.data is not self._data or self._state() != loaded.after_batch:
            return batch
        loaded.data.load_state_dict(loaded.before)
        self.open(loaded.data, self.place.epoch)
        return self._draw()

    def _draw(self) -> Any:
        framework = self._framework
        with rng.preserved(framework):
            rng.set_states(framework, self._generators)
            before = _peek(framework) if self._overlap.wants_digest else None
            self._batches = iter(self._data) if self._batches is None else self._batches
            batch = next(self._batches, END)
            if before is not None and before != _peek(framework):
                self.traits |= Trait.RANDOM
            self._generators = rng.get_states(framework)
        return batch

    def _seed(self) -> None:
        own = rank() + 1 if self.place >= self._reseeded_at else 0
        seeds = [rng.derive(each, Purpose.STREAM, self.place.epoch, own) for each in self._seeds]
        with rng.preserved(self._framework):
            rng.seed_apart(self._framework, *seeds)
            self._generators = rng.get_states(self._framework)

    def seed_script(self, position: int) -> None:
        """Gives the script's own code the same random numbers at this position in every start."""
        rng.seed_apart(
            self._framework, *(rng.derive(e, Purpose.AFTER, position) for e in self._seeds)
        )

    def _state(self) -> bytes:
        """Call it once the epoch has begun. It also finds a source that is live."""
        if hasattr(self._data, "load_state_dict"):
            with contextlib.suppress(Exception):
                state = self._data.state_dict()
                if isinstance(state, dict) and not state:
                    self.traits |= Trait.LIVE
                return zlib.compress(tree.encode("the state", state, self._framework))
        return b""

    # Marks

    def set_mark(self, first: Place, anchor: Anchor, repeats: int = 0, trained: int = 0) -> None:
        """For the step that has the batches from `first` up to the last that was read."""
        if is_supervised():
            places = (first, self.place, repeats, trained, anchor, self._seeds, self._reseeded_at)
            opening, samples = self._overlap.opening, self._overlap.samples
            self._marks.set(OwnMark(*places, opening, self.traits, samples))

    def check_ranks(self, is_at_end: bool = False) -> None:
        """Call it between a step's result and the next read."""
        if (twin := self._overlap.find_twin()) is None:
            self._overlap.check_samples(is_at_end)
        elif Trait.RANDOM in self.traits and self._reseeded_at == NEVER:
            # The script has given all ranks one seed, from which each is to draw its own data.
            self._reseeded_at = self.place
            self._overlap.start_over()
        else:
            raise overlap.refusal(twin)

    # Coming back

    def take_mark(self) -> OwnMark:
        """Call it at a position above 0, before the stream is opened."""
        mark = self._marks.get(rank())
        self._seeds, self._reseeded_at, self.traits = mark.seeds, mark.reseeded_at, mark.traits
        self._lacks_state = not mark.anchor.state and Trait.LIVE not in mark.traits
        self._overlap.resume(mark.opening, mark.reseeded_at != NEVER)
        return mark

    def pass_epoch(self) -> None:
        """The rest is read only if the stream has something that later epochs may depend on."""
        has_state = self._lacks_state and hasattr(self._data, "load_state_dict")
        if has_state or own_generators({"data": self._data}, self._framework):
            while self._next() is not END:
                pass

    def seek(self, data: Iterable[Any], anchor: Anchor, target: Place) -> None:
        """The anchor is in the target's epoch, and not beyond it."""
        if Trait.LIVE in self.traits:
            self.open(data, target.epoch)
            self.place, self.anchor = target, anchor
            return
        if not (anchor.state and self._load(data, anchor)):
            for epoch in range(self.place.epoch + 1, target.epoch):
                self.open(data, epoch)
                self.pass_epoch()
            self.open(data, target.epoch)
            self._skip_to(anchor.place)
            self.differs = not self._is_at(anchor)
        self.anchor = anchor
        self._skip_to(target)
        if self.place != target:
            self.refuse(
                f"its stream ends after {self.place.number} batches, and had at least "
                f"{target.number} before; restore the data, or start a new job with another --dir"
            )

    def _load(self, data: Any, anchor: Anchor) -> bool:
        place, initial = self.place, []
        self.open(data, anchor.place.epoch)
        self.place = anchor.place
        with contextlib.suppress(Exception):
            initial.append(copy.deepcopy(data.state_dict()))
            data.load_state_dict(tree.decode(zlib.decompress(anchor.state), self._framework))
            if self._is_at(anchor):
                self._loaded = _Loaded(data, initial[0], self._state())
                return True
        warnings.warn(
            "the stream's load_state_dict() does not go on where state_dict() was taken, as with "
            "a shuffle buffer of its own, so this worker skips batches instead",
            stacklevel=1,
        )
        for state in initial:
            data.load_state_dict(state)
        self.place, self._failure = place, None
        return False

    def _skip_to(self, place: Place) -> None:
        while self.place < place and self._next() is not END:
            pass

    def _is_at(self, anchor: Anchor) -> bool:
        if self.place != anchor.place or (batch := self._next()) is END:
            return False
        self._held, self.place = [batch], anchor.place
        return digest.agree(anchor.digest, digest.of_sample(batch, self._framework))

    def refuse(self, reason: str | None = None) -> None:
        reason = reason or (
            "its stream does not give the batches that it gave before, so some samples would "
            "count twice and others never. Let it draw only from seeded generators, or give it "
            "state_dict() and load_state_dict(); those of a live source keep an empty dict. To go "
            "on all the same, give --accept-changes"
        )
        self._handle.call(abi.pace_job_refuse, reason.encode())

"""What a rank keeps with its position, so that its own stream can go on from there."""

import ctypes
import struct
from enum import IntFlag, auto
from typing import NamedTuple

from paceline._binding import abi
from paceline._binding.handle import Handle

_HEAD = struct.Struct("<" + "IQ" * 4 + "2I12s3I2IBBBH")


class Place(NamedTuple):
    epoch: int
    number: int
    """Of a batch in that epoch."""


NEVER = Place(2**32 - 1, 0)


class Anchor(NamedTuple):
    """A recent batch, which shows whether a stream has come back to the same place."""

    place: Place
    digest: str
    state: bytes
    """The stream's before that batch, encoded, or empty."""


class Trait(IntFlag):
    LIVE = auto()  # It has said that it has no past to come back to.
    RANDOM = auto()  # It draws from the global generators.
    OWN_SCHEDULE = auto()  # The script changes the rate from step to step, by means of its own.


class Opening(NamedTuple):
    """Hashes of a stream's first batches, and of the first that had its rank's own seeds.

    Each is 0 until there are enough of them, and stays so if they are all alike.
    """

    first: int = 0
    reseeded: int = 0
    batches: int = 0


class OwnMark(NamedTuple):
    first: Place
    end: Place
    """The last step had the batches from the one up to the other."""
    repeats: int
    """So many steps before it had the same batches."""
    trained: int
    """So many epochs before the first's have had steps."""
    anchor: Anchor
    seeds: tuple[int, ...]
    reseeded_at: Place
    opening: Opening
    traits: Trait
    samples: tuple[int, ...]
    """Hashes of some samples of the last batch."""


class OwnMarks:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._size = int(handle.query(abi.pace_job_mark_size))

    def set(self, mark: OwnMark) -> None:
        """What does not fit is left out: a stream can do without its state, by skipping."""
        room, anchor = self._size - _HEAD.size, mark.anchor
        state = anchor.state if len(anchor.state) <= room else b""
        samples = mark.samples[: (room - len(state)) // 4]
        places = (*mark.first, *mark.end, *anchor.place, *mark.reseeded_at)
        facts = (
            mark.repeats,
            mark.trained,
            anchor.digest.encode(),
            *mark.seeds,
            *mark.opening,
            mark.traits,
        )
        head = _HEAD.pack(*places, *facts, len(samples), len(state))
        encoded = head + state + struct.pack(f"<{len(samples)}I", *samples)
        self._handle.call(abi.pace_job_set_mark, encoded.ljust(self._size, b"\0"))

    def get(self, rank: int) -> OwnMark:
        buffer = ctypes.create_string_buffer(self._size)
        self._handle.call(abi.pace_job_read_mark, rank, buffer)
        fields = _HEAD.unpack_from(buffer)
        first, end, anchor, reseeded_at = (Place(*fields[at : at + 2]) for at in range(0, 8, 2))
        repeats, trained, digest, *numbers, traits, count, size = fields[8:]
        body = buffer.raw[_HEAD.size :]
        # Another rank's mark may be torn.
        count = min(count, len(body[size:]) // 4)
        return OwnMark(
            first,
            end,
            repeats,
            trained,
            Anchor(anchor, digest.decode(errors="replace"), body[:size]),
            tuple(numbers[:3]),
            reseeded_at,
            Opening(*numbers[3:]),
            Trait(traits),
            struct.unpack_from(f"<{count}I", body[size:]),
        )

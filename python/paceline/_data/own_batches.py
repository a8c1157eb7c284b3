"""The source of a Job whose workers each bring their own batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._data.own_marks import Place
from paceline._data.own_stream import END, OwnStream
from paceline._data.sources import Collate, Source
from paceline._errors import Error, Refusal
from paceline._frameworks.base import Framework


class _KeptByJob:
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Any) -> None:
        pass


def without_stream(state: Mapping[str, Any] | None, data: Any) -> Mapping[str, Any] | None:
    """A stream's state differs between the workers, and is kept with its position instead."""
    if not isinstance(state, Mapping):
        return state
    own = (data, getattr(data, "dataset", data))
    return {
        name: _KeptByJob() if any(owner is each for each in own) else owner
        for name, owner in state.items()
    }


class OwnBatches(Source):
    """Holds the batch at its rank's position, until a result has moved that on."""

    def __init__(
        self,
        handle: Handle,
        framework: Framework,
        data: Iterable[Any],
        collate: Collate | None,
        epochs: int,
        seed: int,
    ) -> None:
        if epochs > 1 and isinstance(data, Iterator):
            raise ValueError(
                f"data can be read only once, not for {epochs} epochs; give an object whose "
                "__iter__ starts again"
            )
        self._handle, self._data, self._collate, self._epochs = handle, data, collate, epochs
        self._stream = OwnStream(handle, framework, seed)
        self._batch: Any = END
        self._position: int | None = None
        self._is_dry = False

    def check_known(self, name: str, is_early: bool) -> None:
        if name == "ends_epoch" or self._epochs > 1:
            raise Refusal(
                f"step.{name} is not known, as workers that bring their own batches may end an "
                "epoch in different steps; count with step.number, or give a ShardedStream"
            )

    def prepare(self) -> None:
        # Before its first step a worker does not know its position.
        if self._position is not None:
            self.gives_back()

    def gives_back(self) -> bool:
        stream, position = self._stream, self._stream.position
        # A worker that has loaded an older state replays the steps up to its batch.
        if self._is_dry or (self._position is not None and position <= self._position):
            return False
        if self._position is None and position == 0:
            stream.open(self._data, 0)
        elif self._position is None:
            mark = stream.take_mark()
            stream.seek(self._data, mark.anchor, mark.end)
        else:
            for _ in range(self._position + 1, position):
                self._read()
            stream.check_ranks()
        self._batch, self._position = self._read(), position
        if self._batch is END:
            stream.check_ranks(is_at_end=True)
            self._is_dry = True
            return self._handle.call(abi.pace_job_run_dry) == abi.AGAIN
        self._batch = self._collate(self._batch) if self._collate else self._batch
        stream.set_mark(Place(stream.place.epoch, stream.place.number - 1), stream.anchor)
        return False

    def _read(self) -> Any:
        stream = self._stream
        while (batch := stream.read()) is END and stream.place.epoch + 1 < self._epochs:
            stream.open(self._data, stream.place.epoch + 1)
        return batch

    def fetch(self, step: abi.Step, batch: abi.Batch) -> tuple[Any, None]:
        if self._stream.differs and not step.accepts_changes:
            self._stream.refuse()
        if self._stream.position != self._position:
            raise Error("the job has gone back to batches that this worker's stream has passed")
        return self._batch, None

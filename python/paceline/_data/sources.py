"""The interface to the data, and the source of samples that have an index."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._data import orders, rng
from paceline._data.digest import digest
from paceline._data.epochs import Epochs
from paceline._data.generators import own_generators
from paceline._data.loaders import PREFETCH_DEPTH, Loaders, Request
from paceline._data.rng import Purpose
from paceline._data.slots import BatchSlots, Slots
from paceline._errors import Refusal
from paceline._frameworks.base import Framework, Stateful

Collate = Callable[[Any], Any]

EPOCH_PART = "(epoch of the data)"


def is_stream(data: Any, framework: Framework, has_sampler: bool = False) -> bool:
    if has_sampler and (framework.is_iterable_dataset(data) or not hasattr(data, "__getitem__")):
        raise TypeError("a sampler needs data with __getitem__, and this is a stream; leave it out")
    if framework.is_iterable_dataset(data):
        return True
    if has_sampler or (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return False
    if isinstance(data, Iterable):
        return True
    raise TypeError(
        f"data is a {type(data).__name__}; give something with __len__ and __getitem__, or an "
        "iterable of this worker's own batches"
    )


class Source:
    """The engine's interface to the data."""

    def parts(self, owners: list[Any]) -> dict[str, Stateful]:
        """Returns what the data adds to the state, which has these objects."""
        return {}

    def describe(self) -> None:
        """Tells the library what must be the same on every worker and in every start."""

    def prepare(self) -> None:
        """Is called before each step."""

    def gives_back(self) -> bool:
        """Tells whether the step that has just begun was given back, for lack of a batch."""
        return False

    def begin_step(self, step: abi.Step) -> None:
        """Is called once the step is known, before the script sees it."""

    def check_known(self, name: str, is_early: bool) -> None:
        """Refuses a step's `epoch` or `ends_epoch` where its value could be wrong.

        It is early until the inner loop has ended.
        """

    def read_ahead(self) -> None:
        """Answers the library's request of that name, before a step."""
        raise NotImplementedError

    def fetch(self, step: abi.Step, batch: abi.Batch) -> tuple[Any, list[Any] | None]:
        """Returns a pass's data and indices. A pass without indices is empty."""
        raise NotImplementedError

    def end_pass(self, has_weight: bool) -> None:
        """Is called while the fetched pass can still be added to."""

    def is_empty(self, step: abi.Step) -> bool:
        """Tells whether no slot of the step has any samples."""
        return False

    def before_update(self, step: abi.Step) -> None:
        """Is called on every worker, in a step that has a result."""

    def close(self) -> None:
        """Is called when the job has ended."""


def _length_of(data: Any) -> int | None:
    """With a sampler the data needs none."""
    return len(data) if hasattr(data, "__len__") else None


def _samples_of(data: Any, indices: list[int]) -> Any:
    if getattr(data, "__getitems__", None):
        return data.__getitems__(indices)
    return [data[index] for index in indices]


class Samples(Source):
    def __init__(
        self,
        handle: Handle,
        framework: Framework,
        data: Any,
        collate: Collate,
        loaders: int,
        seed: int = 0,
        slots: Slots | None = None,
    ) -> None:
        self._random_parts = {"data": data, "collate": collate}
        self._generators = own_generators(self._random_parts, framework)

        def load(request: Request) -> Any:
            rng.seed_all(framework, request.seed, Purpose.LOAD)
            rng.seed_each(self._generators, request.seed, Purpose.LOAD)
            return collate(_samples_of(data, request.indices))

        self._handle, self._framework = handle, framework
        self._data, self._length, self._seed = data, _length_of(data), seed
        self._slots = slots
        self._load = load
        self._epochs = Epochs(data)
        self._epoch: int | None = None
        self._loaders = Loaders(loaders, load, framework)

    def parts(self, owners: list[Any]) -> dict[str, Stateful]:
        state = self._epochs.state()
        parts = {} if state is None else {EPOCH_PART: state}
        if self._slots is not None and not self._handle.is_async:
            parts[orders.PART] = self._slots.order.part(owners)
        return parts

    def describe(self) -> None:
        framework = self._framework
        keys = range(self._length or 0) if self._slots is None else self._slots.order.some_keys()

        def load(number: int) -> Any:
            rng.seed_all(framework, number, Purpose.PROBE)
            rng.seed_each(self._generators, number, Purpose.PROBE)
            return _samples_of(self._data, [keys[number]])

        def probe(_: Request) -> str:
            with rng.preserved(framework):
                self._tell_epoch(0)
                return digest(len(keys), load, framework)

        # Samples are read where the steps will read them, so that no open file is shared by a fork.
        loaders = Loaders(min(self._loaders.count, 1), probe, framework)
        request = Request(0, 0, 0, [])
        text = loaders.get([request]) if loaders.count else probe(request)
        loaders.close()
        if loaders.has_given_up:
            self._loaders.give_up()
        self._handle.describe(abi.Topic.DATA, "samples", text)
        if self._slots is not None:
            what = "a digest of the sampler's first epoch"
            self._handle.describe(abi.Topic.SETTING, what, self._slots.order.first_digest)

    def _tell_epoch(self, epoch: int) -> None:
        rng.seed_all(self._framework, self._seed, Purpose.EPOCH, epoch)
        rng.seed_each(self._generators, self._seed, Purpose.EPOCH, epoch)
        self._epochs.tell(epoch)
        # That may have made new ones.
        self._generators = own_generators(self._random_parts, self._framework)

    def begin_step(self, step: abi.Step) -> None:
        # As with a DataLoader, each epoch sees what the script has changed in the dataset.
        if step.epoch != self._epoch:
            self._loaders.close()
            self._epoch = step.epoch
            self._tell_epoch(step.epoch)

    def fetch(self, step: abi.Step, batch: abi.Batch) -> tuple[Any, list[int] | None]:
        if batch.slot == batch.first_slot and (length := _length_of(self._data)) != self._length:
            raise Refusal(
                f"the data had {self._length} samples when the job was made, and now has {length}; "
                "keep its length fixed, or export the weights and start a new job from those"
            )
        request = self._request_for(batch)
        if not request.indices:
            return None, []
        if self._loaders.count == 0:
            return self._load(request), request.indices
        # A pass of an earlier step says nothing about what comes next.
        is_late = batch.step != step.number and not self._handle.is_async
        upcoming = [] if is_late else self._upcoming(step, batch)
        return self._loaders.get([request, *upcoming]), request.indices

    def _request_for(self, batch: abi.Batch) -> Request:
        indices = batch.indices[: batch.count]
        if self._slots is not None:
            indices = self._slots.indices(batch.epoch, indices)
        return Request(batch.step, batch.slot, batch.seed, indices)

    def is_empty(self, step: abi.Step) -> bool:
        if not isinstance(self._slots, BatchSlots) or step.has_owed:
            return False
        # After an async checkpoint a step may have the batches of an earlier one.
        self._handle.call(abi.pace_peek_batch, step.number, 0, first := abi.Batch())
        return self._slots.is_empty(first.epoch, first.indices[0] // self._slots.sizes.batch_size)

    def before_update(self, step: abi.Step) -> None:
        if self._slots is not None and not self._handle.is_async:
            self._slots.order.commit(step.epoch, step.oldest_epoch)

    def _upcoming(self, step: abi.Step, batch: abi.Batch) -> Iterator[Request]:
        """A worker usually keeps its slots from step to step. In async mode its next is unknown."""
        peeked, number, slot = abi.Batch(), step.number, batch.slot + batch.slots
        for _ in range(PREFETCH_DEPTH * self._loaders.count):
            if slot == batch.end_slot and self._handle.is_async:
                return
            if slot == batch.end_slot:
                number, slot = number + 1, batch.first_slot
            # The next epoch has new loaders, and the script may yet change its sampler.
            is_there = self._handle.call(abi.pace_peek_pass, number, slot, peeked) == abi.OK
            if not is_there or peeked.epoch != batch.epoch:
                return
            request = self._request_for(peeked)
            yield from [request] if request.indices else []
            slot += peeked.slots

    def close(self) -> None:
        self._loaders.close()


def count_samples(data: Any) -> int | None:
    """Returns the length of the first tensor or array in a stream's batch."""
    if hasattr(data, "shape"):
        return int(data.shape[0]) if len(data.shape) > 0 else None
    if isinstance(data, Mapping | list | tuple):
        counts = map(count_samples, data.values() if isinstance(data, Mapping) else data)
        return next((count for count in counts if count is not None), None)
    return None

"""A script's own sampler. The library deals out positions, and this gives the samples at them."""

import contextlib
import copy
import functools
import hashlib
import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline._data import rng
from paceline._data.epochs import wrapped_in
from paceline._data.generators import own_generators
from paceline._data.rng import Purpose
from paceline._errors import Refusal
from paceline._frameworks.base import Framework, Stateful

PART = "(order of the data)"
# A batch sampler is run for so many epochs at the start, to see whether their lengths differ.
_TRIED_EPOCHS = 4
_PROBED_KEYS = 4096
# A sampler is taken for endless beyond this many times its data, if that is over the least.
_MOST_REPEATS, _LEAST_LIMIT = 16, 2**22
_DEEPEST = 4


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index


def _length_or_0(value: Any) -> int:
    with contextlib.suppress(TypeError, AttributeError, NotImplementedError, OverflowError):
        return len(value)
    return 0


class Epoch:
    """The indices of one epoch, and for a batch sampler where each batch ends."""

    def __init__(self, indices: Any, ends: Any = None) -> None:
        self.indices, self.ends = indices, ends

    @staticmethod
    def of(sampler: Any, has_batches: bool, limit: int) -> "Epoch":
        items: list[Any] = []
        ends: list[int] = []
        for batch in sampler if has_batches else [iter(sampler)]:
            items += itertools.islice(_plain(batch), limit + 1)
            ends += [len(items)] * (len(items) > (ends[-1] if ends else 0))
            if len(items) > limit:
                raise Refusal(
                    f"the sampler gives over {limit} samples in an epoch, and seems to have no "
                    "end; let it end after each epoch, and give the job steps= or epochs="
                )
        if set(map(type, items)) - {int}:
            items = list(map(_plain, items))
        # An array takes a fifth of the memory of a list of Python's integers.
        indices = items if set(map(type, items)) - {int} else np.array(items, "int64")
        return Epoch(indices, np.array(ends, "int64") if has_batches else None)

    def __len__(self) -> int:
        return len(self.indices if self.ends is None else self.ends)

    def between(self, begin: int, end: int) -> list[Any]:
        return list(_plain(self.indices[begin:end]))

    def batch(self, number: int) -> list[Any]:
        return self.between(self.ends[number - 1] if number else 0, self.ends[number])

    @functools.cached_property
    def digest(self) -> str:
        is_array = isinstance(self.indices, np.ndarray)
        # Each machine may keep the same files in another folder.
        keys = (str(each).rpartition("/")[2] for each in self.indices)
        hashed = hashlib.blake2b(
            self.indices if is_array else repr(list(keys)).encode("utf-8", "replace"), digest_size=8
        )
        hashed.update(b"" if self.ends is None else self.ends.tobytes())
        return hashed.hexdigest()


class Order:
    """Makes each epoch's order from the seed and the epoch's number, the same on every worker.

    Some samplers change as they are run, as to count their epochs. Then a copy is run through the
    earlier epochs first, unless the sampler is in the state, which has its count.
    """

    def __init__(
        self, sampler: Any, has_batches: bool, dataset: Any, framework: Framework, seed: int
    ) -> None:
        self.sampler = sampler
        self._has_batches = has_batches
        self._datasets = {id(each): each for each in wrapped_in(dataset)}
        self._framework, self._seed = framework, seed
        self._limit = max(_MOST_REPEATS * max(map(_length_or_0, (dataset, sampler))), _LEAST_LIMIT)
        self._epochs: dict[int, Epoch] = {}
        # What the state says of the order of the last step.
        self._saved: dict[str, Any] = {}
        self._is_in_state = self._is_shared = False
        self._counting, self._counted, self._counting_from = None, 0, b""
        self._first_content = self._content_at_start()
        trial = self._copy()
        first = self._draw(trial, 0)
        self._counts = self._content(trial) != self._first_content
        if self._counts and trial is sampler:
            raise Refusal(
                "the sampler changes as it is run, and copy.deepcopy() fails on it, so a restarted "
                "worker could not repeat it; let it make each epoch's order from that epoch alone"
            )
        if self._draw(self._copy(), 0).digest != first.digest:
            raise Refusal(
                "the sampler gives another order each time, so the workers would not agree on it; "
                "draw from the global random generators or from one in an attribute, which the "
                "job seeds for each epoch"
            )
        self.first_digest, self.length = first.digest, len(first)
        self._keys = first.between(0, _PROBED_KEYS)
        self.batch_size = max(1, round(len(first.indices) / max(1, len(first))))
        """A batch sampler's mean."""
        self.varies = has_batches and self._may_vary(trial, first)
        """The epochs may differ in their number of batches."""

    def _may_vary(self, trial: Any, first: Epoch) -> bool:
        if isinstance(trial, list | tuple):
            return False
        has_several_sizes = len(set(np.diff(first.ends[:-1], prepend=0))) > 1
        later = (self._draw(trial, each) for each in range(1, _TRIED_EPOCHS))
        return has_several_sizes or any(len(each) != self.length for each in later)

    def _copy(self) -> Any:
        try:
            return copy.deepcopy(self.sampler, dict(self._datasets))
        except (TypeError, RuntimeError, pickle.PickleError):
            return self.sampler

    def _content(self, value: Any, depth: int = 0) -> bytes:
        """A hash of what a sampler holds, but for its data and its random generators."""
        framework = self._framework
        if id(value) in self._datasets or depth > _DEEPEST or framework.state_of_generator(value):
            return b""
        if framework.is_readable(value):
            (content,) = framework.bytes_of([value])
        elif isinstance(value, np.ndarray | np.generic):
            content = value.tobytes()
        elif isinstance(value, int | float | str):
            content = repr(value).encode(errors="replace")
        else:
            held = (
                value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
            )
            items = held.values() if isinstance(held, dict) else held
            is_flat = set(map(type, items)) <= {int, float}
            parts = (
                [repr(list(items)).encode()]
                if is_flat
                else [self._content(e, depth + 1) for e in items]
            )
            content = b"".join(parts)
        return hashlib.blake2b(content, digest_size=8).digest()

    def _content_at_start(self) -> bytes:
        sampler = self._copy()
        with rng.preserved(self._framework):
            self._prepare(sampler, 0)
        return self._content(sampler)

    def _prepare(self, sampler: Any, epoch: int) -> None:
        rng.seed_all(self._framework, self._seed, Purpose.ORDER, epoch)
        generators = own_generators({"sampler": sampler}, self._framework)
        rng.seed_each(generators, self._seed, Purpose.ORDER, epoch)
        for each in (sampler, getattr(sampler, "sampler", None)):
            if callable(tell := getattr(each, "set_epoch", None)):
                tell(epoch)

    def _draw(self, sampler: Any, epoch: int) -> Epoch:
        with rng.preserved(self._framework):
            self._prepare(sampler, epoch)
            return Epoch.of(sampler, self._has_batches, self._limit)

    def _make(self, epoch: int) -> Epoch:
        if self._is_in_state or (self._is_shared and not self._counts):
            return self._draw(self._copy(), epoch)
        content = self._content_at_start()
        if not self._is_shared and content != self._first_content:
            raise Refusal(
                "the script changes its sampler, but in async mode the other workers never see "
                "that; let the sampler's set_epoch() make the change, or use --mode sync"
            )
        if not self._counts:
            return self._draw(self._copy(), epoch)
        if self._counted > epoch or content != self._counting_from:
            self._counting, self._counted, self._counting_from = self._copy(), 0, content
        for earlier in range(self._counted, epoch):
            self._draw(self._counting, earlier)
        self._counted = epoch + 1
        return self._draw(self._counting, epoch)

    def of_epoch(self, epoch: int) -> Epoch:
        """Besides those of the state, the last two are kept, since a step may come late."""
        if epoch not in self._epochs:
            made, saved = self._make(epoch), self._saved_epochs()
            if epoch in saved and saved[epoch]["digest"] != made.digest:
                raise Refusal(
                    f"the sampler gives another order for epoch {epoch} than when that epoch "
                    "began, so some samples would count twice; let it give integers, whose order "
                    "is saved"
                )
            kept = [*saved, *list(self._epochs)[-1:]]
            self._epochs = {n: e for n, e in self._epochs.items() if n in kept} | {epoch: made}
        return self._epochs[epoch]

    def some_keys(self) -> Sequence[Any]:
        return self._keys

    # The state

    def part(self, owners: list[Any]) -> Stateful:
        """The script may change a sampler after its epoch has begun, so the order travels."""
        inner = getattr(self.sampler, "sampler", self.sampler)
        self._is_in_state = any(each is self.sampler or each is inner for each in owners)
        self._is_shared = True
        return Stateful(lambda: self._saved, self._load)

    def _saved_epochs(self) -> dict[int, dict[str, Any]]:
        saved = [*self._saved.get("owed", []), self._saved] if self._saved else []
        return {each["epoch"]: each for each in saved}

    def commit(self, epoch: int, oldest_epoch: int) -> None:
        """The state changes only with a step's result. It keeps the orders of the earlier epochs
        of which local steps still owe samples."""
        if self._saved.get("epoch") == epoch:
            return
        order = self.of_epoch(epoch)
        owed = [
            {key: value for key, value in each.items() if key != "owed"}
            for number, each in self._saved_epochs().items()
            if oldest_epoch <= number < epoch
        ]
        self._saved = {"first": self.first_digest, "epoch": epoch, "digest": order.digest}
        self._saved |= {"owed": owed} if owed else {}
        if isinstance(order.indices, np.ndarray):
            self._saved |= {"indices": order.indices, "ends": order.ends}
        if self._is_in_state:
            self._draw(self.sampler, epoch)

    def _load(self, saved: dict[str, Any]) -> None:
        """Only --accept-changes admits another sampler, which then wins."""
        self._saved = saved if saved.get("first") == self.first_digest else {}
        self._epochs = {
            number: Epoch(each["indices"], each["ends"])
            for number, each in self._saved_epochs().items()
            if "indices" in each
        }

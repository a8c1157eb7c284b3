"""A script's own sampler. The library deals out positions, and this gives the samples at them."""

import copy
import functools
import hashlib
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline._data import rng
from paceline._data.generators import own_generators
from paceline._data.rng import Purpose
from paceline._errors import Refusal
from paceline._frameworks.base import Framework, Stateful

PART = "(order of the data)"
# A batch sampler is run for so many epochs at the start, to see whether their lengths differ.
_TRIED_EPOCHS = 4
_HASHED_ITEMS = 4096


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index


class Epoch:
    """The indices of one epoch, and for a batch sampler where each batch ends."""

    def __init__(self, indices: Any, ends: Any = None) -> None:
        self.indices, self.ends = indices, ends

    @staticmethod
    def of(sampler: Any, has_batches: bool) -> "Epoch":
        batches = [list(_plain(each)) for each in sampler] if has_batches else []
        items = [index for each in batches for index in each] if has_batches else [*iter(sampler)]
        if set(map(type, items)) - {int}:
            items = list(map(_plain, items))
        # An array takes a fifth of the memory of a list of Python's integers.
        indices = items if set(map(type, items)) - {int} else np.array(items, "int64")
        ends = np.cumsum([len(each) for each in batches if each], dtype="int64")
        return Epoch(indices, ends if has_batches else None)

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
    """Makes each epoch's order from the seed and the epoch's number, the same on every worker."""

    def __init__(
        self, sampler: Any, has_batches: bool, dataset: Any, framework: Framework, seed: int
    ) -> None:
        self.sampler = sampler
        self._has_batches, self._dataset = has_batches, dataset
        self._framework, self._seed = framework, seed
        self._epochs: dict[int, Epoch] = {}
        # What the state says of the order of the last step.
        self._saved: dict[str, Any] = {}
        self._is_in_state = False
        trial = self._copy()
        first = self._draw(trial, 0)
        self.first_digest, self.length = first.digest, len(first)
        self._keys = first.between(0, _HASHED_ITEMS)
        # Some count their epochs by themselves. A copy is then run through the earlier ones.
        self._counts = self._draw(trial, 0).digest != first.digest
        self._counting, self._counted = None, 0
        if self._counts and self._draw(self._copy(), 0).digest != first.digest:
            raise Refusal(
                "the sampler gives another order each time, so the workers would not agree on it; "
                "draw from the global random generators or from one in an attribute, which the "
                "job seeds for each epoch"
            )
        self.batch_size = max(1, round(len(first.indices) / max(1, len(first))))
        """A batch sampler's mean."""
        later = range(1, _TRIED_EPOCHS if has_batches else 0)
        self.varies = any(len(self._draw(trial, each)) != self.length for each in later)

    def _copy(self) -> Any:
        try:
            return copy.deepcopy(self.sampler, {id(self._dataset): self._dataset})
        except (TypeError, RuntimeError, pickle.PickleError):
            return self.sampler

    def _draw(self, sampler: Any, epoch: int) -> Epoch:
        with rng.preserved(self._framework):
            rng.seed_all(self._framework, self._seed, Purpose.ORDER, epoch)
            generators = own_generators({"sampler": sampler}, self._framework)
            rng.seed_each(generators, self._seed, Purpose.ORDER, epoch)
            for each in (sampler, getattr(sampler, "sampler", None)):
                if callable(tell := getattr(each, "set_epoch", None)):
                    tell(epoch)
            return Epoch.of(sampler, self._has_batches)

    def _make(self, epoch: int) -> Epoch:
        if not self._counts:
            return self._draw(self.sampler, epoch)
        if self._counting is None or self._counted > epoch:
            self._counting, self._counted = self._copy(), 0
        for earlier in range(self._counted, epoch):
            self._draw(self._counting, earlier)
        self._counted = epoch + 1
        return self._draw(self._counting, epoch)

    def of_epoch(self, epoch: int) -> Epoch:
        """The last two are kept, since in async mode a step may come late."""
        if epoch not in self._epochs:
            made = self._make(epoch)
            if self._saved.get("epoch") == epoch and self._saved["digest"] != made.digest:
                raise Refusal(
                    f"the sampler gives another order for epoch {epoch} than when that epoch "
                    "began, so some samples would count twice; if the script changes it, give it "
                    "in state=, with the methods state_dict() and load_state_dict()"
                )
            self._epochs = dict(list(self._epochs.items())[-1:]) | {epoch: made}
        return self._epochs[epoch]

    def some_keys(self) -> Sequence[Any]:
        return self._keys

    # The state

    def part(self, owners: list[Any]) -> Stateful:
        """A sampler in the state may have changed since its epoch began, so its order travels."""
        inner = getattr(self.sampler, "sampler", self.sampler)
        self._is_in_state = any(each is self.sampler or each is inner for each in owners)
        return Stateful(lambda: self._saved, self._load)

    def commit(self, epoch: int) -> None:
        """The state changes only with a step's result."""
        if self._saved.get("epoch") != epoch:
            order = self.of_epoch(epoch)
            self._saved = {"first": self.first_digest, "epoch": epoch, "digest": order.digest}
            self._saved |= (
                {"indices": order.indices, "ends": order.ends} if self._is_in_state else {}
            )

    def _load(self, saved: dict[str, Any]) -> None:
        """Only --accept-changes admits another sampler, which then wins."""
        self._saved = saved if saved.get("first") == self.first_digest else {}
        self._epochs = {}
        if "indices" in self._saved:
            self._epochs[saved["epoch"]] = Epoch(saved["indices"], saved["ends"])

"""Reads the arguments of a Job that describe indexable data, and those of a DataLoader."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

from paceline._binding.handle import checked_integer
from paceline._data import hugging_face
from paceline._data.orders import Order
from paceline._data.sharded_stream import ShardedStream
from paceline._data.slots import BatchSlots, SampleSlots, Sizes, Slots
from paceline._data.sources import Collate
from paceline._frameworks.base import Framework
from paceline._process.environment import world_size

_SEEDING_NAMES = {"torch", "paddle", "np", "numpy", "random", "utils", "data", "io", "cuda", "id"}
_SEEDING_NAMES |= {"get_worker_info", "get_state", "int", "args", "rank", "get_rank"}


def _has_own_stream(loader: Any, framework: Framework) -> bool:
    """The job cannot deal such data out, so the loader's batches are this worker's own."""
    is_dealt_out = hugging_face.is_iterable_dataset(loader.dataset)
    return framework.is_iterable_dataset(loader.dataset) and not is_dealt_out


@dataclass
class DataArguments:
    data: Any
    batch_size: int
    """0 if it was left out, as is `micro_batch`."""
    micro_batch: int
    shuffle: bool
    drop_last: bool
    collate: Collate | None
    loaders: int
    sampler: Any
    batch_sampler: Any
    passes: int = 0
    """If it is not 0, a step has this many of the batch sampler's batches."""

    @property
    def has_sampler(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    def take_apart(self, framework: Framework) -> None:
        """Replaces a DataLoader, and a sampler that the job can stand in for, by its settings."""
        if framework.is_loader(self.data) and not _has_own_stream(self.data, framework):
            self._take_loader(framework)
        if hugging_face.is_iterable_dataset(self.data) and self.batch_size:
            self.data = hugging_face.as_stream(self.data)
        if isinstance(self.data, ShardedStream) and self.has_sampler:
            raise TypeError(
                "a sampler needs data with __getitem__, and this is a stream; leave it out"
            )
        if self.sampler is not None and self.batch_sampler is not None:
            raise TypeError("the job has both sampler and batch_sampler; give one of them")
        if (batches := self.batch_sampler) is not None:
            if self.micro_batch not in (0, getattr(batches, "batch_size", None)):
                raise ValueError(
                    "micro_batch differs from the size of the given batches, which are the "
                    "passes; leave it out"
                )
            self._take_batch_sampler(framework)
        kind = framework.stock_name_of(self.sampler)
        if kind == "DistributedSampler" and len(self.sampler.dataset) == len(self.data):
            self.shuffle, self.sampler = self.sampler.shuffle, None
        elif kind in ("SequentialSampler", "SequenceSampler", "RandomSampler"):
            is_all = len(self.sampler) == len(self.sampler.data_source) == len(self.data)
            if is_all and not getattr(self.sampler, "replacement", False):
                self.shuffle, self.sampler = kind == "RandomSampler", None

    def _take_loader(self, framework: Framework) -> None:
        loader = self.data
        if self.has_sampler:
            raise TypeError(
                "data is a DataLoader, which has its own sampler; give the job no other"
            )
        is_sharded = hugging_face.is_iterable_dataset(loader.dataset)
        if type(loader).__iter__ is not framework.data_module.DataLoader.__iter__:
            raise TypeError(
                f"data is a {type(loader).__name__} with its own __iter__, which the job would not "
                "call; give a plain DataLoader, and change the batches in its collate_fn"
            )
        if loader.batch_sampler is None:
            raise TypeError(
                "data is a DataLoader without a batch size; give it one, or give its dataset and "
                "a batch_sampler to the job"
            )
        if (start := loader.worker_init_fn) is not None and not only_seeds(start):
            raise TypeError(
                "data is a DataLoader with a worker_init_fn, which the job's loaders would not "
                "call; leave it out, and let the dataset open its files at their first use"
            )
        self.data, self.batch_sampler = loader.dataset, loader.batch_sampler
        if is_sharded:
            self.micro_batch, self.batch_sampler = loader.batch_size, None
            self.batch_size = self.batch_size or _one_pass(self.micro_batch)
            self.drop_last |= loader.drop_last
        self.collate = self.collate or framework.collate_of(loader)
        self.loaders = self.loaders or loader.num_workers

    def _take_batch_sampler(self, framework: Framework) -> None:
        batches, kind = self.batch_sampler, framework.stock_name_of(self.batch_sampler)
        is_distributed = kind == "DistributedBatchSampler" and len(batches.dataset) == len(
            self.data
        )
        if kind != "BatchSampler" and not is_distributed:
            return
        self.micro_batch = checked_integer("the batch size", batches.batch_size, bits=32)
        self.sampler, self.batch_sampler = None if is_distributed else batches.sampler, None
        self.shuffle = batches.shuffle if is_distributed else self.shuffle
        self.drop_last |= batches.drop_last
        self.batch_size = self.batch_size or _one_pass(self.micro_batch)
        if self.batch_size % self.micro_batch:
            raise ValueError(
                f"batch_size is {self.batch_size}, and each pass has {self.micro_batch} samples; "
                "give a multiple of that, for the samples of a step on all workers"
            )

    def slots(self, framework: Framework, seed: int) -> Slots | None:
        """None if the library's own order is wanted."""
        has_batches = self.batch_sampler is not None
        self._check_batch_size()
        if (sampler := self.batch_sampler if has_batches else self.sampler) is None:
            return None
        _check_sampler(sampler)
        order = Order(sampler, has_batches, self.data, framework, seed)
        if order.length == 0:
            raise ValueError("the sampler gives nothing; check the data")
        if not has_batches:
            return SampleSlots(order, self.batch_size, self.micro_batch)
        size = self.passes * order.batch_size or self.batch_size or _one_pass(order.batch_size)
        return BatchSlots(order, size, self.drop_last)

    def sizes_of_stream(self) -> dict[str, int]:
        self._check_batch_size()
        sizes = {"batch_size": self.batch_size, "micro_batch": self.micro_batch}
        return sizes | {"shards": len(self.data.shards)}

    def _check_batch_size(self) -> None:
        if self.batch_sampler is None and not self.batch_size:
            raise TypeError("batch_size is missing; give the samples of a step, on all workers")

    def sizes(self) -> Sizes:
        return Sizes(len(self.data), self.batch_size, self.micro_batch)


def _one_pass(size: int) -> int:
    if world_size() > 1:
        warnings.warn(
            f"without batch_size a step is one batch of {size}, which one worker computes; give "
            "the samples of a step on all workers",
            stacklevel=5,
        )
    return size


def only_seeds(function: Any) -> bool:
    """The job seeds the loaders itself."""
    while isinstance(function, functools.partial):
        function = function.func
    names = set(getattr(getattr(function, "__code__", None), "co_names", ()))
    seeds = {name for name in (*names, getattr(function, "__name__", "")) if "seed" in name.lower()}
    return bool(seeds) and names <= seeds | _SEEDING_NAMES


def _check_sampler(sampler: Any) -> None:
    if not hasattr(sampler, "__iter__") or hasattr(sampler, "__next__"):
        raise TypeError(
            f"the sampler is a {type(sampler).__name__}; give one whose __iter__ starts an epoch"
        )
    for each in (sampler, getattr(sampler, "sampler", None)):
        for name in ("num_replicas", "world_size", "nranks"):
            if isinstance(count := getattr(each, name, None), int) and count > 1:
                raise ValueError(
                    f"the sampler has {name}={count}, so it gives only one rank's samples; make "
                    "it for one rank, since the job shares its order among the workers"
                )

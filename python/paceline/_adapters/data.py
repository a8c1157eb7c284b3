"""Makes a job's data from a framework's loader, with the batches that its own loop would have."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from paceline._adapters.habits import FRAMEWORKS
from paceline._adapters.patching import is_from, refuse
from paceline._api.data_arguments import only_seeds
from paceline._data import hugging_face
from paceline._data.sharded_stream import ShardedStream

_MOST_PASSES = 1024


class Data(NamedTuple):
    arguments: dict[str, Any]
    """Those of a Job."""
    passes: int
    """In a full step."""
    batches: int | None
    """The passes of an epoch, if that is known."""
    least_samples: int = 0
    """A pass of a sharded stream is left out if it has fewer."""
    samples: int | None = None
    """Those of an epoch, if all its batches but the last have `micro_batch`."""

    @property
    def is_stream(self) -> bool:
        return isinstance(self.arguments["data"], ShardedStream)

    @property
    def steps_per_epoch(self) -> int | None:
        return None if self.batches is None else math.ceil(self.batches / self.passes)


class _Shuffled:
    """The order of both DistributedSampler and Accelerate's sampler, so that a run that has begun
    with either goes on with the samples that it has not had."""

    def __init__(self, length: int, seed: int) -> None:
        self._length, self._seed, self._epoch = length, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed((self._seed + self._epoch) % 2**64)
        return iter(torch.randperm(self._length, generator=generator).tolist())


class _First:
    """The start of each epoch of a sampler or a batch sampler."""

    def __init__(self, whole: Any, length: int) -> None:
        self._whole, self._length = whole, length

    def set_epoch(self, epoch: int) -> None:
        for each in self._whole, getattr(self._whole, "sampler", None):
            getattr(each, "set_epoch", int)(epoch)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._whole, self._length)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def is_plain_loader(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def is_indexable(loader: Any) -> bool:
    is_plain = is_plain_loader(loader) and loader.batch_sampler is not None
    return is_plain and not isinstance(loader.dataset, IterableDataset)


def _check_start_of_loaders(loader: Any) -> None:
    start = loader.worker_init_fn
    is_stock = is_from(getattr(start, "func", start), FRAMEWORKS)
    if loader.num_workers and start is not None and not is_stock and not only_seeds(start):
        refuse(
            "the training's DataLoader has a worker_init_fn, which Paceline's loaders would not "
            "call; leave it out, and let the dataset open its files at their first use"
        )


def _order_of(sampler: Any, seed: int) -> Any:
    is_stock = type(sampler) is RandomSampler or type(sampler).__name__ == "SeedableRandomSampler"
    if is_stock and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return _Shuffled(len(sampler), getattr(sampler, "initial_seed", seed))
    return sampler


def _of_indexable(loader: Any, passes: int, limit: int | None, seed: int) -> Data:
    _check_start_of_loaders(loader)
    batches = loader.batch_sampler
    count = length_of(batches) if limit is None else limit
    given = {"data": loader.dataset, "collate": loader.collate_fn, "loaders": loader.num_workers}
    if type(batches) is not BatchSampler or count is None:
        limited = batches if limit is None else _First(batches, limit)
        return Data(given | {"batch_sampler": limited}, passes, count)
    size, sampler = batches.batch_size, _order_of(batches.sampler, seed)
    given["sampler"] = _First(sampler, min(len(sampler), count * size))
    return Data(
        given | {"batch_size": passes * size, "micro_batch": size},
        passes,
        count,
        0,
        len(given["sampler"]),
    )


def of_batches(read: Callable[[], Iterable[Any]], passes: int, count: int | None) -> Data:
    """Every worker reads all the batches, and keeps those of its own passes."""
    stream = ShardedStream([0], lambda _: itertools.islice(read(), count), shuffle_buffer=0)
    given = {"data": stream, "collate": lambda items: items[0], "shuffle": False}
    return Data(given | {"batch_size": passes, "micro_batch": 1}, passes, count)


def in_this_process(loader: Any) -> Iterable[Any]:
    """A DataLoader's processes would each give a part of a stream, in an order of their own."""
    if not is_plain_loader(loader) or not isinstance(loader.dataset, IterableDataset):
        return loader  # type: ignore[no-any-return]
    _check_start_of_loaders(loader)
    settings = {"collate_fn": loader.collate_fn, "drop_last": loader.drop_last}
    return DataLoader(loader.dataset, loader.batch_size, **settings)  # type: ignore[no-any-return]


def of_loader(loader: Any, passes: int, seed: int, limit: int | None = None) -> Data:
    """`limit` is the most batches that an epoch may have."""
    if passes > _MOST_PASSES:
        refuse(
            f"a step would have {passes} batches, from the workers and the accumulation, and the "
            f"limit is {_MOST_PASSES}; accumulate less, with larger batches"
        )
    length = length_of(loader)
    limit = None if limit is None or (length is not None and length <= limit) else limit
    if length == 0:
        refuse("the training data has no batch; check the data, the batch size and drop_last")
    if is_indexable(loader):
        return _of_indexable(loader, passes, limit, seed)
    dataset = loader.dataset if is_plain_loader(loader) and loader.batch_size else None
    if hugging_face.is_iterable_dataset(dataset) and limit is None:
        shuffles = hugging_face.is_shuffled(dataset)
        if shuffles or dataset.num_shards > 1:  # type: ignore[union-attr]
            size = loader.batch_size
            given = {"data": hugging_face.as_stream(dataset), "collate": loader.collate_fn}
            given |= {"batch_size": passes * size, "micro_batch": size, "shuffle": shuffles}
            given |= {"loaders": loader.num_workers}
            return Data(given, passes, None, size if loader.drop_last else 0)
    data = of_batches(functools.partial(in_this_process, loader), passes, limit)
    data.arguments["loaders"] = min(1, getattr(loader, "num_workers", 0))
    return data._replace(batches=length if limit is None else limit)

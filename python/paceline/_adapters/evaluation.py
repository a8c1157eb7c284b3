"""Divides the batches of an evaluation among the workers."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from paceline._adapters.data import is_indexable
from paceline._adapters.sharing import Shared, sharing
from paceline._data import digest, rng
from paceline._data.rng import Purpose
from paceline._frameworks.torch import Torch

Batches = Iterable[tuple[int, Any]]
"""Each batch comes with its number."""

# Several calls for each worker even out their speeds, and little is lost with one.
_CALLS_FOR_A_WORKER, _LEAST_CALLS, _MOST_CALLS = 4, 8, 1024
_BATCHES_FOR_A_CALL = 64


def _batches_at(loader: Any, first: int, indices: list[Any]) -> Batches:
    """Starting a loader's processes takes longer than loading a few batches."""
    some = DataLoader(
        loader.dataset,
        batch_sampler=indices,
        collate_fn=loader.collate_fn,
        num_workers=min(loader.num_workers, len(indices) // 4),
        worker_init_fn=loader.worker_init_fn,
        pin_memory=loader.pin_memory,
        multiprocessing_context=loader.multiprocessing_context if len(indices) >= 4 else None,
    )
    return enumerate(some, first)


def share_batches(
    name: str,
    loader: Any,
    limit: int | None,
    workers: int,
    function: Callable[[Batches], Sequence[Any]],
    goes_on: bool = False,
) -> Shared:
    """Each call gives `function` some batches. Of indexable data they are consecutive ones.

    The map's name has a digest of the data. So workers that evaluate different data each do so
    alone, and never mix their results.
    """
    framework = Torch()
    with rng.preserved(framework):
        rng.seed_all(framework, 0, Purpose.PROBE)
        if not is_indexable(loader):
            sample = list(itertools.islice(loader, 1))
        else:
            indices = list(itertools.islice(loader.batch_sampler, limit))
            sample = [loader.dataset[each[0]] for each in indices[:1] + indices[-1:]]
            name += f" {len(indices)}"
    name += f" {digest.of_sample(sample, framework)}"
    share = functools.partial(sharing.share, name, goes_on=goes_on)
    if not is_indexable(loader):
        return share(workers, lambda n: function(_every(loader, limit, n, workers)))
    wanted = max(_LEAST_CALLS, _CALLS_FOR_A_WORKER * workers, len(indices) // _BATCHES_FOR_A_CALL)
    calls = max(1, min(wanted, len(indices), _MOST_CALLS))

    def run(call: int) -> Sequence[Any]:
        begin, end = (len(indices) * each // calls for each in (call, call + 1))
        return function(_batches_at(loader, begin, indices[begin:end]))

    return share(calls, run)


def _every(loader: Any, limit: int | None, first: int, stride: int) -> Iterator[tuple[int, Any]]:
    """All calls must read the same batches, also from a stream that shuffles."""
    framework = Torch()
    with rng.preserved(framework):
        rng.seed_all(framework, 0, Purpose.PROBE)
        batches = itertools.islice(enumerate(loader), first, limit, stride)
        of_stream = rng.get_states(framework)
    while True:
        with rng.preserved(framework):
            rng.set_states(framework, of_stream)
            batch = next(batches, None)
            of_stream = rng.get_states(framework)
        if batch is None:
            return
        yield batch


def in_order(parts: Iterable[list[Any]]) -> Iterator[Any]:
    """Each part lists some batches' numbers with their values. Yields the values by number."""
    early: dict[int, Any] = {}
    number = 0
    for part in parts:
        early.update(part)
        while number in early:
            yield early.pop(number)
            number += 1
    yield from (early[each] for each in sorted(early))

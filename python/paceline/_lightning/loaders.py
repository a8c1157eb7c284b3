"""The training's loader, of which Lightning sees one rank's length, and the job the rest."""

import math
from collections.abc import Iterator
from typing import Any

from paceline._adapters import data
from paceline._lightning import private
from paceline._lightning.package import part


class Unread:
    """Stands for a loader, so that Lightning starts none of its processes."""

    def __init__(self, loader: Any, workers: int) -> None:
        self.loader, self._workers = loader, workers

    def __len__(self) -> int:
        return math.ceil(len(self.loader) / self._workers)

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)


def data_of(trainer: Any, workers: int, seed: int) -> data.Data:
    arranged, loaders, mode = private.combination_of(trainer.fit_loop)
    passes = trainer.accumulate_grad_batches * workers
    batches = trainer.num_training_batches
    limit = None if math.isinf(batches) else batches * workers
    if isinstance(arranged, Unread):
        return data.of_loader(arranged.loader, passes, seed, limit)
    combined = part("utilities").CombinedLoader(arranged, mode)
    combined.flattened = [data.in_this_process(each.loader) for each in loaders]
    iter(combined)
    count = data.length_of(combined)
    count = limit if count is None else min(count, limit or count)
    return data.of_batches(lambda: (batch for batch, _, _ in combined), passes, count)

"""Takes what a batch logs, so that every worker can log it for all the batches."""

import contextlib
import inspect
import numbers
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from paceline._adapters.metrics import is_metric, refuse_late_metric
from paceline._adapters.patching import replaced
from paceline._lightning import private
from paceline._lightning.package import part, pl

_OPTIONS = list(inspect.signature(pl.LightningModule.log).parameters)[3:]
_REDUCTIONS = {"sum": sum, "max": max, "min": min}


class Entry(NamedTuple):
    """One call of `self.log`."""

    hook: str
    name: str
    value: Any
    metric: str | None
    """The name of a TorchMetrics object, whose value for the batch is `value`."""
    size: int
    options: dict[str, Any]


def _size_of(batch: Any) -> int:
    """Lightning itself complains only where it needs the size."""
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        return int(part("utilities.data").extract_batch_size(batch))
    return 1


def _plain(value: Any) -> Any:
    is_scalar = isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
    return float(value.detach() if torch.is_tensor(value) else value) if is_scalar else value


class Logged:
    def __init__(self, trainer: Any, metrics: dict[str, Any]) -> None:
        self._trainer, self._metrics = trainer, metrics
        self.names_of_metrics = {id(each): name for name, each in metrics.items()}

    @contextlib.contextmanager
    def taken(self, batch: Any) -> Iterator[list[list[Any]]]:
        """The list has the entries only after the block, since to read one waits for the GPU."""
        module, calls = self._trainer.lightning_module, []

        @torch.compiler.disable
        def log(name: str, value: Any, *arguments: Any, **options: Any) -> None:
            if is_metric(value) and id(value) not in self.names_of_metrics:
                refuse_late_metric(name)
            metric = self.names_of_metrics[id(value)] if is_metric(value) else None
            value = private.forward_value(value) if metric else value
            value = value.detach().clone() if torch.is_tensor(value) else value
            options |= dict(zip(_OPTIONS, arguments, strict=False))
            calls.append((private.hook_of(module), name, value, metric, options))

        entries: list[list[Any]] = []
        with contextlib.ExitStack() as stack:
            for owner in module, *self._trainer.callbacks:
                stack.enter_context(replaced(owner, log=log))
            yield entries
        size = None
        for hook, name, value, metric, options in calls:
            options.pop("sync_dist_group", None)
            if callable(reduction := options.get("reduce_fx")):
                options["reduce_fx"] = reduction.__name__
            if (own := options.pop("batch_size", None)) is None:
                own = size = size or _size_of(batch)
            entries.append([hook, name, _plain(value), metric, int(own), options])

    def log(self, entries: Iterable[list[Any]]) -> None:
        module = self._trainer.lightning_module
        for entry in map(Entry._make, entries):
            value = entry.value
            if entry.metric is not None:
                value = self._metrics[entry.metric]
                is_number = isinstance(entry.value, float)
                private.set_forward_value(
                    value, torch.tensor(entry.value) if is_number else entry.value
                )
            with private.in_hook(module, entry.hook):
                module.log(entry.name, value, batch_size=entry.size, **entry.options)


def combined(entries_of_batches: Iterable[list[list[Any]]]) -> list[list[Any]]:
    """What one batch would log that had the samples of all these."""
    alike: dict[tuple[str, str, int], list[Entry]] = {}
    for entries in entries_of_batches:
        seen: dict[tuple[str, str], int] = {}
        for entry in map(Entry._make, entries):
            seen[entry[:2]] = seen.get(entry[:2], 0) + 1
            alike.setdefault((*entry[:2], seen[entry[:2]]), []).append(entry)
    return [list(_combine(each)) for each in alike.values()]


def _combine(entries: list[Entry]) -> Entry:
    size, values = sum(each.size for each in entries), [each.value for each in entries]
    if len(entries) == 1 or not all(isinstance(each, float) for each in values):
        return entries[-1]._replace(size=size)
    if reduce := _REDUCTIONS.get(str(entries[0].options.get("reduce_fx")).lower()):
        return entries[0]._replace(value=reduce(values), size=size)  # type: ignore[operator]
    mean = sum(each.value * each.size for each in entries) / max(size, 1)
    return entries[0]._replace(value=mean, size=size)

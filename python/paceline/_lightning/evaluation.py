"""Shares the batches of validation and test. Lightning's own loop then logs their results."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

from paceline._adapters import data
from paceline._adapters.evaluation import Batches, in_order, share_batches
from paceline._adapters.packing import what_travels
from paceline._adapters.patching import replaced
from paceline._adapters.sharing import sharing
from paceline._adapters.training import Training
from paceline._lightning import private
from paceline._lightning.log_lines import LogLines
from paceline._lightning.logged import Entry, Logged, combined
from paceline._lightning.package import TOP_NAMES, part

_CAUSES, _RESULTS = range(2)
_WAYS_TO_LOGGERS = ("on_use", "__getitem__", "__iter__", "logger", "loggers")


class _Fetcher:
    """Stands for Lightning's own, which knows whether a batch is the last."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._ahead: list[Any] | None = None
        self.done = False

    def __next__(self) -> Any:
        if self._ahead is None:
            self._ahead = [next(self._batches)]
        if not self._ahead:
            raise StopIteration
        self._ahead += filter(None, [next(self._batches, None)])
        self.done = len(self._ahead) == 1
        return self._ahead.pop(0)

    def teardown(self) -> None:
        self._ahead = []


class Evaluation:
    def __init__(self, loop: Any, training: Training, workers: int, lines: LogLines) -> None:
        self._loop, self._trainer, self._pieces = loop, loop.trainer, private.Evaluate(loop)
        self._training, self._workers, self._lines = training, workers, lines
        self._logged = Logged(loop.trainer, training.metrics)

    def run(self, stock: Callable[[], Any]) -> Any:
        with self._pieces.replaying(self._fetcher), replaced(self._lines, holds_back=True):
            results = stock()
        self._lines.write()
        # A worker on another kind of processor may have rounded otherwise.
        metrics = self._trainer.callback_metrics
        results, agreed = sharing.agree("metrics", [results, what_travels(metrics)])
        metrics.update(agreed)
        return results

    def _loaders(self) -> list[tuple[Any, float]]:
        arranged, loaders, mode = private.combination_of(self._loop)
        limits = self._loop.max_batches
        if mode == "sequential":
            return list(zip(map(data.in_this_process, loaders), limits, strict=True))
        whole = part("utilities").CombinedLoader(arranged, mode)
        whole.limits = limits
        return [(_Combined(whole), math.inf)]

    def _fetcher(self) -> _Fetcher | None:
        """All loaders' batches are computed before any is logged, as no hook runs between them.

        Returns None if each worker must evaluate alone.
        """
        if self._training.evaluates_alone or self._training.late_metrics():
            return None
        shared = []
        for index, (loader, limit) in enumerate(self._loaders()):
            name, compute = (
                f"{self._trainer.state.stage} {index}",
                functools.partial(self._compute, index),
            )
            count = None if math.isinf(limit) else int(limit)
            shared.append(share_batches(name, loader, count, self._workers, compute, index > 0))
        if not self._training.can_share(c for each in shared for c in each.part(_CAUSES)):
            return None
        return _Fetcher(
            (functools.partial(self._replay, *values), number, index)
            for index, each in enumerate(shared)
            for number, values in enumerate(in_order(each.part(_RESULTS)))
        )

    def _compute(self, index: int, batches: Batches) -> list[Any]:
        """Each batch has its entries, its lines for the loggers, and its effects."""
        results: list[list[Any]] = []
        causes: list[str] = []
        with self._training.evaluating(causes) as effects, _watching_loggers(self._trainer, causes):
            for number, batch in batches:
                inputs = private.to_device(self._trainer, batch, index)
                with self._logged.taken(inputs) as entries, self._lines.taken() as lines:
                    self._pieces.compute(inputs, number, index)
                results.append([number, [entries, lines, None]])
        values = [each for _, each in results]
        if values:
            values[0][2] = effects
        # To log takes longer than a small batch does, and every worker has to.
        all_entries = [each[0] for each in values]
        if not any(Entry(*e).options.get("on_step") for each in all_entries for e in each):
            for each in values:
                each[0] = combined(all_entries) if each is values[-1] else []
        return [causes, results]

    def _replay(self, entries: list[Any], lines: list[Any], effects: Any) -> None:
        if effects is not None:
            self._training.apply(effects)
        self._lines.waiting += lines
        self._logged.log(entries)


@contextlib.contextmanager
def _watching_loggers(trainer: Any, causes: list[str]) -> Iterator[None]:
    """What a batch writes straight to a logger, such as an image, needs the main worker."""

    def on_use() -> None:
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_name in _WAYS_TO_LOGGERS:
            frame = frame.f_back
        if frame is not None and frame.f_globals.get("__name__", "").split(".")[0] not in TOP_NAMES:
            causes[:] = causes or ["the logger"]

    class Watched(list[Any]):
        def __getitem__(self, index: Any) -> Any:
            on_use()
            return super().__getitem__(index)

        def __iter__(self) -> Iterator[Any]:
            on_use()
            return super().__iter__()

    loggers = trainer.loggers
    trainer.loggers = loggers if sharing.is_main else Watched(loggers)
    try:
        yield
    finally:
        trainer.loggers = loggers


class _Combined:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._loader)

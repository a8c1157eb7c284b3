"""A CSVLogger's file, which the next main worker goes on with."""

import csv
import itertools
import os
from collections.abc import Callable
from typing import Any

from paceline._adapters.patching import wrap
from paceline._lightning import private


class Table:
    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._writer: Any = None
        self._rows = 0

    def _read(self, most: int | None = None) -> list[dict[str, str]]:
        try:
            with open(os.path.join(self._logger.log_dir, "metrics.csv"), newline="") as file:
                return list(itertools.islice(csv.DictReader(file), most))
        except FileNotFoundError:
            return []

    def _count(self, stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self._rows += 1
        stock(*arguments, **keywords)

    def rows(self) -> int:
        """How many have been logged, on the main worker."""
        if (writer := self._logger.experiment) is not self._writer:
            self._writer, self._rows = writer, len(self._read()) + len(writer.metrics)
            wrap(writer, "log_metrics", self._count)
        return self._rows

    def go_on_after(self, rows: int) -> None:
        """A CSVLogger begins by deleting its file. Later rows are of steps that were lost."""
        kept = self._read(rows)
        private.drop_experiment(self._logger)
        for row in kept:
            if (step := row.pop("step", None) or "").isdecimal():
                values = {name: each for name, each in row.items() if name and each}
                self._logger.experiment.log_metrics(values, int(step))
        self._logger.experiment.save()

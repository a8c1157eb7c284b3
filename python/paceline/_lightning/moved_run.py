"""Takes up a run that was begun without Paceline, from Lightning's own checkpoint."""

import contextlib
import copy
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from paceline._adapters.first_start import FirstStart
from paceline._frameworks.torch import Torch
from paceline._lightning import private


def resume(
    stock: Callable[..., None], trainer: Any, first: FirstStart, path: Any, *more: Any, **named: Any
) -> FirstStart:
    """Once the job has a state of its own, that is the newer one, and the file may be gone."""
    if path and first.is_fixed and first.step == 0:
        if os.environ.get("PACELINE_LEADER") == "1":
            print("paceline: the job's own state replaces ckpt_path", file=sys.stderr)
        path = None
    try:
        stock(path, *more, **named)
    except FileNotFoundError:
        if not first.has_begun:
            raise
    loaded = private.loaded_checkpoint(trainer)
    step = loaded.get("global_step", 0)
    if first.is_fixed and step != first.step:
        loaded.clear()
    return first if first.is_fixed else first._replace(step=step)


def workers_of(checkpoint: dict[str, Any], batches: int | None, now: int) -> int:
    """The epochs that are done show how many batches each rank had."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is None or not batches:
        return now
    progress = loop["epoch_loop.batch_progress"]
    epochs = loop["epoch_progress"]["total"]["started"] - 1
    earlier = progress["total"]["ready"] - progress["current"]["ready"]
    per_rank = (
        progress["current"]["ready"] if progress["is_last_batch"] else earlier / max(epochs, 1)
    )
    fitting = (
        each for each in (now, *range(1, batches + 1)) if math.ceil(batches / each) == per_rank
    )
    return next(fitting, now)


class InitialSettings:
    """The job notes the optimizer's first settings, and so must not see a checkpoint's."""

    def __init__(self, trainer: Any) -> None:
        framework = Torch()
        self._parts = [framework.settings_of(each) for each in trainer.optimizers]
        self._parts += [framework.stateful(each.scheduler) for each in trainer.lr_scheduler_configs]
        self._kept = {id(each): each for each in trainer.optimizers}
        self._values = self._read()

    def _read(self) -> list[Any]:
        return [copy.deepcopy(each.get(), dict(self._kept)) for each in self._parts]

    def _set(self, values: list[Any]) -> None:
        for part, value in zip(self._parts, values, strict=True):
            part.set(value)

    @contextlib.contextmanager
    def restored(self, is_needed: bool) -> Iterator[None]:
        now = self._read() if is_needed else None
        if now is not None:
            self._set(self._values)
        yield
        if now is not None:
            self._set(now)

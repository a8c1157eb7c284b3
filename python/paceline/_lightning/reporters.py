"""Lightning's progress bar, loggers and hooks for rank 0, under a leader that can move."""

import contextlib
import os
import uuid
import zipfile
from collections.abc import Callable
from typing import Any

from paceline._adapters import rank, wandb_run
from paceline._adapters.habits import mentions
from paceline._adapters.patching import is_from, wrap
from paceline._adapters.sharing import Reporters
from paceline._adapters.training import Training
from paceline._lightning import private
from paceline._lightning.package import TOP_NAMES, part, pl
from paceline._lightning.table import Table

_VERSIONED = (pl.loggers.TensorBoardLogger, pl.loggers.CSVLogger)
_REPORTING = ("ProgressBar", "ModelSummary", "DeviceStatsMonitor", "ThroughputMonitor")


def set_rank(is_main: bool) -> None:
    part("utilities").rank_zero_only.rank = int(not is_main)


def is_reporter(callback: Any) -> bool:
    """What such a callback holds belongs to its process, and is no part of the job's state."""
    kinds = type(callback).__mro__
    return any(is_from(each, TOP_NAMES) and each.__name__ in _REPORTING for each in kinds)


def has_mark(path: str, mark: str) -> bool:
    """To load the file would take long, and could run another's code."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as file:
        pickles = (name for name in file.namelist() if name.endswith("/data.pkl"))
        return any(mark.encode() in file.read(name) for name in pickles)
    return False


class LightningReporters(Reporters):
    def __init__(self, trainer: Any) -> None:
        """Make it before the callbacks' setup(), which chooses their folders."""
        self._trainer = trainer
        self.training: Training | None = None
        self.mark = uuid.uuid4().hex
        """Each checkpoint has it, which tells this job's files from those of others."""
        self._savers = [c for c in trainer.callbacks if isinstance(c, pl.callbacks.ModelCheckpoint)]
        self._in_run_folder = [each for each in self._savers if each.dirpath is None]
        self._tables = list(map(Table, self._loggers(pl.loggers.CSVLogger)))
        for each in self._savers:
            wrap(each, "file_exists", self._is_taken)

    def _loggers(self, kinds: Any) -> list[Any]:
        return [each for each in self._trainer.loggers if isinstance(each, kinds)]

    def _is_taken(self, stock: Callable[..., bool], path: str, trainer: Any) -> bool:
        """A file from steps that the job has lost is written again under the same name."""
        kept = {
            p
            for c in self._savers
            for p in (*c.best_k_models, c.best_model_path, c.last_model_path)
        }
        if trainer.is_global_zero and path not in kept and has_mark(path, self.mark):
            os.remove(path)
        return stock(path, trainer)

    def on_role(self, is_main: bool) -> None:
        set_rank(is_main)

    def run(self) -> dict[str, Any]:
        versions = [each.version for each in self._loggers(_VERSIONED)]
        folders = [each.dirpath for each in self._in_run_folder]
        return {
            "mark": self.mark,
            "versions": versions,
            "folders": folders,
            "rows": [each.rows() for each in self._tables],
        } | wandb_run.current()

    def adopt(self, run: dict[str, Any]) -> None:
        self.mark = run.get("mark", self.mark)
        for logger, version in zip(
            self._loggers(_VERSIONED), run.get("versions", ()), strict=False
        ):
            private.set_version(logger, version)
        for saver, folder in zip(self._in_run_folder, run.get("folders", ()), strict=False):
            saver.dirpath = folder

    def start(self, run: dict[str, Any]) -> None:
        """A hook that has skipped its work for another rank is called again."""
        trainer, module = self._trainer, self._trainer.lightning_module
        assert self.training is not None
        settings = wandb_run.settings_to_resume(run)
        for logger in self._loggers(pl.loggers.WandbLogger):
            private.resume_wandb(logger, settings)
            logger.experiment  # noqa: B018
        if not self._loggers(pl.loggers.WandbLogger):
            wandb_run.resume(settings)
        for table, rows in zip(self._tables, run.get("rows", ()), strict=False):
            table.go_on_after(rows)
        if (bar := trainer.progress_bar_callback) is not None:
            bar.enable()
            if trainer.state.fn == "fit" or not isinstance(bar, pl.callbacks.TQDMProgressBar):
                bar.on_train_start(trainer, module)
            if trainer.state.fn == "fit":
                bar.on_train_epoch_start(trainer, module)
        others = [each for each in (*trainer.callbacks, module) if not is_reporter(each)]
        for hook in "on_fit_start", "on_train_start":
            if ranked := [each for each in others if mentions(each, [hook], rank.NAMES)]:
                with self.training.undone():
                    private.call_hooks(trainer, hook, owners=ranked)

    def stop(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        if (bar := trainer.progress_bar_callback) is not None:
            if trainer.state.fn == "fit":
                bar.on_train_end(trainer, module)
            bar.teardown(trainer, module, trainer.state.fn)
            bar.disable()
        for logger in self._loggers(_VERSIONED):
            logger.finalize("success")
            private.drop_experiment(logger)

"""The strategy, which puts the job's loops in the place of Lightning's."""

import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from paceline._adapters import data, first_start, machine, rank
from paceline._adapters.habits import mentions
from paceline._adapters.patching import refuse, wrap
from paceline._adapters.sharing import sharing
from paceline._adapters.training import Training, check_is_first_job, check_mode
from paceline._binding.handle import checked_integer
from paceline._lightning import moved_run, private, refusals
from paceline._lightning.best_files import MARK, BestFiles
from paceline._lightning.evaluation import Evaluation
from paceline._lightning.loaders import Unread
from paceline._lightning.log_lines import LogLines
from paceline._lightning.loop import Loop
from paceline._lightning.package import pl
from paceline._lightning.reporters import LightningReporters, set_rank
from paceline._process.environment import is_supervised

Stock = Callable[..., Any]

_LAST_HOOKS = ("on_train_end", "on_fit_end", "teardown")


class PacelineStrategy(pl.strategies.SingleDeviceStrategy):
    """Trains on a job that survives faults.

    A step has `accumulate_grad_batches` times `world_size` of the loader's batches. That is by
    default the number of workers at the job's first start. `buffers` is as for a Job.
    """

    strategy_name = "paceline"

    def __init__(
        self,
        world_size: int | None = None,
        *,
        buffers: Mapping[str, str] | None = None,
        checkpoint_io: Any = None,
    ) -> None:
        private.check()
        super().__init__(checkpoint_io=checkpoint_io)
        self._given = (
            None if world_size is None else checked_integer("world_size", world_size, bits=32)
        )
        self._buffers = buffers or {}
        self._trainer: Any = None
        self._training: Training | None = None
        self._has_ranks = False
        set_rank(sharing.is_main)

    # Ranks and devices

    @property
    def root_device(self) -> torch.device:
        return (
            self._gpu
            if isinstance(self.accelerator, pl.accelerators.CUDAAccelerator)
            else torch.device("cpu")
        )

    @functools.cached_property
    def _gpu(self) -> torch.device:
        return machine.choose_gpu()

    @property
    def is_global_zero(self) -> bool:
        return rank.is_main()

    @property
    def global_rank(self) -> int:
        """While Lightning sets the data up, it may divide that by the rank, and must keep all."""
        return rank.rank(int(self._has_ranks and not sharing.is_main))

    @global_rank.setter
    def global_rank(self, _: int) -> None:
        """The base class sets it."""

    local_rank = global_rank

    # Setting up

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer, self._has_ranks = self.lightning_module.trainer, False
        if trainer is not self._trainer:
            self._attach(trainer)
        if trainer.state.fn != "fit":
            return
        check_mode()
        check_is_first_job("fit()")
        refusals.check_trainer(trainer)
        self._first, self._has_workers = first_start.ask(), False
        self._reporters = LightningReporters(trainer)
        sharing.use(self._reporters, self._first.has_begun)

    def _attach(self, trainer: Any) -> None:
        self._trainer, self._lines = trainer, LogLines(trainer.loggers)
        private.wrap_connectors(trainer, _in_turn, self._resume, self._on_metrics)
        if is_supervised():
            private.leave_signals_alone(trainer)
        if private.validates_by_clock(trainer):
            private.wrap_validation_check(trainer, self._check_validation_clock)
        # A hook may have logged a value that is one worker's own.
        private.wrap_monitors(trainer, lambda stock, *a: sharing.agree("monitored", stock(*a)))
        for each in trainer.callbacks:
            for name in ("write_on_batch_end", "write_on_epoch_end"):
                if isinstance(each, pl.callbacks.BasePredictionWriter):
                    wrap(each, name, functools.partial(_write_once, name))
        wrap(trainer.fit_loop, "run", self._fit)
        for loop in trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop:
            wrap(loop, "run", functools.partial(self._evaluate, loop))

    def _resume(self, stock: Stock, *arguments: Any, **keywords: Any) -> None:
        if self._trainer.state.fn == "fit":
            self._first = moved_run.resume(
                stock, self._trainer, self._first, *arguments, **keywords
            )
            self._loops = {"loops": private.loaded_checkpoint(self._trainer).get("loops", {})}
        else:
            stock(*arguments, **keywords)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self._settings = moved_run.InitialSettings(trainer)

    def process_dataloader(self, dataloader: Any) -> Any:
        if not self._trainer.training:
            return dataloader
        if not self._has_workers:
            workers, self._has_workers = self._first.workers, True
            if not self._first.is_fixed:
                workers = moved_run.workers_of(self._loops, data.length_of(dataloader), workers)
            self._first = self._first._replace(workers=self._given or workers)
        return Unread(dataloader, self._first.workers)

    # The loops

    def _fit(self, _: Stock) -> None:
        trainer, fit_loop = self._trainer, self._trainer.fit_loop
        fit_loop.setup_data()
        if trainer.num_training_batches == 0 or fit_loop.skip:
            refuse(
                "there is nothing to train; check the data, limit_train_batches, and that "
                "max_epochs and max_steps lie past any checkpoint's"
            )
        loop = Loop(trainer, self._first, self._lines)
        torch.set_grad_enabled(True)
        fit_loop.on_run_start()
        self._best = BestFiles(trainer)
        self._training = loop.make_job(self._reporters, self._settings, self._best, self._buffers)
        self._has_ranks = True
        loop.run()
        self._restore_best_files()
        owners = (*trainer.callbacks, trainer.lightning_module)
        if any(mentions(each, _LAST_HOOKS, rank.NAMES) for each in owners):
            sharing.insist_on_finishing()
        rank.after_training()
        fit_loop.on_run_end()

    def _restore_best_files(self) -> None:
        self._best.restore(self._reporters.mark, self.checkpoint_io.save_checkpoint)

    def _evaluate(self, loop: Any, stock: Stock) -> Any:
        """Another module's attributes are unknown to the job, so each worker evaluates it alone."""
        if self._training is None or not sharing.is_shared:
            return stock()
        self._has_ranks = False
        loop.setup_data()
        self._has_ranks = True
        if not self._training.trains(self.lightning_module):
            return stock()
        return Evaluation(loop, self._training, self._first.workers, self._lines).run(stock)

    def _on_metrics(self, stock: Stock, metrics: Any, *arguments: Any, **keywords: Any) -> None:
        if self._training is not None and sharing.is_main and sharing.is_shared:
            self._training.show(metrics)
        stock(metrics, *arguments, **keywords)

    # What ranks do together

    @property
    def _defers_decisions(self) -> bool:
        return self._training is not None and (
            self._training.defers_decisions or sharing.awaits_update
        )

    def _check_validation_clock(self, stock: Stock, *arguments: Any) -> Any:
        return not self._defers_decisions and self.broadcast(stock(*arguments))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        asker = sys._getframe(1).f_code
        if self._defers_decisions and isinstance(obj, bool) and asker in private.clock_checks():
            return private.clock_checks()[asker]
        return sharing.agree(f"broadcast {_caller()}", obj)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(sharing.agree(f"decision {_caller()}", bool(decision)))

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Outside a training batch, every worker already has all the values."""
        if self._training is not None and self._training.in_pass and self._first.workers > 1:
            refuse(
                "all_gather() in a training step needs every rank at that point, but the workers "
                "compute their batches apart; use a larger batch on each, or the strategy ddp"
            )
        return tensor

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        if self._training is not None:
            checkpoint = {
                **checkpoint,
                MARK: f"{self._reporters.mark} {self._trainer.global_step}.",
            }
            self._best.on_save(checkpoint, os.fspath(filepath))

        def save() -> None:
            self.checkpoint_io.save_checkpoint(
                checkpoint, filepath, storage_options=storage_options
            )

        sharing.once(f"save {os.path.basename(filepath)}", save)

    def remove_checkpoint(self, filepath: Any) -> None:
        name = f"remove {os.path.basename(filepath)}"
        sharing.once(name, lambda: self.checkpoint_io.remove_checkpoint(filepath))

    def load_checkpoint(self, checkpoint_path: Any, *arguments: Any, **keywords: Any) -> Any:
        """A worker whose machine lacks the file, or has an older one, gets the leader's."""
        path = os.fspath(checkpoint_path)
        if not sharing.is_shared or "://" in path:
            return super().load_checkpoint(checkpoint_path, *arguments, **keywords)
        self._restore_best_files()
        name = f"load {os.path.basename(path)}"
        shared = sharing.share(name, 1, lambda _: _digest_and_content(path), is_pure=True)
        if next(shared.part(0)) in (None, _digest_and_content(path)[0]):
            return super().load_checkpoint(checkpoint_path, *arguments, **keywords)
        with tempfile.NamedTemporaryFile(suffix=".ckpt") as file:
            next(shared.part(1)).tofile(file.name)
            return super().load_checkpoint(file.name, *arguments, **keywords)


def _digest_and_content(path: str) -> list[Any]:
    if not os.path.isfile(path):
        return [None, None]
    content = np.fromfile(path, "uint8")
    return [hashlib.sha256(content.data).hexdigest(), content]


def _write_once(name: str, stock: Stock, *arguments: Any, **keywords: Any) -> None:
    """Every worker has all the predictions."""

    def write() -> None:
        stock(*arguments, **keywords)

    sharing.once(name, write)


def _in_turn(stock: Stock) -> None:
    with machine.one_at_a_time():
        stock()


def _caller() -> str:
    """Names a map by the lines that have led to it, in case rank 0 alone makes another call."""
    frames = sys._getframe(2), sys._getframe(3)
    return " ".join(f"{each.f_code.co_name}:{each.f_lineno}" for each in frames)

"""The Trainer's progress bar, loggers and hooks for rank 0, under a leader that can move."""

import os
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from transformers.integrations import TensorBoardCallback

from paceline._adapters import rank, wandb_run
from paceline._adapters.habits import mentions
from paceline._adapters.patching import replaced
from paceline._adapters.sharing import Reporters
from paceline._adapters.training import Training
from paceline._trainer import private

_REPORTING_MODULES = ("transformers.integrations", "transformers.utils.notebook")


def is_reporter(callback: Any) -> bool:
    """What such a callback holds belongs to its process, and is no part of the job's state."""
    kinds = type(callback).__mro__
    is_stock = any(each.__module__.startswith(_REPORTING_MODULES) for each in kinds)
    return is_stock or isinstance(callback, ProgressCallback | PrinterCallback)


class TrainerReporters(Reporters):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.training: Training | None = None

    def _callbacks(self, kind: type) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, kind)]

    def on_role(self, is_main: bool) -> None:
        state = self._trainer.state
        state.is_world_process_zero = state.is_local_process_zero = is_main

    def run(self) -> dict[str, Any]:
        writers = (each.tb_writer for each in self._callbacks(TensorBoardCallback))
        folders = [os.fspath(each.get_logdir()) for each in writers if each is not None]
        return wandb_run.current() | ({"tensorboard": folders[0]} if folders else {})

    def start(self, run: dict[str, Any]) -> None:
        """A hook that has skipped its work for another rank is called again."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        assert self.training is not None
        os.makedirs(trainer.args.output_dir, exist_ok=True)
        if trainer.args.push_to_hub:
            trainer.init_hf_repo()
        wandb_run.resume(wandb_run.settings_to_resume(run))
        for each in self._callbacks(TensorBoardCallback):
            each.logging_dir = run.get("tensorboard", getattr(each, "logging_dir", None))
        reporters = list(filter(is_reporter, handler.callbacks))
        for each in reporters:
            private.make_reporter_start_again(each)
        self._begin(reporters)
        for each in self._callbacks(ProgressCallback):
            if (bar := each.training_bar) is not None:
                bar.n = bar.last_print_n = bar.initial = each.current_step = (
                    trainer.state.global_step
                )
        others = [each for each in handler.callbacks if not is_reporter(each)]
        if ranked := [each for each in others if mentions(each, ["on_train_begin"], rank.NAMES)]:
            with self.training.undone():
                self._begin(ranked)

    def _begin(self, callbacks: list[Any]) -> None:
        trainer = self._trainer
        with replaced(trainer.callback_handler, callbacks=callbacks):
            control = type(trainer.control)()
            trainer.callback_handler.on_train_begin(trainer.args, trainer.state, control)

    def stop(self) -> None:
        for each in self._callbacks(ProgressCallback):
            for bar in each.training_bar, each.prediction_bar:
                if bar is not None:
                    bar.leave = False
                    bar.close()
            each.training_bar = each.prediction_bar = None
        for each in self._callbacks(TensorBoardCallback):
            if each.tb_writer is not None:
                each.tb_writer.close()
                each.tb_writer = None

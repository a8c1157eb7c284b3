"""Lightning's training loop on a job's steps, with its own hooks in their usual order.

The hooks that begin a step are called at the end of the one before. So nothing changes the state
between a step's start and its passes, when it may be copied.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from paceline._adapters.first_start import FirstStart
from paceline._adapters.habits import mentions, overrides
from paceline._adapters.holders import Holder, named_by_class
from paceline._adapters.patching import assigned_by, is_from, refuse, replaced
from paceline._adapters.sharing import sharing
from paceline._adapters.training import Parts, Record, Training
from paceline._api.step import Step
from paceline._frameworks.base import Stateful
from paceline._lightning import loaders, manual, private, refusals
from paceline._lightning.best_files import BestFiles
from paceline._lightning.log_lines import LogLines
from paceline._lightning.logged import Logged, combined
from paceline._lightning.moved_run import InitialSettings
from paceline._lightning.package import TOP_NAMES, pl
from paceline._lightning.passes import END, START, Notes, Passes, check_not_skipped
from paceline._lightning.reporters import LightningReporters, is_reporter

_EPOCH_START = "on_train_epoch_start"
_STEP_HOOKS = (START, END, _EPOCH_START, "on_before_optimizer_step", "on_after_backward")
_SAVED_BY_ATTRIBUTES = (pl.callbacks.ModelCheckpoint, pl.callbacks.EarlyStopping)
# The library takes its largest number of steps for no length at all.
_ENDLESS = 2**46


def _stock_attributes(owner: Any) -> set[str]:
    kinds = (each for each in type(owner).__mro__ if is_from(each, ("torch", *TOP_NAMES)))
    return {name for kind in kinds for name in assigned_by(kind)} | {*vars(torch.nn.Module())}


def _holders(trainer: Any) -> list[Holder]:
    module, data = trainer.lightning_module, trainer.datamodule
    holders = [Holder("LightningModule", module, _stock_attributes(module) | {"forward"})]
    if data is not None:
        left_out = vars(data).keys() | _stock_attributes(data)
        holders.append(Holder("LightningDataModule", data, left_out, True, acts_in_passes=False))
    for name, each in named_by_class(c for c in trainer.callbacks if not is_reporter(c)):
        has_state, acts = not isinstance(each, _SAVED_BY_ATTRIBUTES), not is_from(each, TOP_NAMES)
        holders.append(Holder(name, each, (*private.CLOCKS, "log"), has_state, acts_in_passes=acts))
    return holders


class Loop:
    def __init__(self, trainer: Any, first: FirstStart, lines: LogLines) -> None:
        self._trainer, self._first, self._lines = trainer, first, lines
        self._fit = private.Fit(trainer)
        self._seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
        self._data = loaders.data_of(trainer, first.workers, self._seed)
        if sharing.is_main:
            print(
                f"paceline: each step has {self._data.passes} of the loader's batches: "
                f"{trainer.accumulate_grad_batches} for accumulation, times {first.workers} for "
                "the workers",
                file=sys.stderr,
            )
        self._length = [trainer.max_epochs, trainer.max_steps]
        self._has_begun_step, self._begins_epoch, self._is_begun_here = False, True, False
        self._ended_of: list[int] | None = None
        """The epochs and steps that the training was to have, once it has ended."""
        self._batches_done = 0
        self._last_loss: Any = None
        self._fit.forget_restart()
        for each in trainer.callbacks:
            if isinstance(each, pl.callbacks.Timer):
                private.count_from_each_load(each)
        if first.step > 0:
            epoch, index = trainer.current_epoch, 0
            if not self._data.is_stream and self._data.steps_per_epoch:
                epoch, index = divmod(first.step, self._data.steps_per_epoch)
            self._fit.go_to(epoch, first.step)
            self._batches_done = index * trainer.accumulate_grad_batches
        owners = [*trainer.callbacks, trainer.lightning_module]
        self._decides = any(mentions(each, _STEP_HOOKS, ["should_stop"]) for each in owners)
        self._beginners = [each for each in owners if overrides(each, [START, _EPOCH_START])]

    def make_job(
        self,
        reporters: LightningReporters,
        settings: InitialSettings,
        best: BestFiles,
        buffers: Mapping[str, str],
    ) -> Training:
        trainer = self._trainer
        refusals.check_optimizers(trainer)
        parts = Parts(
            trainer.lightning_module,
            trainer.optimizers[0],
            [each.scheduler for each in trainer.lr_scheduler_configs],
            getattr(trainer.precision_plugin, "scaler", None),
            _holders(trainer) + best.holders,
            Stateful(self._get_progress, self._set_progress),
            [trainer, trainer.strategy, *trainer.loggers, *trainer.callbacks],
            [trainer.lightning_module.optimizers()],
            buffers,
            best.constants,
            has_restored_holders=self._first.step > 0,
        )
        epochs = trainer.max_epochs if trainer.max_epochs >= 0 else None
        steps = trainer.max_steps - self._first.step if trainer.max_steps >= 0 else None
        steps = _ENDLESS if steps is None and epochs is None else steps
        with settings.restored(self._first.step > 0):
            self._training = Training(
                parts, self._data, self._first, self._seed, epochs=epochs, steps=steps
            )
        if self._training.has_local_steps and not trainer.lightning_module.automatic_optimization:
            refuse(
                "with --local-steps a node may have no batch in a step, and manual optimization "
                "counts its steps by the batches; use automatic optimization, or leave that out"
            )
        if self._training.has_local_steps:
            self._decides |= mentions(trainer.lightning_module, ["training_step"], ["should_stop"])
        reporters.training = self._training
        self._logged = Logged(trainer, self._training.metrics)
        self._passes = Passes(trainer, self._training, self._data, self._logged, self._lines)
        return self._training

    # The state

    def _get_progress(self) -> list[Any]:
        names = {id(each): name for name, each in self._training.metrics.items()}
        place = [self._has_begun_step, self._begins_epoch, self._batches_done, self._ended_of]
        return [self._fit.get(names), place]

    def _set_progress(self, values: list[Any]) -> None:
        self._fit.set(values[0], self._training.metrics)
        self._has_begun_step, self._begins_epoch, self._batches_done, self._ended_of = values[1]
        self._is_begun_here, self._lines.waiting = False, []

    # A step

    def _begin_batch(self) -> None:
        number = self._fit.begin_batch()
        owners = self._passes.other_starters
        check_not_skipped(private.call_hooks(self._trainer, START, None, number, owners=owners))

    def _begin_step(self) -> None:
        if self._beginners:
            self._training.seed_hooks(self._trainer.global_step)
        if self._begins_epoch:
            self._fit.begin_epoch(self._batches_done)
            self._batches_done = 0
        self._begin_batch()
        self._has_begun_step = self._is_begun_here = True

    def _catch_up(self) -> None:
        """A hook may have changed the data, which is not in the state."""
        trainer, self._is_begun_here = self._trainer, True
        if not self._beginners:
            return
        outside = [e for e in self._beginners if any(e is o for o in self._passes.other_starters)]
        with self._training.undone(), self._logged.taken(None), self._lines.taken():
            self._training.seed_hooks(trainer.global_step)
            private.call_hooks(trainer, _EPOCH_START, owners=self._beginners)
            private.call_hooks(
                trainer, START, None, self._fit.batches.current.ready - 1, owners=outside
            )

    def _agree_on_stop(self) -> None:
        """A hook may go by its own clock."""
        flags = {"should_stop": bool(self._trainer.should_stop)}
        self._trainer.should_stop = self._training.agree_on_flags("should_stop", flags)[
            "should_stop"
        ]

    def _closure(self, loss: Any) -> Callable[[], Any]:
        losses = [loss]

        def closure() -> Any:
            if not losses:
                refusals.refuse_closure(self._trainer.optimizers[0])
            return losses.pop()

        return closure

    def _finish_batch(self, records: list[Record], is_first: bool, is_last: bool) -> None:
        trainer, fit = self._trainer, self._fit
        notes = [Notes(*each.notes) for each in records]
        for record in records:
            self._training.apply(record.effects)
        self._logged.log(combined(each.entries for each in notes))
        self._lines.waiting += (line for each in notes for line in each.lines)
        trainer.should_stop |= any(each.should_stop for each in notes)
        outputs: Any = next((each.outputs for each in notes if each.outputs is not None), {})
        if trainer.lightning_module.automatic_optimization:
            if losses := [each.loss for each in notes if each.loss is not None]:
                mean = sum(losses) / len(losses) / trainer.accumulate_grad_batches
                outputs["loss"] = torch.tensor(mean, device=trainer.strategy.root_device)
            if is_first:
                fit.before_zero_grad()
            private.call_hooks(trainer, "on_after_backward")
            if is_last:
                fit.optimizer_step(self._closure(outputs.get("loss", self._last_loss)))
                self._training.after_update()
            self._last_loss = outputs.get("loss", self._last_loss)
        elif notes:
            private.call_hooks(trainer, "on_after_backward")
            with fit.counting_manual_steps():
                manual.repeat(trainer, [each.calls for each in notes])
        fit.end_batch(outputs, next((e.batch for e in notes if e.batch is not None), None))
        if self._decides and not (self._training.defers_decisions or sharing.awaits_update):
            self._agree_on_stop()
        elif self._decides and trainer.should_stop:
            self._training.deferred.add("should_stop")
            trainer.should_stop = False
        fit.validate_if_due()

    def _finish_step(self, step: Step, records: list[Record]) -> None:
        trainer, count = self._trainer, self._passes.count
        self._last_loss = None
        for number in range(count):
            if number > 0:
                self._begin_batch()
            self._fit.batches.is_last_batch = step.ends_epoch and number + 1 == count
            own = [each for each in records if self._passes.batch_of(each.slot) == number]
            self._finish_batch(own, number == 0, number + 1 == count)
        self._has_begun_step, self._begins_epoch = False, step.ends_epoch
        if step.ends_epoch or trainer.fit_loop.epoch_loop.done:
            trainer.fit_loop.on_advance_end()
            self._agree_on_stop()
            if trainer.fit_loop.done:
                self._ended_of = self._length
        if self._ended_of is None:
            self._begin_step()
        elif step.number + 1 != self._training.total_steps:
            self._training.stop()
        alone = (
            self._training.logging_alone if self._training.logs_alone else contextlib.nullcontext
        )
        with alone():
            self._lines.write()

    def _run_step(self, step: Step) -> None:
        trainer = self._trainer
        if self._ended_of == self._length and self._training.stop_again(step):
            return
        if step.number == 0 and trainer.global_step != self._first.step:
            refuse(
                f"the job has to begin again from step {self._first.step} of the run that it took "
                "up; give ckpt_path the checkpoint of that step"
            )
        if trainer.accumulate_grad_batches * self._first.workers != self._data.passes:
            refuse("accumulate_grad_batches has changed, but a job's batch is fixed; keep it")
        if not self._has_begun_step:
            with self._training.before_passes():
                if self._ended_of is not None and not self._begins_epoch:
                    self._fit.take_back_end_of_epoch()
                self._ended_of, trainer.should_stop = None, False
                self._begin_step()
        elif not self._is_begun_here:
            self._catch_up()
        self._passes.begin_step()
        if (records := self._training.run_passes(self._passes.run)) is not None:
            self._finish_step(step, records)

    def run(self) -> None:
        with replaced(self._lines, holds_back=True):
            for step in self._training.each_step():
                self._run_step(step)
        self._training.check_is_done(self._ended_of is not None)

"""The Trainer's loop on a job's steps, with the Trainer's own hooks in their usual order.

The hooks that begin a step are called at the end of the one before. So nothing changes the state
between a step's start and its passes, when it may be copied.
"""

import contextlib
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import DefaultFlowCallback, Trainer

from paceline._adapters import data, first_start
from paceline._adapters.habits import mentions, overrides
from paceline._adapters.holders import Holder, named_by_class
from paceline._adapters.patching import assigned_by, is_from, refuse, replaced
from paceline._adapters.sharing import sharing
from paceline._adapters.training import Parts, Record, Training
from paceline._api.step import Step
from paceline._frameworks.base import Stateful
from paceline._trainer import best_model, moved_run, private
from paceline._trainer.events import FLAGS, SHARED_FLAGS, defer_flags
from paceline._trainer.passes import Notes, Passes
from paceline._trainer.reporters import TrainerReporters, is_reporter

_BEGINNING_HOOKS = ("on_epoch_begin", "on_step_begin")
_STEP_HOOKS = (
    *_BEGINNING_HOOKS,
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_substep_end",
    "on_step_end",
    "on_epoch_end",
)
# A checkpoint's manifest has the log, and is limited.
_MOST_HISTORY_BYTES = 2**24


class Loop:
    def __init__(
        self,
        trainer: Any,
        resume: Any,
        ignore_keys: list[str] | None,
        workers: int | None,
        buffers: Mapping[str, str],
    ) -> None:
        self._trainer, self._args = trainer, trainer.args
        self._internals = private.Internals(trainer, ignore_keys)
        self.best_model = best_model.BestModel(trainer)
        first = first_start.ask()
        moved = moved_run.find(resume, self._args.output_dir, first)
        if moved is not None and not first.is_fixed:
            batches = data.length_of(trainer.get_train_dataloader())
            found = moved.workers(batches, self._args.gradient_accumulation_steps, first.workers)
            first = first._replace(workers=found, step=moved.state.global_step)
        self._first = first._replace(workers=workers or first.workers)
        self.workers = self._first.workers
        self._epoch = 0
        self._has_begun_step, self._begins_epoch = False, True
        self._ended_of: int | None = None
        """The number of steps that the training was to have, once it has ended."""
        self._begun_here: int | None = None
        self._start_time = time.time()
        self._prepare()
        self._make_job(moved, buffers)

    # Before the steps

    def _prepare(self) -> None:
        """One process that accumulates the batches of all workers has the same steps."""
        trainer, args = self._trainer, self._args
        passes = args.gradient_accumulation_steps * self.workers
        trainer.accelerator.free_memory()
        with replaced(args, gradient_accumulation_steps=passes):
            prepared = trainer.get_train_dataloader()
            values = trainer.set_initial_training_values(args, prepared)
        epochs, self._steps_per_epoch, _, self._samples, _, self._batches, self._max_steps = values
        if self._first.step >= self._max_steps:
            refuse(
                f"resume_from_checkpoint is at step {self._first.step}, and the training has "
                f"{self._max_steps}; ask for more epochs or steps"
            )
        loader = getattr(prepared, "base_dataloader", prepared)
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self._data = data.of_loader(loader, passes, self._seed)
        if sharing.is_main:
            size, times = args.per_device_train_batch_size, args.gradient_accumulation_steps
            print(
                f"paceline: each step has {size * times * self.workers} samples: {size} in a "
                f"batch, times {times} for accumulation, times {self.workers} for the workers",
                file=sys.stderr,
            )
        self._is_one_stream = self._data.is_stream and self._first.step > 0
        if self._is_one_stream:
            skipped = 0 if args.ignore_data_skip else self._first.step
            self._data = data.of_batches(lambda: _after(loader, skipped, passes), passes, None)
        self._internals.prepare(prepared, self._max_steps, self._steps_per_epoch, epochs)
        if not self._data.is_stream or data.length_of(loader):
            self._epoch = self._first.step // self._steps_per_epoch

    def _make_job(self, moved: moved_run.MovedRun | None, buffers: Mapping[str, str]) -> None:
        trainer = self._trainer
        reporters = TrainerReporters(trainer)
        sharing.use(reporters, self._first.has_begun)
        self._internals.model.zero_grad()
        with self._as_resumed(moved):
            self._call("on_train_begin")
        callbacks = [each for each in trainer.callback_handler.callbacks if not is_reporter(each)]
        self._decides = any(mentions(each, _STEP_HOOKS, FLAGS) for each in callbacks)
        self._beginners = [each for each in callbacks if overrides(each, _BEGINNING_HOOKS)]
        stock = assigned_by(Trainer) | vars(Trainer).keys()
        holders = [Holder("Trainer", trainer, stock, keeps_modules=False)]
        for name, each in named_by_class(callbacks):
            holders.append(Holder(name, each, acts_in_passes=not is_from(each, ["transformers"])))
        parts = Parts(
            trainer.model,
            getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            [trainer.lr_scheduler],
            trainer.accelerator.scaler,
            holders,
            Stateful(self._get_progress, self._set_progress),
            [trainer.args, trainer.state, trainer.control, trainer.model_wrapped],
            [trainer.optimizer],
            buffers,
            self.best_model.constants,
            {best_model.PART: self.best_model.part},
            counters=Stateful(self._get_counters, self._set_counters),
            flags=SHARED_FLAGS,
        )
        steps = self._max_steps - self._first.step
        self.training = reporters.training = Training(
            parts, self._data, self._first, self._seed, steps=steps
        )
        if self.training.has_local_steps:
            self._decides |= any(mentions(each, ["on_log"], SHARED_FLAGS) for each in callbacks)
        # The job has noted the optimizer's first settings, which every start has alike.
        if moved is not None:
            moved.load(trainer, self._internals, self.best_model)
        self._passes = Passes(trainer, self._internals, self.training, self._data.is_stream)

    def _as_resumed(self, moved: moved_run.MovedRun | None) -> Any:
        fields = {name: getattr(moved.state, name) for name in moved_run.CARRIED} if moved else {}
        return replaced(self._trainer.state, **fields)

    # The state

    def _get_progress(self) -> list[Any]:
        trainer, history = self._trainer, self._trainer.state.log_history
        while len(text := json.dumps(history, default=_for_json)) > _MOST_HISTORY_BYTES:
            history = history[len(history) // 4 + 1 :]
        return [
            {name: getattr(trainer.state, name) for name in moved_run.CARRIED},
            text,
            dict(vars(trainer.control)),
            self._internals.sums,
            [trainer.current_flos, time.time() - self._start_time],
            [self._epoch, self._has_begun_step, self._begins_epoch, self._ended_of],
        ]

    def _set_progress(self, values: list[Any]) -> None:
        trainer = self._trainer
        fields, history, flags, self._internals.sums, (trainer.current_flos, took), place = values
        vars(trainer.state).update(fields, log_history=json.loads(history))
        vars(trainer.control).update(flags)
        self._start_time = time.time() - took
        self._epoch, self._has_begun_step, self._begins_epoch, self._ended_of = place
        self._begun_here = None

    def _get_counters(self) -> list[float]:
        state = self._trainer.state
        return [state.num_input_tokens_seen, state.total_flos + self._trainer.current_flos]

    def _set_counters(self, values: list[float]) -> None:
        state = self._trainer.state
        state.num_input_tokens_seen = round(values[0])
        self._trainer.current_flos = values[1] - state.total_flos

    # A step

    def _call(self, hook: str) -> None:
        trainer = self._trainer
        call = getattr(trainer.callback_handler, hook)
        trainer.control = call(trainer.args, trainer.state, trainer.control)

    def _to_train_mode(self) -> None:
        """A worker without a batch must be in the same mode as the others."""
        if not self._internals.model.training:
            self._internals.model.train()
            if callable(getattr(self._trainer.optimizer, "train", None)):
                self._trainer.optimizer.train()

    def _begin_step(self) -> None:
        self._to_train_mode()
        self._begun_here = self._trainer.state.global_step
        if self._beginners:
            self.training.seed_hooks(self._trainer.state.global_step)
        if self._begins_epoch:
            self._call("on_epoch_begin")
        self._call("on_step_begin")
        self._has_begun_step = True

    def _catch_up(self) -> None:
        """A hook may have changed the data or the collator, which are not in the state."""
        trainer = self._trainer
        self._begun_here = trainer.state.global_step
        if not self._beginners:
            return
        with (
            self.training.undone(),
            replaced(trainer.callback_handler, callbacks=self._beginners),
            replaced(trainer, control=type(trainer.control)()),
        ):
            self.training.seed_hooks(self._trainer.state.global_step)
            with replaced(trainer.state, epoch=float(self._epoch)):
                self._call("on_epoch_begin")
            self._call("on_step_begin")

    def _agree_on_flags(self, is_last: bool = False) -> None:
        """A callback may go by its own clock."""
        trainer, training = self._trainer, self.training
        if not self._decides:
            return
        if training.defers_decisions and not is_last:
            usual = type(trainer.control)()
            DefaultFlowCallback().on_step_end(trainer.args, trainer.state, usual)
            if not any(getattr(usual, each) for each in SHARED_FLAGS):
                defer_flags(training, trainer.control, dict.fromkeys(SHARED_FLAGS, False))
                return
        flags = vars(trainer.control)
        flags.update(training.agree_on_flags("the callbacks' flags", dict(flags)))

    def _take_records(self, records: list[Record]) -> None:
        trainer = self._trainer
        notes = [Notes(*each.notes) for each in records]
        for record in records:
            self.training.apply(record.effects)
        private.settle_trl_tokens(trainer)
        trainer.current_flos += sum(each.operations for each in notes)
        trainer.state.num_input_tokens_seen += sum(each.tokens for each in notes)
        for begin in range(0, len(notes), self.workers):
            if begin > 0:
                self._call("on_substep_end")
            for logs in _means([each.logs for each in notes[begin : begin + self.workers]]):
                trainer.log(logs)

    def _update(self, step: Step) -> tuple[Any, float]:
        trainer, internals = self._trainer, self._internals
        internals.add_loss(step.loss)
        norm = internals.clip()
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self.training.after_update()
        self._call("on_optimizer_step")
        rate = internals.learning_rate()
        takes_metric = type(trainer.lr_scheduler).__name__ == "GreedyLR" or isinstance(
            trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau
        )
        if not (trainer.accelerator.optimizer_step_was_skipped or takes_metric):
            trainer.lr_scheduler.step()
        return norm, rate

    def _finish_step(self, step: Step, passes: int) -> None:
        trainer, state = self._trainer, self._trainer.state
        norm, rate = self._update(step)
        state.global_step = self._first.step + step.number + 1
        index, ends_epoch = step.index, step.ends_epoch
        if self._is_one_stream:
            index = (state.global_step - 1) % self._steps_per_epoch
            ends_epoch = index + 1 == self._steps_per_epoch
        state.epoch = self._epoch + min(1.0, (index * self._data.passes + passes) / self._batches)
        self._call("on_step_end")
        self._agree_on_flags()
        self._internals.log_save_evaluate(norm, rate, self._epoch, self._start_time)
        stops = trainer.control.should_training_stop
        if trainer.control.should_epoch_stop and not (stops or ends_epoch):
            refuse(
                "a callback has set should_epoch_stop, but a job cannot leave out the rest of an "
                "epoch; give it less data, or use max_steps"
            )
        if stops or ends_epoch:
            self._call("on_epoch_end")
            self._agree_on_flags(is_last=True)
            self._internals.log_save_evaluate(norm, rate, self._epoch, self._start_time)
        self._epoch += ends_epoch
        self._has_begun_step, self._begins_epoch = False, ends_epoch
        if trainer.control.should_training_stop or state.global_step >= self._max_steps:
            self._ended_of = self._max_steps
        if self._ended_of is None:
            self._begin_step()
        elif state.global_step < self._max_steps:
            self.training.stop()

    @contextlib.contextmanager
    def _evaluating_on_start(self, step: Step) -> Iterator[None]:
        """Workers can share an evaluation only after a step's passes, which leave the weights as
        they were."""
        is_due = self._args.eval_on_start and step.number == 0
        buffers = [(each, each.clone()) for each in self._trainer.model.buffers() if is_due]
        yield
        if is_due and not step.discarded:
            with self.training.preserving_model():
                for buffer, first in buffers:
                    buffer.copy_(first)
                self._internals.evaluate_on_start()
                self._to_train_mode()

    def _run_step(self, step: Step) -> None:
        trainer = self._trainer
        if self._ended_of == self._max_steps and self.training.stop_again(step):
            return
        if step.number == 0 and trainer.state.global_step != self._first.step:
            refuse(
                f"the job has to begin again from step {self._first.step} of the run that it took "
                f"up; give resume_from_checkpoint that checkpoint-{self._first.step}"
            )
        if not self._has_begun_step:
            with self.training.before_passes():
                self._ended_of, trainer.control.should_training_stop = None, False
                self._begin_step()
        elif self._begun_here is None:
            self._catch_up()
        with self._evaluating_on_start(step):
            records = self.training.run_passes(self._passes.run)
        if records is not None:
            self._take_records(records)
            self._finish_step(
                step, self._data.passes if self.training.has_local_steps else len(records)
            )

    def run(self) -> Any:
        trainer, args = self._trainer, self._args
        for step in self.training.each_step():
            self._run_step(step)
        self.training.check_is_done(self._ended_of is not None)
        best = trainer.state.best_model_checkpoint
        if best is not None and not args.load_best_model_at_end and not os.path.isdir(best):
            trainer.state.best_model_checkpoint = None
        return self._internals.finalize(self._samples, self._start_time)

    def load_best_model(self) -> None:
        """The best folder is written again if it was on another machine."""
        folder = self._trainer.state.best_model_checkpoint
        if not self.best_model.load():
            self._internals.load_weights(folder)

        def restore_folder() -> None:
            if not os.path.isdir(folder):
                self._internals.save_model_into_checkpoint(folder)

        sharing.once("the best checkpoint", restore_folder)


def _for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _means(logs_of_passes: list[list[dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    """Ranks that log at the same point give one line together."""
    for lines in itertools.zip_longest(*logs_of_passes, fillvalue={}):
        merged = functools.reduce(lambda a, b: b | a, lines)
        for name, first in merged.items():
            if isinstance(first, float) or (torch.is_tensor(first) and first.numel() == 1):
                values = [float(each[name]) for each in lines if name in each]
                merged[name] = sum(values) / len(values)
        yield merged


def _after(loader: Any, steps: int, passes: int) -> Iterator[Any]:
    """The batches of a stream that come after so many of the Trainer's own steps, without end."""
    for epoch in itertools.count():
        getattr(loader.dataset, "set_epoch", int)(epoch)
        batches = iter(data.in_this_process(loader))
        while steps > 0 and list(itertools.islice(batches, passes)):
            steps -= 1
        yield from batches

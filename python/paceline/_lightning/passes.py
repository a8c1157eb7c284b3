"""Runs the module's own training_step for one batch, and gives its gradients to the job.

One of Lightning's batches, as `batch_idx` counts them, is a pass for each of the job's ranks.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from paceline._adapters.data import Data
from paceline._adapters.habits import overrides, reads_argument
from paceline._adapters.packing import extent_of, what_travels
from paceline._adapters.patching import refuse, replaced
from paceline._adapters.training import Training
from paceline._api.step import Batch
from paceline._lightning import manual, private
from paceline._lightning.log_lines import LogLines
from paceline._lightning.logged import Logged

START, END = "on_train_batch_start", "on_train_batch_end"


class Notes(NamedTuple):
    loss: float | None
    entries: list[list[Any]]
    calls: list[manual.Call]
    should_stop: bool
    # Only rank 0 has the rest.
    lines: list[list[Any]]
    outputs: Any
    batch: Any


def check_not_skipped(response: Any) -> None:
    if isinstance(response, int) and response == -1:
        refuse(
            f"{START} has returned -1, but a job cannot leave out the rest of an epoch; use "
            "limit_train_batches"
        )


class Passes:
    def __init__(
        self, trainer: Any, training: Training, data: Data, logged: Logged, lines: LogLines
    ) -> None:
        self._trainer, self._training, self._data = trainer, training, data
        self._logged, self._lines, self._fit = logged, lines, private.Fit(trainer)
        self._accumulation: int = trainer.accumulate_grad_batches
        self._workers = data.passes // self._accumulation
        module = trainer.lightning_module
        owners = [(each, 2) for each in trainer.callbacks] + [(module, 0)]
        self._starters = [each for each, at in owners if reads_argument(each, START, at)]
        self.other_starters = [e for e, _ in owners if all(e is not s for s in self._starters)]
        """Their hook does not read the batch, so every worker can call it."""
        self._sends_outputs = any(reads_argument(each, END, at) for each, at in owners)
        self._sends_batch = any(reads_argument(each, END, at + 1) for each, at in owners)
        self._has_own_backward = overrides(module, ["backward"])
        self._first, self.count = 0, self._accumulation

    def begin_step(self) -> None:
        """Lightning's counters are at the step's first batch."""
        self._first = self._fit.batches.current.ready - 1
        self.count = max(
            1, min(self._accumulation, self._trainer.num_training_batches - self._first)
        )

    def batch_of(self, slot: int) -> int:
        """Which of the step's batches the pass belongs to."""
        return min(slot // self._workers, self.count - 1)

    def _weight_of(self, batch: Batch, number: int) -> float:
        """Each of Lightning's batches weighs 1, and its passes divide that by their samples."""
        size: int | None = self._data.arguments.get("micro_batch")
        if size is None:
            return 1 / self._workers
        whole = size * self._workers
        total = self._data.samples if not self._data.is_stream else self._data.batches
        return len(batch.indices or ()) / max(1, min(whole, (total or math.inf) - number * whole))

    def run(self, batch: Batch, slot: int) -> list[Any]:
        trainer, number = self._trainer, self._first + self.batch_of(slot)
        inputs, weight = private.to_device(trainer, batch.data), self._weight_of(batch, number)
        with (
            replaced(trainer, should_stop=trainer.should_stop),
            replaced(self._fit.batches, is_last_batch=number + 1 == trainer.num_training_batches),
            self._logged.taken(inputs) as entries,
            self._lines.taken() as lines,
        ):
            if self._starters:
                check_not_skipped(
                    private.call_hooks(trainer, START, inputs, number, owners=self._starters)
                )
            outputs, loss, calls = self._train(inputs, number, weight)
            should_stop = bool(trainer.should_stop)
        of_rank_0: list[Any] = [[], None, None]
        if slot % self._workers == 0:
            outputs = what_travels(outputs) if isinstance(outputs, Mapping) else outputs
            if self._sends_batch and extent_of(inputs) is None:
                refuse(
                    f"{END} reads a batch that cannot be sent to the other workers; make batches "
                    "of tensors, or do that work in training_step"
                )
            of_rank_0 = [
                lines,
                outputs if self._sends_outputs else None,
                inputs if self._sends_batch else None,
            ]
        return [None if loss is None else loss.item(), entries, calls, should_stop, *of_rank_0]

    def _train(self, inputs: Any, number: int, weight: float) -> tuple[Any, Any, list[manual.Call]]:
        trainer = self._trainer
        if not trainer.lightning_module.automatic_optimization:

            def backward(loss: Any, *arguments: Any, **keywords: Any) -> None:
                self._backward(loss, weight, False, *arguments, **keywords)

            with manual.putting_off(trainer, backward) as calls:
                outputs = self._fit.training_step(inputs, number)
            return {"loss": outputs} if torch.is_tensor(outputs) else outputs, None, calls
        outputs = None if inputs is None else self._fit.training_step(inputs, number)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if outputs is None:
            with self._training.counting(torch.zeros(()), weight):
                return {}, None, []
        if not torch.is_tensor(loss):
            refuse("training_step has returned no loss; return a tensor, or a dict with 'loss'")
        self._backward(loss, weight, not self._has_own_backward)
        return outputs if isinstance(outputs, Mapping) else {}, loss, []

    def _backward(self, loss: Any, weight: float, is_last: bool, *more: Any, **named: Any) -> None:
        """Lightning divides by the whole accumulation, even in an epoch's short last step."""
        trainer, module = self._trainer, self._trainer.lightning_module
        scaled = (
            loss if self.count == self._accumulation else loss * self.count / self._accumulation
        )
        scaled = trainer.precision_plugin.pre_backward(scaled, module)
        with self._training.counting(loss, weight, is_last):
            trainer.precision_plugin.backward(scaled, module, trainer.optimizers[0], *more, **named)

"""Runs the Trainer's own training_step for one batch, and gives its gradients to the job."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device

from paceline._adapters.packing import what_travels
from paceline._adapters.patching import is_from, replaced
from paceline._adapters.training import Training
from paceline._api.step import Batch
from paceline._trainer.private import Internals


class Notes(NamedTuple):
    operations: float
    tokens: int
    logs: list[dict[str, Any]]
    """What the pass has given to Trainer.log()."""


class Passes:
    def __init__(self, trainer: Any, internals: Internals, training: Training, by_samples: bool):
        """Without a count of tokens the Trainer weighs all batches alike. `by_samples` weighs them
        by their sizes instead."""
        self._trainer, self._internals, self._training = trainer, internals, training
        self._by_samples = by_samples
        # These leave the gradients alone after their one call of accelerator.backward().
        steps = (vars(each).get("training_step") for each in (trainer, *type(trainer).__mro__))
        self._is_stock = all(is_from(each, ("transformers", "trl")) for each in steps if each)

    def run(self, batch: Batch, _: int) -> list[Any]:
        trainer, state = self._trainer, self._trainer.state
        logs: list[dict[str, Any]] = []
        # On the host, to count the tokens does not wait for the GPU.
        (inputs,), items = trainer.get_batch_samples(iter([batch.data]), 1, torch.device("cpu"))
        weight = self._weight_of(batch, items)
        inputs, items = send_to_device((inputs, items), trainer.args.device)
        with (
            replaced(trainer.args, gradient_accumulation_steps=1),
            replaced(trainer, current_gradient_accumulation_steps=1),
            replaced(trainer, log=lambda values, *_, **__: logs.append(what_travels(values))),
        ):
            step = functools.partial(trainer.training_step, self._internals.model, inputs, items)
            (self._run_stock if self._is_stock else self._run_own)(step, weight)
        with replaced(state, num_input_tokens_seen=0):
            self._internals.count_tokens(inputs)
            tokens = state.num_input_tokens_seen
        return list(Notes(float(trainer.floating_point_ops(inputs)), tokens, logs))

    def _weight_of(self, batch: Batch, items: Any) -> float:
        if items is not None and getattr(self._trainer, "loss_is_scaled_for_ga", None) is not False:
            return float(items)
        return len(batch.indices or ()) if self._by_samples else 1

    def _run_stock(self, step: Callable[[], Any], weight: float) -> None:
        accelerator = self._trainer.accelerator
        stock = accelerator.backward

        def backward(loss: Any, **keywords: Any) -> None:
            with self._training.counting(loss, weight, is_last=True):
                stock(loss, **keywords)

        with replaced(accelerator, backward=backward):
            step()

    def _run_own(self, step: Callable[[], Any], weight: float) -> None:
        """A script's own step may run any backward passes, and returns the loss to log."""
        with self._training.counting(torch.zeros(()), weight):
            loss = step()
        with self._training.counting(torch.as_tensor(loss).detach().mean(), weight):
            pass

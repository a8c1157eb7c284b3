"""Shares the batches of the Trainer's evaluation. Its own loop then runs once, on their results."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from paceline._adapters import data
from paceline._adapters.evaluation import Batches, in_order, share_batches
from paceline._adapters.packing import what_travels
from paceline._adapters.patching import replaced
from paceline._adapters.sharing import Shared, sharing
from paceline._adapters.training import Training
from paceline._trainer import private

_CAUSES, _EFFECTS, _RESULTS = range(3)


class _Results:
    """Stands for Accelerate's loader, whose `remainder` cuts the last batch's repeated loss."""

    def __init__(self, loader: Any, shared: Shared, accelerator: Any) -> None:
        self._loader, self._shared, self._accelerator = loader, shared, accelerator
        self.dataset = getattr(loader, "dataset", None)
        self.end_of_dataloader, self.remainder = False, -1
        self.prediction: Any = None

    def __len__(self) -> int:
        return len(self._loader)

    def _remainder(self, size: int | None) -> int:
        base = getattr(self._loader, "base_dataloader", None)
        if base is None or base.drop_last or getattr(base.batch_sampler, "drop_last", False):
            return -1
        length = data.length_of(self.dataset)
        return length % self._loader.total_batch_size if length else size or -1

    def __iter__(self) -> Iterator[Any]:
        results = in_order(self._shared.part(_RESULTS))
        following = next(results, None)
        while following is not None:
            (size, inputs, self.prediction), following = following, next(results, None)
            self.end_of_dataloader = following is None
            self.remainder = self._remainder(size)
            with private.as_active_loader(self._accelerator, self):
                yield torch.empty(size or 0, 0) if inputs is None else inputs


class Evaluation:
    def __init__(self) -> None:
        self.training: Training | None = None
        self.trainer: Any = None
        self.workers = 1
        self.wants_only_metrics = False
        """The caller of the loop drops the predictions, so only one worker needs them."""

    def _is_shared(self, trainer: Any, training: Training) -> bool:
        """The job follows only its own Trainer, model and metrics."""
        is_own = trainer is self.trainer and training.trains(trainer.model)
        return (
            sharing.is_shared
            and is_own
            and not (training.evaluates_alone or training.late_metrics())
        )

    def _predict(self, trainer: Any, batches: Batches, step: Any, preprocess: Any) -> list[Any]:
        assert self.training is not None
        results = []
        causes: list[str] = []
        with self.training.evaluating(causes) as effects:
            for number, batch in batches:
                size, inputs = find_batch_size(batch), send_to_device(batch, trainer.args.device)
                loss, logits, labels = step(trainer.model_wrapped, inputs)
                if logits is not None and preprocess is not None:
                    logits = preprocess(logits, labels)
                kept = (
                    what_travels(inputs) if "inputs" in trainer.args.include_for_metrics else None
                )
                results.append(
                    [number, send_to_device([size, kept, [loss, logits, labels]], "cpu")]
                )
        return [causes, effects, results]

    def loop(
        self,
        stock: Callable[..., Any],
        trainer: Any,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        settings = description, prediction_loss_only, ignore_keys, metric_key_prefix
        only_metrics, self.wants_only_metrics = self.wants_only_metrics, False
        only_metrics &= type(trainer).evaluation_loop is Trainer.evaluation_loop
        if self.training is None or not self._is_shared(trainer, self.training):
            return stock(trainer, dataloader, *settings)
        _prepare_model(trainer)
        only_loss = trainer.args.prediction_loss_only if settings[1] is None else settings[1]
        name = f"{description} {metric_key_prefix} {only_loss}"
        # A lost part is computed again while the trainer's own two are replaced.
        own_step, preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics

        def step(model: Any, inputs: Any) -> Any:
            return own_step(model, inputs, only_loss, ignore_keys=ignore_keys)

        shared = share_batches(
            name,
            data.in_this_process(getattr(dataloader, "base_dataloader", dataloader)),
            None,
            self.workers,
            lambda batches: self._predict(trainer, batches, step, preprocess),
        )
        if not self.training.can_share(shared.part(_CAUSES)):
            return stock(trainer, dataloader, *settings)
        for effects in shared.part(_EFFECTS):
            self.training.apply(effects)
        private.settle_trl_tokens(trainer)

        def finish() -> Any:
            results = _Results(dataloader, shared, trainer.accelerator)
            device = trainer.args.device if trainer.args.batch_eval_metrics else "cpu"

            def recorded(*_: Any, **__: Any) -> Any:
                return send_to_device(results.prediction, device)

            with replaced(trainer, prediction_step=recorded, preprocess_logits_for_metrics=None):
                return stock(trainer, results, *settings)

        output = _outcome(name, finish, only_metrics)
        # The stock loop ends so, but has not run on every worker.
        trainer.gather_function = trainer.accelerator.gather_for_metrics
        trainer.callback_handler.eval_dataloader = dataloader
        return output


def _prepare_model(trainer: Any) -> None:
    """As the stock loop begins."""
    args = trainer.args
    if not trainer.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
        trainer.model.to(dtype=torch.float16 if args.fp16_full_eval else torch.bfloat16)
    trainer.model.eval()
    if callable(getattr(trainer.optimizer, "eval", None)):
        trainer.optimizer.eval()


def _outcome(name: str, finish: Callable[[], Any], only_metrics: bool) -> Any:
    """Every worker gets the main one's metrics."""
    output = None

    def summary() -> list[Any]:
        nonlocal output
        output = finish() if output is None else output
        return [what_travels(output.metrics), output.num_samples]

    if not only_metrics:
        with sharing.repeating():
            summary()
    metrics, samples = sharing.once(name, summary).value or summary()
    if output is None:
        return EvalLoopOutput(None, None, metrics, samples)
    output.metrics.update(metrics)
    return output

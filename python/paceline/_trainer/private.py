"""Every private name of transformers, accelerate and TRL that the adapter uses, and their uses."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
import transformers
from accelerate.state import GradientState
from transformers import Trainer, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from paceline._adapters.patching import check_names, replaced

INNER_LOOP = "_inner_training_loop"
SETUP_DEVICES = "_setup_devices"
SAVE_CHECKPOINT = "_save_checkpoint"
LOAD_BEST_MODEL = "_load_best_model"
OWN_LOOPS = (INNER_LOOP, "_run_epoch")
"""A subclass that has one of these would have it ignored."""
TRL_PRECOMPUTE = "_precompute_ref_logps"
TRL_GENERATIONS = "_buffered_inputs"
"""A trainer that has this reuses what it has generated in an earlier pass."""

_OF_TRAINER = f"""
    {INNER_LOOP}(batch_size,args,resume_from_checkpoint,trial,ignore_keys_for_eval)
    _init_training_state(max_steps,num_update_steps_per_epoch,num_train_epochs,resume_from_checkpoint,trial)
    _prepare_for_training(max_steps,train_dataloader,resume_from_checkpoint)
    _finalize_training(trial,num_train_samples,start_time)
    _maybe_log_save_evaluate(tr_loss,grad_norm,model,trial,epoch,ignore_keys_for_eval,start_time,learning_rate)
    _evaluate(trial,ignore_keys_for_eval,skip_scheduler)
    {SAVE_CHECKPOINT}(model,trial) {LOAD_BEST_MODEL}
    _load_from_checkpoint(resume_from_checkpoint) _load_optimizer_and_scheduler(checkpoint)
    _load_scaler(checkpoint) _load_callback_state
    _clip_grad_norm(model) _get_grad_norm(model,grad_norm) _get_learning_rate
    _track_num_input_tokens(inputs)
    _tr_loss _total_loss_scalar _globalstep_last_logged _initial_num_input_tokens_seen
    set_initial_training_values(args,dataloader)
    get_batch_samples(epoch_iterator,num_batches,device)
    evaluation_loop(dataloader,description,prediction_loss_only,ignore_keys,metric_key_prefix)
    current_gradient_accumulation_steps model_accepts_loss_kwargs
"""


def check() -> None:
    names = {
        Trainer: _OF_TRAINER,
        TrainingArguments: f"{SETUP_DEVICES} _n_gpu",
        CallbackHandler: "call_event(event,args,state,control)",
    }
    check_names("transformers", transformers.__version__, names)
    of_state = "_set_sync_gradients _add_dataloader _remove_dataloader"
    check_names("accelerate", accelerate.__version__, {GradientState: of_state})


def use_one_gpu(args: Any) -> None:
    args._n_gpu = 1


def make_reporter_start_again(callback: Any) -> None:
    if hasattr(callback, "_initialized"):
        callback._initialized = False


@contextlib.contextmanager
def as_active_loader(accelerator: Any, loader: Any) -> Iterator[None]:
    accelerator.gradient_state._add_dataloader(loader)
    try:
        yield
    finally:
        accelerator.gradient_state._remove_dataloader(loader)


def settle_trl_tokens(trainer: Any) -> None:
    """Each pass notes the running total as it sees it, which lacks the other passes' tokens."""
    for metrics in getattr(trainer, "_metrics", {}).values():
        if isinstance(metrics, dict) and "num_tokens" in metrics:
            metrics["num_tokens"] = [getattr(trainer, "_total_train_tokens", 0)]


class Internals:
    """The pieces of the Trainer's own loop."""

    def __init__(self, trainer: Any, ignore_keys: list[str] | None) -> None:
        self._trainer, self._ignore_keys = trainer, ignore_keys
        self.count_tokens: Callable[[Any], None] = trainer._track_num_input_tokens
        self.learning_rate: Callable[[], float] = trainer._get_learning_rate
        self.model: Any = None

    def prepare(self, loader: Any, steps: int, steps_per_epoch: int, epochs: int) -> None:
        trainer = self._trainer
        trainer._init_training_state(steps, steps_per_epoch, epochs, None, None)
        self.model, _ = trainer._prepare_for_training(steps, loader, None)
        trainer.accelerator.gradient_state._set_sync_gradients(True)
        # Accelerate would divide each loss by this, and the job does that itself.
        trainer.accelerator.gradient_accumulation_steps = 1
        self.sums = [0.0, 0.0, 0, 0, 0]

    @property
    def sums(self) -> list[Any]:
        """The loss since the last log line, that before it, the step of that line, and the step and
        the tokens with which the job began."""
        trainer = self._trainer
        losses = [trainer._tr_loss.item(), trainer._total_loss_scalar]
        starts = [trainer._initial_global_step, trainer._initial_num_input_tokens_seen]
        return [*losses, trainer._globalstep_last_logged, *starts]

    @sums.setter
    def sums(self, values: list[Any]) -> None:
        trainer = self._trainer
        loss, trainer._total_loss_scalar, trainer._globalstep_last_logged, *starts = values
        trainer._initial_global_step, trainer._initial_num_input_tokens_seen = starts
        trainer._tr_loss = torch.tensor(loss)

    def add_loss(self, loss: float) -> None:
        trainer = self._trainer
        if trainer.args.logging_nan_inf_filter and not math.isfinite(loss):
            steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
            loss = trainer._tr_loss.item() / steps
        trainer._tr_loss += loss

    def clip(self) -> Any:
        """Returns the gradient's norm."""
        trainer = self._trainer
        norm = (
            trainer._clip_grad_norm(self.model) if (trainer.args.max_grad_norm or 0) > 0 else None
        )
        return trainer._get_grad_norm(self.model, grad_norm=norm)

    def log_save_evaluate(self, norm: Any, rate: float, epoch: int, start_time: float) -> None:
        trainer = self._trainer
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, norm, self.model, None, epoch, self._ignore_keys, start_time, rate
        )

    def evaluate_on_start(self) -> None:
        self._trainer._evaluate(None, self._ignore_keys, skip_scheduler=True)

    def finalize(self, samples: float, start_time: float) -> Any:
        return self._trainer._finalize_training(None, samples, start_time)

    def load_weights(self, folder: str) -> None:
        self._trainer._load_from_checkpoint(os.fspath(folder))

    def load_all_but_weights(self, folder: str, state: Any) -> None:
        """The callbacks stay the script's own objects, and take the restored ones' attributes."""
        trainer = self._trainer
        trainer._load_optimizer_and_scheduler(folder)
        trainer._load_scaler(folder)
        handler, own = trainer.callback_handler, list(trainer.callback_handler.callbacks)
        with (
            replaced(handler, callbacks=list(own)),
            replaced(trainer, state=state, control=trainer.control),
        ):
            trainer._load_callback_state()
            restored = [each for each in handler.callbacks if all(each is not e for e in own)]
        for callback in own:
            if twin := next((each for each in restored if type(each) is type(callback)), None):
                restored.remove(twin)
                vars(callback).update(vars(twin))

    def save_model_into_checkpoint(self, folder: str) -> None:
        self._trainer.save_model(folder, _internal_call=True)

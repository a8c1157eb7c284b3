"""Changes the classes of transformers, so that a script's Trainer runs on a job."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from paceline._adapters import machine, rank
from paceline._adapters.patching import replaced, wrap
from paceline._adapters.sharing import sharing
from paceline._adapters.training import check_is_first_job, check_mode
from paceline._trainer import private, ranks, refusals
from paceline._trainer.evaluation import Evaluation
from paceline._trainer.events import Events
from paceline._trainer.loop import Loop

Stock = Callable[..., Any]

_WRITING_METHODS = (
    "save_model",
    "save_state",
    "save_metrics",
    "log_metrics",
    "create_model_card",
    "push_to_hub",
)


class Adapter:
    def __init__(self) -> None:
        self.workers: int | None = None
        self.buffers: Mapping[str, str] = {}
        self._loop: Loop | None = None
        self._evaluation = Evaluation()
        self._events = Events()
        self._resume: Any = None
        private.check()
        ranks.install()
        wrap(TrainingArguments, "__post_init__", _make_arguments)
        wrap(Trainer, "__init__", self._make_trainer)
        wrap(Trainer, "train", self._train)
        wrap(Trainer, private.INNER_LOOP, self._run_loop)
        wrap(Trainer, "evaluate", self._evaluate)
        wrap(Trainer, "evaluation_loop", self._evaluation.loop)
        wrap(CallbackHandler, "call_event", self._events.call)

    def _make_trainer(self, stock: Stock, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        """The methods are wrapped on the object, so that a subclass's own happen once too."""
        refusals.check_class(type(trainer))
        stock(trainer, *arguments, **keywords)
        for name in _WRITING_METHODS:
            wrap(trainer, name, functools.partial(_write, trainer, name))
        wrap(trainer, private.SAVE_CHECKPOINT, functools.partial(self._save_checkpoint, trainer))
        if hasattr(trainer, private.TRL_PRECOMPUTE):
            wrap(trainer, private.TRL_PRECOMPUTE, _in_turn)

    def _train(
        self,
        stock: Stock,
        trainer: Any,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Whether the Trainer's checkpoint is wanted depends on the job."""
        check_mode()
        check_is_first_job("train()")
        refusals.check_trainer(trainer, trial)
        self._resume = resume_from_checkpoint
        output = stock(trainer, None, trial, *arguments, **keywords)
        rank.after_training()
        return output

    def _run_loop(self, _: Stock, trainer: Any, *__: Any, **given: Any) -> Any:
        ignored = given.get("ignore_keys_for_eval")
        loop = self._loop = Loop(trainer, self._resume, ignored, self.workers, self.buffers)
        self._events.training = self._evaluation.training = loop.training
        self._evaluation.trainer, self._evaluation.workers = trainer, loop.workers
        with replaced(trainer, **{private.LOAD_BEST_MODEL: loop.load_best_model}):
            return loop.run()

    def _evaluate(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        with replaced(self._evaluation, wants_only_metrics=True):
            return stock(*arguments, **keywords)

    def _save_checkpoint(self, trainer: Any, stock: Stock, *arguments: Any, **more: Any) -> None:
        trainer.store_flos()
        if self._loop is not None:
            self._loop.best_model.on_save()
        _write(trainer, "a checkpoint", stock, *arguments, **more)


def _make_arguments(stock: Stock, args: Any) -> None:
    refusals.check_arguments(args)
    # Its handler of SIGTERM would end the job, where Paceline's hands the work over.
    args.enable_jit_checkpoint = False
    stock(args)


def _in_turn(stock: Stock, *arguments: Any, **keywords: Any) -> Any:
    with ranks.taking_turns():
        return stock(*arguments, **keywords)


def _write(trainer: Any, name: str, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
    if not sharing.is_shared:
        return stock(*arguments, **keywords)
    node = os.environ.get("PACELINE_WORKER", "").rpartition(".")[0]
    places = [
        each for each in (*arguments, *keywords.values()) if isinstance(each, str | os.PathLike)
    ]
    result = None

    def write() -> str:
        nonlocal result
        result = stock(*arguments, **keywords)
        return node

    writer = sharing.once(f"{name} {[os.path.basename(each) for each in places]}", write).value
    is_other_node = writer != node and machine.local_rank() == 0
    if trainer.args.save_on_each_node and is_other_node and name != "push_to_hub":
        with sharing.repeating(), ranks.as_rank_0():
            os.makedirs(trainer.args.output_dir, exist_ok=True)
            write()
    return result

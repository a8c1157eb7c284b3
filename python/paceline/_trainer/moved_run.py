"""Takes up a run that was begun without Paceline, from the Trainer's own checkpoint."""

import math
import os
import sys
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from paceline._adapters.first_start import FirstStart
from paceline._adapters.patching import refuse
from paceline._adapters.sharing import sharing
from paceline._trainer.best_model import BestModel
from paceline._trainer.private import Internals

_MOST_WORKERS = 1024
CARRIED = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
"""The fields of a TrainerState that do not follow from the script's arguments, but for the log."""


class MovedRun:
    def __init__(self, folder: str, state: Any) -> None:
        self.folder, self.state = folder, state

    def workers(self, batches: int | None, accumulation: int, now: int) -> int:
        """The checkpoint's epoch shows how many batches a step had."""
        if not batches:
            return now

        def miss(workers: int) -> float:
            per_rank = math.ceil(batches / workers)
            epoch, index = divmod(self.state.global_step, math.ceil(per_rank / accumulation))
            # An adapter's own checkpoint counts the batches of all workers together.
            parts = index * accumulation / per_rank, index * accumulation * workers / batches
            return float(round(min(abs(epoch + each - self.state.epoch) for each in parts), 9))

        best = min((now, *range(1, _MOST_WORKERS)), key=miss)
        return best if miss(best) < 1e-6 else now

    def load(self, trainer: Any, internals: Internals, best_model: BestModel) -> None:
        best = self.state.best_model_checkpoint
        if best is not None and not os.path.isdir(best):
            beside = os.path.join(os.path.dirname(self.folder), os.path.basename(best))
            best = self.state.best_model_checkpoint = beside if os.path.isdir(beside) else None
        if best is not None and trainer.args.load_best_model_at_end:
            internals.load_weights(best)
            best_model.keep()
        internals.load_weights(self.folder)
        internals.load_all_but_weights(self.folder, self.state)
        for name in (*CARRIED, "log_history"):
            setattr(trainer.state, name, getattr(self.state, name))
        step = self.state.global_step
        internals.sums = [0.0, 0.0, step, step, self.state.num_input_tokens_seen]


def find(given: Any, output_dir: str, first: FirstStart) -> MovedRun | None:
    """Once the job has a state of its own, that is the newer one, and the folder may be gone."""
    if not given or (first.is_fixed and first.step == 0):
        if given and sharing.is_main:
            print("paceline: the job's own state replaces resume_from_checkpoint", file=sys.stderr)
        return None
    folder = given
    if given is True and first.is_fixed:
        folder = os.path.join(output_dir, f"checkpoint-{first.step}")
    elif given is True:
        folder = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None
    try:
        state = TrainerState.load_from_json(os.path.join(folder or output_dir, TRAINER_STATE_NAME))
    except (OSError, ValueError, TypeError) as error:
        if first.has_begun:
            return None
        refuse(
            f"resume_from_checkpoint finds no checkpoint in {folder or output_dir}: {error}; put "
            "the folder on every machine, or leave the argument out"
        )
    if first.is_fixed and state.global_step != first.step:
        return None
    return MovedRun(os.fspath(folder).rstrip("/"), state)

"""Keeps the best checkpoint's weights in the job's state, since its folder may be elsewhere."""

import os
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from paceline._adapters.constants import Constants
from paceline._frameworks.base import Stateful
from paceline._frameworks.torch_state import plain_name

PART = "(best model)"


class BestModel:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.constants = Constants(trainer.model, trainer.args.load_best_model_at_end)
        self._step = 0
        self._weights: dict[str, Any] = {}
        self.part = Stateful(lambda: {"step": self._step, "weights": self._weights}, self._set)

    def _set(self, values: dict[str, Any]) -> None:
        self._weights = {name: each.cpu() for name, each in values["weights"].items()}
        if step := values["step"]:
            self._note(step)

    def _note(self, step: int) -> None:
        self._step, folder = step, f"{PREFIX_CHECKPOINT_DIR}-{step}"
        self._trainer.state.best_model_checkpoint = os.path.join(
            self._trainer.args.output_dir, folder
        )

    def _changing_tensors(self) -> dict[str, Any]:
        """Leaves out the constants, and second names."""
        seen, found = set(), {}
        weights = self._trainer.model.state_dict(keep_vars=True)
        for name, tensor in self.constants.others_in(weights).items():
            if torch.is_tensor(tensor) and id(tensor) not in seen:
                seen.add(id(tensor))
                found[plain_name(name)] = tensor.detach()
        return found

    def keep(self) -> None:
        if self._trainer.args.load_best_model_at_end:
            tensors = self._changing_tensors().items()
            self._weights = {name: each.to("cpu", copy=True) for name, each in tensors}

    def on_save(self) -> None:
        state = self._trainer.state
        if state.best_global_step == state.global_step:
            self._note(state.global_step)
            self.keep()

    def load(self) -> bool:
        """False if a parameter has begun to change only after the best step."""
        if self._weights and not self._changing_tensors().keys() <= self._weights.keys():
            return False
        for name, tensor in self._trainer.model.state_dict().items():
            if plain_name(name) in self._weights:
                tensor.copy_(self._weights[plain_name(name)])
        return True

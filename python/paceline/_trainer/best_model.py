"""Keeps the best checkpoint's weights in the job's state, since its folder may be elsewhere."""

import os
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from paceline._frameworks.base import Stateful
from paceline._frameworks.torch_state import plain_name

PART = "(best model)"


class BestModel:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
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
        """Leaves out the parameters that the optimizer does not have, and second names."""
        model = self._trainer.model
        optimized = {id(each) for g in self._trainer.optimizer.param_groups for each in g["params"]}
        seen = {id(each) for each in model.parameters()} - optimized
        found = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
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

    def load(self) -> None:
        for name, tensor in self._changing_tensors().items() if self._weights else ():
            tensor.copy_(self._weights[name])

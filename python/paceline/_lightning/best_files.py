"""Keeps what each ModelCheckpoint's best file holds in the job's state, since the file may be lost
with its machine. It is written again as with `save_weights_only`."""

import os
from collections.abc import Callable
from typing import Any

import torch

from paceline._adapters.holders import Holder
from paceline._adapters.packing import copied_to_host, what_travels
from paceline._adapters.sharing import sharing
from paceline._lightning import private
from paceline._lightning.package import pl
from paceline._lightning.reporters import has_mark

MARK = "paceline"
# These are for a resume, or the same in every file.
_LEFT_OUT = {"optimizer_states", "lr_schedulers", "loops", "callbacks", "hyper_parameters"}
_LEFT_OUT |= {"datamodule_hyper_parameters"}


class _Content:
    """Its attributes are the keys of a file, so that each travels by itself."""


class BestFiles:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        savers = (c for c in trainer.callbacks if isinstance(c, pl.callbacks.ModelCheckpoint))
        self._kept = [(each, _Content()) for each in savers if each.monitor is not None]
        self.holders = [
            Holder(f"(best file {number})", content, acts_in_passes=False)
            for number, (_, content) in enumerate(self._kept)
        ]

    def _frozen(self) -> set[int]:
        optimized = {id(e) for g in self._trainer.optimizers[0].param_groups for e in g["params"]}
        parameters = self._trainer.lightning_module.parameters()
        return {each.data_ptr() for each in parameters if id(each) not in optimized}

    def on_save(self, checkpoint: dict[str, Any], path: str) -> None:
        for content in (c for saver, c in self._kept if saver.best_model_path == path):
            frozen, values = (
                self._frozen(),
                {k: checkpoint[k] for k in checkpoint.keys() - _LEFT_OUT},
            )
            values["state_dict"] = {
                name: each
                for name, each in checkpoint.get("state_dict", {}).items()
                if not torch.is_tensor(each) or each.data_ptr() not in frozen
            }
            vars(content).update(copied_to_host(what_travels(values)))

    def restore(self, mark: str, save: Callable[[dict[str, Any], str], None]) -> None:
        """The main worker's machine may lack the file, or have the job's older one of that name."""
        for saver, content in self._kept:
            path, values = saver.best_model_path, dict(vars(content))
            if MARK not in values or "://" in path:
                continue

            def restore_file(path: str = path, values: dict[str, Any] = values) -> None:
                is_older = has_mark(path, mark) and not has_mark(path, values[MARK])
                if is_older or not os.path.exists(path):
                    now = private.dump_weights(self._trainer)
                    weights = {**now["state_dict"], **values.get("state_dict", {})}
                    save(now | values | {"state_dict": weights}, path)

            sharing.once(f"restore {os.path.basename(path)}", restore_file)

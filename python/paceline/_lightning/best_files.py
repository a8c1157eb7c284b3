"""Keeps what each ModelCheckpoint's best file holds in the job's state, since the file may be lost
with its machine. It is written again as with `save_weights_only`."""

import os
from collections.abc import Callable
from typing import Any

from paceline._adapters.constants import Constants
from paceline._adapters.holders import Holder
from paceline._adapters.packing import copied_to_host, what_travels
from paceline._adapters.sharing import sharing
from paceline._errors import Error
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
        self.constants = Constants(trainer.lightning_module, bool(self._kept))
        self.holders = [
            Holder(f"(best file {number})", content, acts_in_passes=False)
            for number, (_, content) in enumerate(self._kept)
        ]

    def on_save(self, checkpoint: dict[str, Any], path: str) -> None:
        for content in (c for saver, c in self._kept if saver.best_model_path == path):
            values = {key: checkpoint[key] for key in checkpoint.keys() - _LEFT_OUT}
            values["state_dict"] = self.constants.others_in(checkpoint.get("state_dict", {}))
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
                    kept = values.get("state_dict", {})
                    if lacking := self.constants.others_in(now["state_dict"]).keys() - kept.keys():
                        raise Error(
                            f"{path} is lost, and cannot be written again without the value that "
                            f"{min(lacking)} had then; give a dirpath on a shared disk"
                        )
                    save(now | values | {"state_dict": {**now["state_dict"], **kept}}, path)

            sharing.once(f"restore {os.path.basename(path)}", restore_file)

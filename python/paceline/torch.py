"""Fault-tolerant training for PyTorch."""

from collections.abc import Mapping
from typing import Any

import torch

from paceline import _job
from paceline._handle import total_steps
from paceline._parallel import Collective, DataParallelMethods
from paceline._place import rank, world_size
from paceline._step import Batch, Step
from paceline._torch import Torch

__all__ = ["Batch", "DataParallel", "Job", "Step", "device", "rank", "total_steps", "world_size"]


def device() -> torch.device:
    """Where this worker's model and data belong."""
    return torch.device("cpu")


class Job(_job.Job):
    __doc__ = _job.Job.__doc__
    _framework = Torch()


class DataParallel(DataParallelMethods, torch.nn.Module):
    """For a script with its own loop over its own batches. It takes the job's initial weights.

    A restarted worker is readmitted only if `optimizer` is given.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | list[torch.optim.Optimizer] | None = None,
        *,
        scheduler: Any = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._collective = Collective(Torch(), model, optimizer, scheduler, state)
        self.module = model

    @property
    def _wrapped(self) -> torch.nn.Module:
        return self.module

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.load_state_dict(*arguments, **keywords)

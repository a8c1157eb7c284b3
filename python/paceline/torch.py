"""Fault-tolerant training for PyTorch. Importing it also adds the "paceline" backend."""

from collections.abc import Mapping
from typing import Any

import torch

from paceline._api import job as _job
from paceline._api.data_parallel import DataParallelMethods, GradientExchange
from paceline._api.step import Batch, Step
from paceline._binding.handle import total_steps
from paceline._errors import Error
from paceline._frameworks.torch import Torch
from paceline._frameworks.torch_optimizers import TorchOptimizerMapping
from paceline._process.environment import given_gpu, rank, world_size

__all__ = ["Batch", "DataParallel", "Job", "Step", "device", "rank", "total_steps", "world_size"]

if torch.distributed.is_available():
    from paceline._c10d import backend as _backend
    from paceline._c10d import rendezvous as _rendezvous
    from paceline._c10d.guards import guard_groups

    _backend.register()
    _rendezvous.install()
else:

    def guard_groups() -> int:
        return 1


def device() -> torch.device:
    """Where this worker's model and data belong: the GPU that `--gpus` gave it, or the CPU.

    A GPU also becomes PyTorch's current one.
    """
    if (gpu := given_gpu()) is None:
        return torch.device("cpu")
    if gpu >= torch.cuda.device_count():
        raise Error(
            f"this worker was given GPU {gpu}, but PyTorch {torch.__version__} finds "
            f"{torch.cuda.device_count()}; install its build for the NVIDIA driver's CUDA version"
        )
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


class Job(_job.Job):
    __doc__ = _job.Job.__doc__
    _framework_class = Torch
    _optimizer_mapping = TorchOptimizerMapping()
    _guard_groups = staticmethod(guard_groups)


class DataParallel(DataParallelMethods, torch.nn.Module):
    """For a script with its own loop over its own batches. It takes the job's initial weights.

    A worker can be restarted only if `optimizer` is given, and its loader goes through `batches()`.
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
        self._exchange = GradientExchange(Torch(), guard_groups, model, optimizer, scheduler, state)
        self.module = model

    @property
    def _wrapped(self) -> torch.nn.Module:
        return self.module

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.load_state_dict(*arguments, **keywords)

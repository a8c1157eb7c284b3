"""Fault-tolerant training for PaddlePaddle."""

from collections.abc import Mapping
from typing import Any

import paddle

from paceline._api import job as _job
from paceline._api.data_parallel import DataParallelMethods, GradientExchange
from paceline._api.step import Batch, Step
from paceline._binding.handle import total_steps
from paceline._errors import Error
from paceline._frameworks.paddle import Paddle
from paceline._frameworks.paddle_groups import guard_groups, watch_rendezvous
from paceline._frameworks.paddle_optimizers import PaddleOptimizerMapping
from paceline._process.environment import given_gpu, rank, world_size

__all__ = ["Batch", "DataParallel", "Job", "Step", "device", "rank", "total_steps", "world_size"]

watch_rendezvous()


def device() -> str:
    """Where this worker's model and data belong, for `paddle.set_device()`."""
    if (gpu := given_gpu()) is None:
        return "cpu"
    if not paddle.is_compiled_with_cuda():
        raise Error(
            f"this worker was given GPU {gpu}, but this Paddle is for CPUs; install "
            "paddlepaddle-gpu in its place, or leave out --gpus"
        )
    return f"gpu:{gpu}"


class Job(_job.Job):
    __doc__ = _job.Job.__doc__
    _framework_class = Paddle
    _optimizer_mapping = PaddleOptimizerMapping()
    _guard_groups = staticmethod(guard_groups)


class DataParallel(DataParallelMethods, paddle.nn.Layer):
    """For a script with its own loop over its own batches. It takes the job's initial weights.

    A worker can be restarted only if `optimizer` is given, and its loader goes through `batches()`.
    """

    def __init__(
        self,
        model: paddle.nn.Layer,
        optimizer: paddle.optimizer.Optimizer | list[paddle.optimizer.Optimizer] | None = None,
        *,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._exchange = GradientExchange(Paddle(), guard_groups, model, optimizer, None, state)
        self._layers = model

    @property
    def _wrapped(self) -> paddle.nn.Layer:
        return self._layers

    def set_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self._layers.set_state_dict(*arguments, **keywords)

    set_dict = load_dict = set_state_dict

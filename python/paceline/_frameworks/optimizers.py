"""The interface that maps a framework's optimizers to those that parameter servers run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline._binding.abi import Method
from paceline._frameworks.base import Optimizer, Tensor


class ParameterGroup(NamedTuple):
    parameters: list[Tensor]
    settings: Callable[[], dict[str, Any]]
    """Returns the current values for the fields of a pace_optimizer."""


class OptimizerState(NamedTuple):
    """An optimizer's state for one parameter."""

    moments: list[Any]
    updates: int


def count_moments(settings: dict[str, Any]) -> int:
    if settings["method"] == Method.SGD:
        return int(settings.get("momentum", 0) != 0)
    return 1 if settings["method"] == Method.ADAGRAD else 2


def unsupported_in_async(what: str, remedy: str) -> ValueError:
    return ValueError(f"{what} cannot work in async mode; {remedy}, or use --mode sync")


class OptimizerMapping(ABC):
    @abstractmethod
    def groups(self, optimizer: Optimizer) -> Iterator[ParameterGroup]:
        """Raises if the servers do not have this optimizer."""

    @abstractmethod
    def preprocess(
        self, optimizer: Optimizer, gradients: list[tuple[Tensor, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        """Does what the optimizer itself would do to the gradients first, such as clipping."""

    @abstractmethod
    def read_state(
        self, optimizer: Optimizer, parameter: Tensor, group: ParameterGroup
    ) -> OptimizerState | None:
        """Returns the parameter's state as NumPy values, or None if its moments are zeros."""

    @abstractmethod
    def write_state(
        self, optimizer: Optimizer, parameter: Tensor, group: ParameterGroup, values: OptimizerState
    ) -> None:
        """Gives the optimizer the state that it would have had in sync mode."""

    @abstractmethod
    def clear_state(self, optimizer: Optimizer) -> None: ...

    @abstractmethod
    def check(self, optimizers: list[Optimizer], schedulers: list[Any], scaler: Any) -> None:
        """Readies these objects for async mode, or raises if they cannot work in it."""


def zero_moment(dtype: str, shape: tuple[int, ...]) -> Any:
    """Returns a moment, which takes no memory until it is written."""
    return np.zeros(shape, "float64" if dtype == "float64" else "float32")

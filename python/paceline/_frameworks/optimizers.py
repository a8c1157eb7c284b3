"""What an adapter tells async mode about its framework's optimizers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline._binding.abi import Method
from paceline._frameworks.base import Optimizer, Tensor


class Group(NamedTuple):
    parameters: list[Tensor]
    settings: Callable[[], dict[str, Any]]
    """The fields of a pace_optimizer, as they are now."""


class Memory(NamedTuple):
    """An optimizer's state for one parameter."""

    moments: list[Any]
    updates: int


def count_moments(settings: dict[str, Any]) -> int:
    if settings["method"] == Method.SGD:
        return int(settings.get("momentum", 0) != 0)
    return 1 if settings["method"] == Method.ADAGRAD else 2


def cannot_work(what: str, remedy: str) -> ValueError:
    return ValueError(f"{what} cannot work in async mode; {remedy}, or use --mode sync")


class Rules(ABC):
    @abstractmethod
    def groups(self, optimizer: Optimizer) -> Iterator[Group]:
        """Raises if the servers do not have this optimizer."""

    @abstractmethod
    def prepare(
        self, optimizer: Optimizer, gradients: list[tuple[Tensor, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        """What the optimizer itself does to its parameters' gradients before the update."""

    @abstractmethod
    def recall(self, optimizer: Optimizer, parameter: Tensor, group: Group) -> Memory | None:
        """As NumPy values. None if its moments are zeros."""

    @abstractmethod
    def install(
        self, optimizer: Optimizer, parameter: Tensor, group: Group, memory: Memory
    ) -> None:
        """Gives the optimizer the state that it would have had in sync mode."""

    @abstractmethod
    def forget(self, optimizer: Optimizer) -> None: ...

    @abstractmethod
    def check(self, optimizers: list[Optimizer], schedulers: list[Any], scaler: Any) -> None:
        """Raises if they cannot work together in async mode. Readies them for it otherwise."""


def zeros_for(dtype: str, shape: tuple[int, ...]) -> Any:
    """A moment. It takes no memory until it is written."""
    return np.zeros(shape, "float64" if dtype == "float64" else "float32")

"""What an adapter tells the shared code about its framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paceline._binding import dtypes
from paceline._binding.library import memory_at

# The frameworks' own types. A tensor has `shape`, `dtype`, `data_ptr()` and `is_contiguous()`.
Tensor = Any
Model = Any
Optimizer = Any


class Holder(NamedTuple):
    """Reads and replaces one object's part of the state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


class Buffer(NamedTuple):
    """A tensor that a forward pass may change, or replace with another."""

    name: str
    owner: Model
    attribute: str


class Framework(ABC):
    zero_grad_names: tuple[str, ...]
    load_names: tuple[str, ...]
    hooks_may_raise: bool

    gpu: int | None = None
    """The job's. So each job has a Framework of its own."""

    # Tensors

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def is_plain_tensor(self, value: object) -> bool:
        """Not of a subclass, and without a gradient."""

    @abstractmethod
    def gpu_of(self, tensor: Tensor) -> int | None: ...

    @abstractmethod
    def is_on_host(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def device_name(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def to_host(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def stream(self) -> int:
        """The cudaStream_t on which the job's GPU computes now."""

    @abstractmethod
    def empty(self, dtype: str, shape: tuple[int, ...], gpu: int | None = None) -> Tensor: ...

    @abstractmethod
    def zeros_like(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def assign(self, tensor: Tensor, value: Tensor) -> None: ...

    @abstractmethod
    def take_apart(self, tensor: Tensor) -> dict[str, Any] | None:
        """The dense parts of a tensor that is not dense itself."""

    @abstractmethod
    def put_together(self, parts: dict[str, Any]) -> Tensor: ...

    def dtype_of(self, tensor: Tensor) -> str:
        return str(tensor.dtype).rpartition(".")[2].lower()

    def row_major(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous()

    def device_problem(self, tensor: Tensor) -> str | None:
        """Why the library cannot read the tensor's memory, as in "is on cuda:1"."""
        if self.is_on_host(tensor) or (self.gpu is not None and self.gpu_of(tensor) == self.gpu):
            return None
        return f"is on {self.device_name(tensor)}"

    def problem_with(self, tensor: Tensor) -> str | None:
        if self.dtype_of(tensor) not in dtypes.ITEM_SIZES:
            return f"has the type {self.dtype_of(tensor)}; keep it in a real type"
        problem = self.device_problem(tensor)
        return problem and f"{problem}; keep it on the CPU, or on the model's GPU"

    def memory_of(self, tensor: Tensor) -> memoryview:
        """Of a row-major tensor on the host, which the caller keeps alive."""
        size = math.prod(tensor.shape) * dtypes.ITEM_SIZES[self.dtype_of(tensor)]
        return memory_at(tensor.data_ptr() if size else 0, size)

    def bytes_of(self, tensors: list[Tensor], most: int | None = None) -> list[bytes]:
        """In row-major order, and at most so many of each."""
        copies = (self.row_major(self.to_host(each)) for each in tensors)
        return [bytes(self.memory_of(each)[:most]) for each in copies]

    # Gradients

    @abstractmethod
    def take_gradient(self, parameter: Tensor) -> Tensor | None: ...

    @abstractmethod
    def give_gradient(self, parameter: Tensor, gradient: Tensor) -> None: ...

    @abstractmethod
    def is_sparse(self, gradient: Tensor) -> bool: ...

    @abstractmethod
    def is_finite(self, gradient: Tensor) -> bool: ...

    @abstractmethod
    def rows_of(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The int64 numbers and the values of its rows, without those of a dense one that are 0."""

    @abstractmethod
    def from_rows(self, parameter: Tensor, rows: Tensor, values: Tensor) -> Tensor: ...

    @abstractmethod
    def to_dense(self, parameter: Tensor, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def requires_grad(self, parameter: Tensor) -> bool: ...

    @abstractmethod
    def on_backward(self, parameter: Tensor, hook: Callable[[], None]) -> None:
        """The hook runs when a backward pass has added to the parameter's gradient."""

    def after_hooks(self, parameter: Tensor, hook: Callable[[], None]) -> object:
        """The same, after all the hooks that it has so far. Keep what is returned."""
        self.on_backward(parameter, hook)
        return None

    # Models and optimizers

    @abstractmethod
    def unwrap(self, model: object) -> Model:
        """Raises if it is not a model that can be trained."""

    @abstractmethod
    def is_module(self, value: object) -> bool: ...

    @abstractmethod
    def modules(self, model: Model) -> Iterator[Model]: ...

    @abstractmethod
    def parameters(self, model: Model) -> Iterator[tuple[str, Tensor]]: ...

    @abstractmethod
    def buffers(self, model: Model) -> Iterator[Buffer]: ...

    @abstractmethod
    def has_sparse_gradients(self, module: Model) -> bool: ...

    @abstractmethod
    def optimized(self, optimizer: Optimizer) -> Iterator[Tensor]:
        """Raises if it is not an optimizer."""

    @abstractmethod
    def learning_rate(self, optimizer: Optimizer) -> float: ...

    @abstractmethod
    def around_step(
        self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]
    ) -> None: ...

    @abstractmethod
    def own_scheduler(self, optimizer: Optimizer) -> Any:
        """The one that is part of its state, or None."""

    @abstractmethod
    def has_outer_scheduler(self, optimizer: Optimizer) -> bool: ...

    @abstractmethod
    def settings_of(self, optimizer: Optimizer) -> Holder:
        """What a scheduler can change in it."""

    @abstractmethod
    def reset_scaler(self, scaler: Any) -> None:
        """Readies it for a step, whatever it has seen of this one."""

    def holder(self, owner: Any) -> Holder:
        loads = [getattr(owner, name) for name in self.load_names if hasattr(owner, name)]
        if not loads or not hasattr(owner, "state_dict"):
            raise TypeError(f"give it the methods state_dict() and {self.load_names[0]}()")
        return Holder(owner.state_dict, loads[0])

    # Data

    @abstractmethod
    def is_loader(self, data: object) -> bool: ...

    @abstractmethod
    def is_iterable_dataset(self, data: object) -> bool: ...

    @abstractmethod
    def collate(self, samples: list[Any]) -> Any: ...

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def generator(self) -> Holder:
        """Of the default random generators' states."""

    @abstractmethod
    def enter_child(self) -> None:
        """A forked child can use neither its parent's thread pool nor its GPU."""

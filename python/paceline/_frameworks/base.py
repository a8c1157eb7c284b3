"""The interface that the shared code needs from a framework."""

import contextlib
import math
import mmap
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline._binding import abi, dtypes
from paceline._binding.handle import Handle
from paceline._binding.library import memory_at

# The frameworks' own types. A tensor has `shape`, `dtype`, `data_ptr()` and `is_contiguous()`.
Tensor = Any
Model = Any
Optimizer = Any

SYNCHRONIZED_NORM = (
    "is a SyncBatchNorm, but workers compute their micro-batches apart, so it would normalise "
    "over one of those; use a plain BatchNorm with a micro_batch that is large enough for it, or "
    "GroupNorm, or keep DDP (see docs/groups.md)"
)


class Stateful(NamedTuple):
    """Reads and replaces one object's part of the state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


class Buffer(NamedTuple):
    """A tensor that a forward pass may change, or replace with another."""

    name: str
    owner: Model
    attribute: str
    is_saved: bool
    """It is in its module's state_dict()."""


class Form(NamedTuple):
    """What the library takes a tensor to be."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """In elements. None for row-major."""
    gpu: int | None = None


class GradientWrapper:
    """Marks Paceline's own DataParallel, so that `unwrap` can refuse a model that holds one."""


class Framework(ABC):
    module_class: type
    data_module: Any
    zero_grad_names: tuple[str, ...]
    load_names: tuple[str, ...]
    overwrite_names: tuple[str, ...]
    """The methods of a model or an optimizer through which a script loads it."""
    hooks_may_raise: bool
    has_outer_schedulers: bool
    has_views = False
    """It has `views_of` and `count_uses`."""

    gpu: int | None = None
    """The GPU that the job is on, which is why each job has a Framework of its own."""

    # Tensors

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def is_plain_tensor(self, value: object) -> bool:
        """Tells whether the value is a tensor, of no subclass, that needs no gradient."""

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
        """Returns the cudaStream_t on which the job's GPU computes now."""

    def share_stream(self, handle: Handle) -> None:
        """Makes the library launch its kernels on the script's current stream."""
        if self.gpu is not None:
            handle.call(abi.pace_job_set_stream, self.stream())

    def record_stream(self, tensors: list[Tensor]) -> None:  # noqa: B027
        """Keeps their memory from being reused until the current stream is done with it."""

    def mark_stream(self) -> Callable[[], bool]:
        """Returns a test of whether the GPU has done what is now on the current stream."""
        return lambda: True

    def pin(self, memory: mmap.mmap) -> None:  # noqa: B027
        """Lets the job's GPU copy from the memory by itself, for as long as that lasts."""

    def during_backward(
        self, parameters: list[Tensor], hook: Callable[[], None]
    ) -> contextlib.AbstractContextManager[object]:
        """Inside it, calls the hook on the stream that has made each gradient."""
        return contextlib.nullcontext()

    @abstractmethod
    def empty(self, dtype: str, shape: tuple[int, ...], gpu: int | None = None) -> Tensor: ...

    @abstractmethod
    def zeros_like(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def assign(self, tensor: Tensor, value: Tensor) -> None: ...

    @abstractmethod
    def to_numpy(self, tensor: Tensor, dtype: str) -> Any: ...

    @abstractmethod
    def from_numpy(self, array: Any, dtype: str) -> Tensor: ...

    @abstractmethod
    def versions_of(self, tensors: list[Tensor]) -> list[int]:
        """A version counts the changes in place, but not those that go through `.data`."""

    def sample_of(self, tensor: Tensor, count: int) -> Tensor:
        """Returns about that many elements, from all over the tensor."""
        size = math.prod(tensor.shape)
        return tensor if size <= count else tensor.detach().reshape([-1])[:: size // count | 1]

    @abstractmethod
    def name_of_constant(self, value: object) -> str | None:
        """Returns a name for one of the framework's element types or devices."""

    @abstractmethod
    def constant_named(self, name: str) -> object: ...

    @abstractmethod
    def decompose(self, tensor: Tensor) -> dict[str, Any] | None:
        """Returns the dense parts of a sparse tensor, and None for a dense one."""

    @abstractmethod
    def compose(self, parts: dict[str, Any]) -> Tensor: ...

    def dtype_of(self, tensor: Tensor) -> str:
        return str(tensor.dtype).rpartition(".")[2].lower()

    def row_major(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous()

    def device_problem(self, tensor: Tensor) -> str | None:
        """Says why the library cannot read the tensor's memory, as in "is on cuda:1"."""
        if self.is_on_host(tensor) or (self.gpu is not None and self.gpu_of(tensor) == self.gpu):
            return None
        return f"is on {self.device_name(tensor)}"

    def problem_with(self, tensor: Tensor) -> str | None:
        if self.dtype_of(tensor) not in dtypes.ITEM_SIZES:
            return f"has the type {self.dtype_of(tensor)}; convert it to a plain one"
        problem = self.device_problem(tensor)
        return problem and f"{problem}; keep it on the CPU, or on the model's GPU"

    def is_readable(self, value: object) -> bool:
        """Tells whether it is a dense tensor whose values the library can read."""
        return self.is_tensor(value) and self.has_values(value) and not self.problem_with(value)

    @abstractmethod
    def has_values(self, tensor: Tensor) -> bool: ...

    def owns_memory(self, tensor: Tensor) -> bool:
        """False if it only shows other memory, such as a NumPy array's or a file's."""
        return True

    def memory_of(self, tensor: Tensor) -> memoryview:
        """The tensor must be row-major and on the host, and the caller keeps it alive."""
        size = math.prod(tensor.shape) * dtypes.ITEM_SIZES[self.dtype_of(tensor)]
        return memory_at(tensor.data_ptr() if size else 0, size)

    def bytes_of(self, tensors: list[Tensor], most: int | None = None) -> list[bytes]:
        """Returns each tensor's bytes in row-major order, cut off after `most`."""
        copies = (self.row_major(self.to_host(each)) for each in tensors)
        return [bytes(self.memory_of(each)[:most]) for each in copies]

    # Many tensors at once. A framework may do these faster, since they are in every step.

    def form_of(self, tensor: Tensor) -> Form:
        return Form(self.dtype_of(tensor), tuple(tensor.shape), None, self.gpu_of(tensor))

    def empty_of(self, forms: list[Form]) -> list[Tensor]:
        return [self.empty(each.dtype, each.shape, each.gpu) for each in forms]

    def addresses_of(self, tensors: list[Tensor]) -> list[int]:
        return [each.data_ptr() for each in tensors]

    def in_order_of(self, form: Form, tensor: Tensor) -> Tensor:
        """Returns the tensor or a copy, with its elements in the form's order."""
        return self.row_major(tensor)

    def check_for(self, forms: list[Form]) -> Callable[[list[Tensor]], bool]:
        """Returns a quick test that the library can read tensors of these forms as they are. It may
        fail for some that it can."""
        return lambda _: False

    def views_of(self, memory: Any, offsets: list[int], forms: list[Form]) -> list[Tensor]:
        raise NotImplementedError

    def count_uses(self, tensors: list[Tensor]) -> Callable[[], object]:
        """The function's value changes if one is altered, or it or its memory is referred to."""
        raise NotImplementedError

    def gradients_of(self, parameters: list[Tensor]) -> list[Tensor | None]:
        return list(map(self.gradient_of, parameters))

    def take_gradients(self, parameters: list[Tensor]) -> list[Tensor | None]:
        return list(map(self.take_gradient, parameters))

    def set_gradients(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        """The gradients are of the forms that the parameters had when the job was made."""
        for parameter, gradient in zip(parameters, gradients, strict=True):
            self.set_gradient(parameter, gradient)

    @abstractmethod
    def to_double(self, tensor: Tensor) -> Tensor: ...

    # Gradients

    @abstractmethod
    def records_gradients(self) -> bool:
        """False under no_grad()."""

    @abstractmethod
    def gradient_of(self, parameter: Tensor) -> Tensor | None: ...

    @abstractmethod
    def take_gradient(self, parameter: Tensor) -> Tensor | None: ...

    @abstractmethod
    def set_gradient(self, parameter: Tensor, gradient: Tensor) -> None: ...

    @abstractmethod
    def is_sparse(self, gradient: Tensor) -> bool: ...

    @abstractmethod
    def is_finite(self, gradient: Tensor) -> bool: ...

    @abstractmethod
    def rows_of(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Returns int64 row numbers and their values. A dense gradient's zero rows are omitted."""

    @abstractmethod
    def from_rows(self, parameter: Tensor, rows: Tensor, values: Tensor) -> Tensor: ...

    @abstractmethod
    def to_dense(self, parameter: Tensor, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def requires_grad(self, parameter: Tensor) -> bool: ...

    @abstractmethod
    def which_require_grad(self, parameters: list[Tensor]) -> list[bool]: ...

    @abstractmethod
    def set_requires_grad(self, parameter: Tensor, wanted: bool) -> None: ...

    @abstractmethod
    def leaves_zeros(self, arguments: tuple[Any, ...]) -> bool:
        """Tells whether a call of zero_grad() with these arguments leaves zeros, and not None."""

    @abstractmethod
    def leaves_of(self, loss: Tensor) -> list[Tensor]:
        """Returns the tensors that a loss would give gradients to, if the framework can tell."""

    @abstractmethod
    def on_backward(self, parameter: Tensor, hook: Callable[[], None]) -> None:
        """The hook runs when a backward pass has added to the parameter's gradient."""

    def note_backward(self, parameter: Tensor, note: Callable[[object], None]) -> None:
        """Like `on_backward`, but far cheaper if `note` is a built-in function."""
        self.on_backward(parameter, lambda: note(None))

    # Models and optimizers

    @abstractmethod
    def unwrap(self, model: object) -> Model:
        """Removes compile wrappers, and raises if the model cannot be trained."""

    def is_module(self, value: object) -> bool:
        return isinstance(value, self.module_class)

    def internal_attributes(self) -> set[str]:
        """Returns the names of those that every module has."""
        return set(vars(self.module_class()))

    @abstractmethod
    def named_modules(self, model: Model) -> Iterator[tuple[str, Model]]: ...

    def modules(self, model: Model) -> Iterator[Model]:
        return (module for _, module in self.named_modules(model))

    @abstractmethod
    def parameters(self, model: Model) -> Iterator[tuple[str, Tensor]]: ...

    @abstractmethod
    def buffers(self, model: Model) -> Iterator[Buffer]: ...

    @abstractmethod
    def members(self, module: Model) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """Returns the very dicts that hold a module's parameters, buffers and submodules."""

    @abstractmethod
    def rule_for(self, buffer: Buffer) -> str | None:
        """Says how the changes to a buffer of one of the framework's own layers combine."""

    @abstractmethod
    def problem_with_layer(self, module: Model, has_one_slot: bool) -> str | None:
        """Says why a layer would not do what it does in one process, and names the remedy."""

    @abstractmethod
    def has_sparse_gradients(self, module: Model) -> bool: ...

    @abstractmethod
    def optimized(self, optimizer: Optimizer) -> Iterator[Tensor]:
        """Returns an optimizer's parameters, and raises for any other object."""

    @abstractmethod
    def learning_rate(self, optimizer: Optimizer) -> float: ...

    @abstractmethod
    def around_step(
        self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]
    ) -> None: ...

    @abstractmethod
    def before_any_step(self, hook: Callable[[Optimizer], None]) -> Callable[[], object]:
        """Hooks every optimizer of the process. Returns a function that removes the hook."""

    @abstractmethod
    def hyperparameters(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """Returns the settings of each parameter group."""

    @abstractmethod
    def set_hyperparameter(self, optimizer: Optimizer, group: int, name: str, value: Any) -> None:
        """Does nothing for a setting that only the optimizer's constructor takes."""

    @abstractmethod
    def inner_scheduler(self, optimizer: Optimizer) -> Any:
        """Returns the scheduler that is part of the optimizer's state, or None."""

    @abstractmethod
    def settings_of(self, optimizer: Optimizer) -> Stateful:
        """Gives access to the optimizer's hyperparameters, which a scheduler may change."""

    @abstractmethod
    def state_tables(self, optimizer: Optimizer) -> Iterable[dict[Any, Any]]:
        """Returns the very dicts that hold an optimizer's moments."""

    @abstractmethod
    def is_optimizer(self, value: object) -> bool: ...

    @abstractmethod
    def unsaved_optimizers_in(self, optimizer: Optimizer) -> list[Optimizer]:
        """Returns those inside a wrapper, such as SAM's, that its state_dict() leaves out."""

    @abstractmethod
    def is_enabled_scaler(self, value: Any) -> bool: ...

    @abstractmethod
    def reset_scaler(self, scaler: Any) -> None:
        """Readies the scaler for an update, even if this worker has scaled no loss."""

    def stateful(self, owner: Any) -> Stateful:
        loads = [getattr(owner, name) for name in self.load_names if hasattr(owner, name)]
        if not loads or not hasattr(owner, "state_dict"):
            raise TypeError(f"give it the methods state_dict() and {self.load_names[0]}()")
        if not hasattr(owner, "last_epoch"):
            return Stateful(owner.state_dict, loads[0])

        # A scheduler's state_dict() is its attributes, which may hold another scheduler.
        def inner() -> dict[str, Any]:
            return {k: v for k, v in owner.state_dict().items() if hasattr(v, "last_epoch")}

        def get() -> Any:
            return owner.state_dict() | {k: self.stateful(v).get() for k, v in inner().items()}

        def load(values: dict[str, Any]) -> None:
            for name, scheduler in inner().items():
                self.stateful(scheduler).set(values[name])
            loads[0](values | inner())

        return Stateful(get, load)

    # Data

    @abstractmethod
    def is_loader(self, data: object) -> bool: ...

    def stock_name_of(self, sampler: object) -> str | None:
        """Names the class of one of the framework's own samplers, and not of a subclass."""
        name = type(sampler).__name__
        return name if getattr(self.data_module, name, None) is type(sampler) else None

    @abstractmethod
    def collate_of(self, loader: Any) -> Callable[[Any], Any]:
        """Returns a function that makes of some samples what the DataLoader would."""

    @abstractmethod
    def is_iterable_dataset(self, data: object) -> bool: ...

    @abstractmethod
    def collate(self, samples: list[Any]) -> Any: ...

    @abstractmethod
    def draw(self) -> int:
        """Returns a number of 31 bits from the global generator."""

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def generator(self) -> Stateful:
        """Gives access to the states of the default random generators."""

    def state_of_generator(self, value: object) -> str | None:
        """None unless it is a random generator other than the global ones, which a job seeds."""
        if type(value) is random.Random and value is not getattr(random.random, "__self__", None):
            return repr(value.getstate())
        if type(value) is np.random.RandomState and value is not np.random.mtrand._rand:
            return repr([np.asarray(each).tobytes() for each in value.get_state()])
        return repr(value.bit_generator.state) if type(value) is np.random.Generator else None

    @abstractmethod
    def enter_child(self) -> None:
        """A forked child can use neither its parent's thread pool nor its GPU."""

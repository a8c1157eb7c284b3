"""The framework interface for PaddlePaddle."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.base.framework import _dygraph_place_guard
from paddle.io.dataloader.collate import default_collate_fn

from paceline._frameworks.base import (
    SYNCHRONIZED_NORM,
    Buffer,
    Framework,
    GradientWrapper,
    Model,
    Optimizer,
    Stateful,
    Tensor,
)
from paceline._frameworks.hooks import hook_method

# Paddle keeps running statistics among the parameters.
_STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")
# An optimizer keeps its settings in attributes with these names, or with an underscore before them.
_SETTINGS = ["weight_decay", "regularization", "grad_clip", "momentum", "use_nesterov", "rho"]
_SETTINGS += ["beta1", "beta2", "epsilon", "amsgrad", "centered", "lamb_weight_decay"]


@functools.cache
def _optimizer_hooks() -> list[Callable[[Optimizer], None]]:
    """Paddle has no hook for all optimizers, but the step() of each calls this method."""
    hooks: list[Callable[[Optimizer], None]] = []
    apply = paddle.optimizer.Optimizer._apply_optimize

    @functools.wraps(apply)
    def hooked(optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        for hook in tuple(hooks):
            hook(optimizer)
        return apply(optimizer, *arguments, **keywords)

    paddle.optimizer.Optimizer._apply_optimize = hooked
    return hooks


def _is_statistic(name: str, parameter: Tensor) -> bool:
    return name.rpartition(".")[2] in _STATISTICS and bool(parameter.stop_gradient)


def _is_paddles_norm(kind: type) -> bool:
    return kind.__module__.startswith("paddle.") and "Norm" in kind.__name__


def _to_tensors(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return paddle.to_tensor(data)
    if isinstance(data, Mapping):
        return {key: _to_tensors(item) for key, item in data.items()}
    return [_to_tensors(item) for item in data] if isinstance(data, list | tuple) else data


class Paddle(Framework):
    module_class = paddle.nn.Layer
    zero_grad_names = ("clear_grad", "clear_gradients")
    data_module = paddle.io
    overwrite_names = ("set_state_dict", "set_dict", "load_dict")
    hooks_may_raise = False
    has_outer_schedulers = False
    load_names = ("set_state_dict", "load_state_dict")

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def is_plain_tensor(self, value: Any) -> bool:
        return type(value) is paddle.Tensor and bool(value.stop_gradient)

    def gpu_of(self, tensor: Tensor) -> int | None:
        place = tensor.place
        return int(place.gpu_device_id()) if place.is_gpu_place() else None

    def is_on_host(self, tensor: Tensor) -> bool:
        place = tensor.place
        return bool(place.is_cpu_place() or place.is_cuda_pinned_place())

    def device_name(self, tensor: Tensor) -> str:
        return str(tensor.place)

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_on_host(tensor) else tensor.detach().cpu()

    def bytes_of(self, tensors: list[Tensor], most: int | None = None) -> list[bytes]:
        if most is not None:
            tensors = [t if self.is_on_host(t) else t.detach().flatten()[:most] for t in tensors]
        return super().bytes_of(tensors, most)

    def stream(self) -> int:
        return int(paddle.device.current_stream(f"gpu:{self.gpu}").stream_base.cuda_stream)

    def problem_with(self, tensor: Tensor) -> str | None:
        return super().problem_with(tensor) if tensor.is_dense() else "is not dense; make it so"

    def has_values(self, tensor: Tensor) -> bool:
        return bool(tensor._is_initialized())

    def empty(self, dtype: str, shape: tuple[int, ...], gpu: int | None = None) -> Tensor:
        if gpu is None and not paddle.is_compiled_with_cuda():
            return paddle.empty(shape, dtype)
        with _dygraph_place_guard(paddle.CPUPlace() if gpu is None else paddle.CUDAPlace(gpu)):
            return paddle.empty(shape, dtype)

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return paddle.zeros_like(tensor)

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        with paddle.no_grad():
            if not tensor.is_contiguous():
                tensor[...] = value
            elif 0 in tensor.shape:
                return
            elif self.is_on_host(tensor):
                value = self.row_major(self.to_host(value))
                self.memory_of(tensor)[:] = self.memory_of(value)
            else:
                tensor.copy_(self.row_major(value), self.is_on_host(value))

    def to_numpy(self, tensor: Tensor, dtype: str) -> Any:
        return tensor.astype(dtype).numpy()

    def to_double(self, tensor: Tensor) -> Tensor:
        return tensor.detach().astype("float64")

    def from_numpy(self, array: Any, dtype: str) -> Tensor:
        return paddle.to_tensor(array, place=paddle.CPUPlace()).astype(dtype)

    def versions_of(self, tensors: list[Tensor]) -> list[int]:
        return [each.inplace_version for each in tensors]

    def name_of_constant(self, value: object) -> str | None:
        return str(value) if isinstance(value, type(paddle.float32)) else None

    def constant_named(self, name: str) -> object:
        dtype = vars(paddle).get(name.removeprefix("paddle."))
        if not isinstance(dtype, type(paddle.float32)):
            raise ValueError(f"it holds {name}, which is no element type of Paddle")
        return dtype

    def decompose(self, tensor: Tensor) -> None:
        return None

    def compose(self, parts: dict[str, Any]) -> Tensor:
        raise ValueError("it holds a sparse tensor of PyTorch")

    def records_gradients(self) -> bool:
        return bool(paddle.is_grad_enabled())

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        gradient = parameter._grad_ivar()
        return gradient if gradient is not None and gradient._is_initialized() else None

    def take_gradient(self, parameter: Tensor) -> Tensor | None:
        if (gradient := self.gradient_of(parameter)) is None:
            return None
        # Clearing empties the very object that .grad gives, so its memory is shared first.
        if gradient.is_selected_rows():
            taken = self.from_rows(parameter, *self.rows_of(gradient))
        else:
            gradient = self.row_major(gradient)
            taken = paddle.empty(gradient.shape, gradient.dtype)
            gradient._share_buffer_to(taken)
        parameter.clear_gradient(False)
        return taken

    def set_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        if gradient.is_selected_rows():
            parameter._set_grad_type(core.VarDesc.VarType.SELECTED_ROWS)
            parameter.grad = gradient
        else:
            # Unlike assigning to .grad, this shares the memory.
            parameter._copy_gradient_from(gradient)

    def is_sparse(self, gradient: Tensor) -> bool:
        return bool(gradient.is_selected_rows())

    def is_finite(self, gradient: Tensor) -> bool:
        values = self.rows_of(gradient)[1] if gradient.is_selected_rows() else gradient
        return bool(values.astype("float32").isfinite().all())

    def rows_of(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        if gradient.is_selected_rows():
            return paddle.to_tensor(gradient.rows(), "int64"), paddle.to_tensor(gradient.numpy())
        values = gradient.numpy()
        rows = np.flatnonzero(values.reshape(len(values), -1).any(axis=1))
        return paddle.to_tensor(rows, "int64"), paddle.to_tensor(values[rows])

    def from_rows(self, parameter: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        kinds = core.VarDesc.VarType
        gradient = core.eager.Tensor(kinds.FP32, [], "", kinds.SELECTED_ROWS, False)
        selected = gradient.value().get_selected_rows()
        selected.set_height(parameter.shape[0])
        selected.set_rows(rows.tolist())
        selected.get_tensor()._share_data_with(values.value().get_tensor())
        return gradient

    def to_dense(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        rows, values = self.rows_of(gradient)
        return paddle.zeros(parameter.shape, values.dtype).index_add(rows, 0, values)

    def requires_grad(self, parameter: Tensor) -> bool:
        return not parameter.stop_gradient

    def which_require_grad(self, parameters: list[Tensor]) -> list[bool]:
        return [not each.stop_gradient for each in parameters]

    def set_requires_grad(self, parameter: Tensor, wanted: bool) -> None:
        parameter.stop_gradient = not wanted

    def leaves_zeros(self, arguments: tuple[Any, ...]) -> bool:
        return not arguments or bool(arguments[0])

    def leaves_of(self, loss: Tensor) -> list[Tensor]:
        return []

    def on_backward(self, parameter: Tensor, hook: Callable[[], None]) -> None:
        if not parameter.stop_gradient:
            parameter._register_backward_hook(hook)

    def unwrap(self, model: object) -> Model:
        if not isinstance(model, paddle.nn.Layer):
            raise TypeError(f"model is a {type(model).__name__}; give a paddle.nn.Layer")
        for layer in self.modules(model):
            if isinstance(layer, paddle.DataParallel | GradientWrapper):
                raise TypeError(
                    "the model is wrapped in DataParallel, which would combine the gradients a "
                    "second time; remove the wrapper"
                )
        return model

    def internal_attributes(self) -> set[str]:
        # A new layer would use up a number, and so rename the script's later parameters.
        with paddle.utils.unique_name.guard():
            return super().internal_attributes()

    def named_modules(self, model: Model) -> Iterator[tuple[str, Model]]:
        yield from model.named_sublayers(include_self=True)

    def parameters(self, model: Model) -> Iterator[tuple[str, Tensor]]:
        return (pair for pair in model.named_parameters() if not _is_statistic(*pair))

    def buffers(self, model: Model) -> Iterator[Buffer]:
        saved = model.state_dict().keys()
        for path, layer in model.named_sublayers(include_self=True):
            parameters = layer.named_parameters(include_sublayers=False)
            statistics = [pair for pair in parameters if _is_statistic(*pair)]
            for attribute, tensor in (*statistics, *layer.named_buffers(include_sublayers=False)):
                name = f"{path}.{attribute}".lstrip(".")
                # Paddle makes a buffer of any tensor in an attribute, also of a computed weight.
                if name in saved or tensor.stop_gradient:
                    yield Buffer(name, layer, attribute, name in saved)

    def members(self, module: Model) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return module._parameters, module._buffers, module._sub_layers

    def rule_for(self, buffer: Buffer) -> str | None:
        is_own = any(_is_paddles_norm(each) for each in type(buffer.owner).__mro__)
        is_own &= buffer.attribute in _STATISTICS
        has_vectors = buffer.attribute.endswith(("_u", "_v"))
        is_spectral = has_vectors and hasattr(buffer.owner, f"{buffer.attribute[:-2]}_orig")
        return "mean" if is_own or is_spectral else None

    def problem_with_layer(self, module: Model, has_one_slot: bool) -> str | None:
        if isinstance(module, paddle.nn.SyncBatchNorm) and module.training and not has_one_slot:
            return SYNCHRONIZED_NORM
        if isinstance(module, paddle.nn.Embedding) and getattr(module, "_max_norm", None):
            return (
                "has a max_norm, which changes its weights in the forward pass, on one worker "
                "alone; leave that out, and normalise its output"
            )
        return None

    def has_sparse_gradients(self, module: Model) -> bool:
        return isinstance(module, paddle.nn.Embedding) and bool(module._sparse)

    def optimized(self, optimizer: Optimizer) -> Iterator[Tensor]:
        if not isinstance(optimizer, paddle.optimizer.Optimizer):
            kind = type(optimizer).__name__
            raise TypeError(f"optimizer is a {kind}; give one of paddle.optimizer")
        if hasattr(optimizer, "inner_optimizer"):
            kind = type(optimizer).__name__
            raise TypeError(f"{kind} keeps its state out of state_dict(); use another optimizer")
        items = optimizer._parameter_list
        groups = optimizer._param_groups if isinstance(items[0], dict) else [{"params": items}]
        return (parameter for group in groups for parameter in group["params"])

    def learning_rate(self, optimizer: Optimizer) -> float:
        rate = optimizer._learning_rate
        return float(rate() if callable(rate) else rate)

    def around_step(
        self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        for name in ("step", "minimize"):
            hook_method(optimizer, name, lambda *_: before(), lambda _: after())

    def before_any_step(self, hook: Callable[[Optimizer], None]) -> Callable[[], object]:
        _optimizer_hooks().append(hook)
        return lambda: _optimizer_hooks().remove(hook)

    def hyperparameters(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        own, items = vars(optimizer), optimizer._parameter_list
        rate = {} if self.inner_scheduler(optimizer) else {"lr": optimizer._learning_rate}
        if not isinstance(items[0], dict):
            return [rate | {name: own.get(f"_{name}", own.get(name)) for name in _SETTINGS}]
        # While it steps, an optimizer with groups leaves the last one's options in its attributes.
        groups = [optimizer._default_dict | group for group in optimizer._param_groups]
        return [rate | {k: v for k, v in group.items() if k != "params"} for group in groups]

    def set_hyperparameter(self, optimizer: Optimizer, group: int, name: str, value: Any) -> None:
        if name == "lr":
            optimizer.set_lr(value)

    def inner_scheduler(self, optimizer: Optimizer) -> Any:
        rate = optimizer._learning_rate
        return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None

    def settings_of(self, optimizer: Optimizer) -> Stateful:
        scheduler = self.inner_scheduler(optimizer)
        if scheduler is None:
            return Stateful(optimizer.get_lr, optimizer.set_lr)
        # CosineAnnealingWarmRestarts leaves these out of its state_dict().
        names = [name for name in ("T_cur", "T_i") if hasattr(scheduler, name)]

        def load(values: dict[str, Any]) -> None:
            scheduler.set_state_dict({k: v for k, v in values.items() if k not in names})
            vars(scheduler).update({name: values[name] for name in names})

        return Stateful(
            lambda: scheduler.state_dict() | {name: vars(scheduler)[name] for name in names}, load
        )

    def state_tables(self, optimizer: Optimizer) -> Iterable[dict[Any, Any]]:
        return list(getattr(optimizer, "_accumulators", {}).values())

    def is_optimizer(self, value: object) -> bool:
        return issubclass(type(value), paddle.optimizer.Optimizer)

    def unsaved_optimizers_in(self, optimizer: Optimizer) -> list[Optimizer]:
        return list(filter(self.is_optimizer, vars(optimizer).values()))

    def is_enabled_scaler(self, value: Any) -> bool:
        return isinstance(value, paddle.amp.AmpScaler) and bool(value.is_enable())

    def reset_scaler(self, scaler: Any) -> None:
        getattr(scaler, "_optimizer_states", {}).clear()

    def stateful(self, owner: Any) -> Stateful:
        if isinstance(owner, paddle.nn.Layer):
            return Stateful(owner.state_dict, lambda values: self._load_layer(owner, values))
        plain = paddle.optimizer.Optimizer
        if isinstance(owner, plain) and type(owner).state_dict is plain.state_dict:
            return Stateful(lambda: self._describe(owner), lambda values: self._load(owner, values))
        return super().stateful(owner)

    def _load_layer(self, layer: Model, values: dict[str, Tensor]) -> None:
        """Compares types and shapes first, because set_state_dict() only warns of a mismatch."""
        own = layer.state_dict()
        for name in own.keys() | values.keys():
            mine, theirs = (
                f"{self.dtype_of(side[name])} {list(side[name].shape)}"
                if name in side
                else "absent"
                for side in (own, values)
            )
            if mine != theirs:
                raise ValueError(f"{name} is {mine} here, but {theirs} there")
        layer.set_state_dict(values)

    # An optimizer's own state_dict() names things by the order in which the process has made
    # them, and cannot be loaded while some parameter has had no gradient. So these go by position.

    def _describe(self, optimizer: Optimizer) -> dict[str, Any]:
        if optimizer._accumulators_holder:
            raise TypeError(
                "the optimizer holds a state that it has not used yet; make the job with a new "
                "optimizer, since Paceline resumes it by itself"
            )
        parameters: dict[int, dict[str, Tensor]] = {}
        for number, parameter in enumerate(self.optimized(optimizer)):
            master = optimizer._master_weights.get(parameter.name)
            name = parameter.name if master is None else master.name
            kinds = sorted(optimizer._accumulators.items())
            own = {kind: tensors[name] for kind, tensors in kinds if name in tensors}
            parameters[number] = own if master is None else own | {"master": master}
        return {"state": parameters, "learning_rate": self.settings_of(optimizer).get()}

    def _load(self, optimizer: Optimizer, values: dict[str, Any]) -> None:
        old = self._describe(optimizer)["state"]
        if len(old) != len(values["state"]):
            raise ValueError(f"it has {len(values['state'])} parameters, not {len(old)}")
        optimizer._accumulators.clear()
        optimizer._master_weights.clear()
        optimizer._already_create_accumulator.clear()
        for number, parameter in enumerate(self.optimized(optimizer)):
            tensors = values["state"][number]
            # Fused updates keep lists of these tensors.
            for kind in tensors.keys() & old[number].keys():
                self.assign(old[number][kind], tensors[kind])
                tensors[kind] = old[number][kind]
            name = parameter.name
            if (master := tensors.pop("master", None)) is not None:
                optimizer._master_weights[name] = master
                name = master.name
            for kind, tensor in tensors.items():
                optimizer._accumulators[kind][name] = tensor
        # The script may have gained or lost a scheduler since the job began.
        if isinstance(values["learning_rate"], dict) == bool(self.inner_scheduler(optimizer)):
            self.settings_of(optimizer).set(values["learning_rate"])

    def is_loader(self, data: object) -> bool:
        return isinstance(data, paddle.io.DataLoader)

    def collate_of(self, loader: Any) -> Callable[[Any], Any]:
        collate = loader.collate_fn or default_collate_fn
        return lambda samples: _to_tensors(collate(samples))

    def is_iterable_dataset(self, data: object) -> bool:
        return isinstance(data, paddle.io.IterableDataset)

    def collate(self, samples: list[Any]) -> Any:
        return _to_tensors(default_collate_fn(samples))

    def draw(self) -> int:
        return int(paddle.randint(0, 2**31 - 1, [1]).item())

    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def generator(self) -> Stateful:
        devices = ["cpu"] if self.gpu is None else ["cpu", f"gpu:{self.gpu}"]

        def load(states: list[Any]) -> None:
            for device, state in zip(devices, states, strict=False):
                paddle.set_rng_state(state, device)

        return Stateful(lambda: [paddle.get_rng_state(device) for device in devices], load)

    def enter_child(self) -> None:
        self.gpu = None
        paddle.set_device("cpu")
        core.set_num_threads(1)

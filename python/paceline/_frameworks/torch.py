"""The framework interface for PyTorch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from paceline._frameworks.base import (
    Buffer,
    Framework,
    GradientWrapper,
    Model,
    Optimizer,
    Stateful,
    Tensor,
)

# torch.compile puts this into the name of everything below a module that it wraps.
_COMPILED = "_orig_mod."


def _plain(name: str) -> str:
    return name.replace(_COMPILED, "")


def _device(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


def _module_state(module: nn.Module) -> Stateful:
    def get() -> dict[str, Any]:
        return {_plain(name): value for name, value in module.state_dict().items()}

    def load(values: dict[str, Any]) -> None:
        # This dict also carries the versions of the modules' formats.
        loaded = module.state_dict()
        names = {_plain(name): name for name in loaded}
        loaded.clear()
        loaded.update({names.get(name, name): value for name, value in values.items()})
        module.load_state_dict(loaded)

    return Stateful(get, load)


def _like(parameter: Tensor, value: Tensor) -> Tensor:
    """Gives the value the parameter's memory layout, which fused optimizers rely on."""
    if parameter.is_contiguous() or value.is_sparse or value.shape != parameter.shape:
        return value
    return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def _optimizer_state(optimizer: Optimizer) -> Stateful:
    def load(values: dict[str, Any]) -> None:
        optimizer.load_state_dict(values)
        # Loading casts every tensor to its parameter's type, which changes the bits from then on.
        for saved, group in zip(values["param_groups"], optimizer.param_groups, strict=True):
            for number, parameter in zip(saved["params"], group["params"], strict=True):
                for name, value in values["state"].get(number, {}).items():
                    state = optimizer.state[parameter]
                    if torch.is_tensor(value) and name in state:
                        place = getattr(state[name], "device", value.device)
                        state[name] = _like(parameter, value.to(place))

    is_standard = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
    return Stateful(optimizer.state_dict, load if is_standard else optimizer.load_state_dict)


class Torch(Framework):
    zero_grad_names = ("zero_grad",)
    hooks_may_raise = True
    load_names = ("load_state_dict",)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def is_plain_tensor(self, value: Any) -> bool:
        return type(value) is torch.Tensor and not value.requires_grad

    def gpu_of(self, tensor: Tensor) -> int | None:
        return int(tensor.get_device()) if tensor.is_cuda else None

    def is_on_host(self, tensor: Tensor) -> bool:
        return bool(tensor.is_cpu)

    def device_name(self, tensor: Tensor) -> str:
        return str(tensor.device)

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_cpu else tensor.detach().cpu()

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.gpu).cuda_stream)

    def bytes_of(self, tensors: list[Tensor], most: int | None = None) -> list[bytes]:
        if not tensors or any(each.is_cpu for each in tensors):
            return super().bytes_of(tensors, most)
        return self.bytes_in_one_copy(tensors, most)

    def bytes_in_one_copy(self, tensors: list[Tensor], most: int | None) -> list[bytes]:
        """Joins the tensors first, because each copy from a GPU synchronizes with it."""
        flat = (each.detach().contiguous().view(-1) for each in tensors)
        # A lone element counts as contiguous whatever its stride, which a view of bytes refuses.
        pieces = [each.as_strided(each.shape, (1,)).view(torch.uint8)[:most] for each in flat]
        (whole,) = super().bytes_of([torch.cat(pieces)])
        ends = itertools.accumulate(map(len, pieces), initial=0)
        return [whole[begin:end] for begin, end in itertools.pairwise(ends)]

    def problem_with(self, tensor: Tensor) -> str | None:
        # A subclass with its own dispatch, such as a DTensor, has no memory of its own.
        is_special = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_special or tensor.layout != torch.strided or tensor.is_nested:
            return f"is a {type(tensor).__name__} of layout {tensor.layout}; use a plain tensor"
        return super().problem_with(tensor)

    def empty(self, dtype: str, shape: tuple[int, ...], gpu: int | None = None) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=_device(gpu))

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        tensor.detach().copy_(value.detach())

    def decompose(self, tensor: Tensor) -> dict[str, Any] | None:
        if not tensor.is_sparse:
            return None
        return {
            "indices": tensor._indices(),
            "values": tensor._values(),
            "size": tuple(tensor.shape),
            "is_coalesced": tensor.is_coalesced(),
        }

    def compose(self, parts: dict[str, Any]) -> Tensor:
        return torch.sparse_coo_tensor(**parts, check_invariants=True)

    def take_gradient(self, parameter: Tensor) -> Tensor | None:
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
        return gradient

    def set_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        parameter.grad = _like(parameter, gradient)

    def is_sparse(self, gradient: Tensor) -> bool:
        return bool(gradient.is_sparse)

    def is_finite(self, gradient: Tensor) -> bool:
        return bool((gradient._values() if gradient.is_sparse else gradient).isfinite().all())

    def rows_of(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        if not gradient.is_sparse or gradient.sparse_dim() != 1:
            gradient = gradient.to_dense().to_sparse(1)
        return gradient._indices()[0], gradient._values()

    def from_rows(self, parameter: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(
            rows[None], values, parameter.shape, is_coalesced=True, check_invariants=False
        )

    def to_dense(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return gradient.to_dense()

    def requires_grad(self, parameter: Tensor) -> bool:
        return bool(parameter.requires_grad)

    def on_backward(self, parameter: Tensor, hook: Callable[[], None]) -> None:
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _: hook())

    def after_hooks(self, parameter: Tensor, hook: Callable[[], None]) -> object:
        # The hooks of this node follow those of the tensor.
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        node.register_hook(lambda *_: hook())
        return node

    def unwrap(self, model: object) -> Model:
        model = getattr(model, "_orig_mod", model)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; give a torch.nn.Module")
        wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel, GradientWrapper)
        for module in model.modules():
            if isinstance(module, wrappers):
                raise TypeError(
                    f"the model is wrapped in {type(module).__name__}, which would combine the "
                    "gradients a second time; remove the wrapper"
                )
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name} has no shape yet; run one forward pass before the job")
        return model

    def is_module(self, value: object) -> bool:
        return isinstance(value, nn.Module)

    def modules(self, model: Model) -> Iterator[Model]:
        yield from model.modules()

    def parameters(self, model: Model) -> Iterator[tuple[str, Tensor]]:
        return ((_plain(name), tensor) for name, tensor in model.named_parameters())

    def buffers(self, model: Model) -> Iterator[Buffer]:
        saved = model.state_dict().keys()
        for path, module in model.named_modules():
            for attribute, _ in module.named_buffers(recurse=False):
                name = f"{path}.{attribute}".lstrip(".")
                if name in saved:
                    yield Buffer(_plain(name), module, attribute)

    def has_sparse_gradients(self, module: Model) -> bool:
        return isinstance(module, nn.Embedding | nn.EmbeddingBag) and bool(module.sparse)

    def optimized(self, optimizer: Optimizer) -> Iterator[Tensor]:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer is a {type(optimizer).__name__}; give one of torch.optim")
        return (parameter for group in optimizer.param_groups for parameter in group["params"])

    def learning_rate(self, optimizer: Optimizer) -> float:
        rate = optimizer.param_groups[0].get("lr")
        return float("nan" if rate is None else rate)

    def around_step(
        self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        optimizer.register_step_pre_hook(lambda *_: before())
        optimizer.register_step_post_hook(lambda *_: after())

    def inner_scheduler(self, optimizer: Optimizer) -> None:
        return None

    def has_outer_scheduler(self, optimizer: Optimizer) -> bool:
        return any("initial_lr" in group for group in optimizer.param_groups)

    def settings_of(self, optimizer: Optimizer) -> Stateful:
        def get() -> list[dict[str, Any]]:
            groups = optimizer.param_groups
            return [{k: v for k, v in g.items() if k != "params"} for g in groups]

        def load(groups: list[dict[str, Any]]) -> None:
            for group, settings in zip(optimizer.param_groups, groups, strict=False):
                group.update(settings)

        return Stateful(get, load)

    def reset_scaler(self, scaler: Any) -> None:
        # A follower has scaled no loss, and a step that comes again has been unscaled before.
        on_cpu = getattr(scaler, "_device", None) == "cpu"
        scaler.scale(torch.zeros((), device=_device(None if on_cpu else self.gpu)))
        getattr(scaler, "_per_optimizer_states", {}).clear()

    def stateful(self, owner: Any) -> Stateful:
        if isinstance(owner, nn.Module):
            return _module_state(owner)
        if isinstance(owner, torch.optim.Optimizer):
            return _optimizer_state(owner)
        return super().stateful(owner)

    def is_loader(self, data: object) -> bool:
        return isinstance(data, DataLoader)

    def is_iterable_dataset(self, data: object) -> bool:
        return isinstance(data, IterableDataset)

    def collate(self, samples: list[Any]) -> Any:
        return default_collate(samples)

    def seed(self, seed: int) -> None:
        # torch.manual_seed() takes far longer, since it also notes the seed for every backend.
        for generator in self._generators():
            generator.manual_seed(seed)

    def _generators(self) -> list[torch.Generator]:
        on_gpu = [] if self.gpu is None else [torch.cuda.default_generators[self.gpu]]
        return [torch.default_generator, *on_gpu]

    def generator(self) -> Stateful:
        def load(states: list[Tensor]) -> None:
            for generator, state in zip(self._generators(), states, strict=False):
                generator.set_state(state)

        return Stateful(lambda: [each.get_state() for each in self._generators()], load)

    def enter_child(self) -> None:
        self.gpu = None
        torch.set_num_threads(1)

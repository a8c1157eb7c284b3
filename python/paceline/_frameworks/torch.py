"""The framework interface for PyTorch."""

import contextlib
import ctypes
import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset, default_collate

from paceline._frameworks import torch_layers
from paceline._frameworks.base import (
    Buffer,
    GradientWrapper,
    Model,
    Optimizer,
    Stateful,
    Tensor,
)
from paceline._frameworks.hooks import hook_method
from paceline._frameworks.torch_state import in_layout_of, module_state, optimizer_state, plain_name
from paceline._frameworks.torch_tables import TorchTables, device_named


class Torch(TorchTables):
    module_class = nn.Module
    data_module = torch.utils.data
    zero_grad_names = ("zero_grad",)
    hooks_may_raise = True
    has_outer_schedulers = True
    load_names = ("load_state_dict",)
    overwrite_names = ("load_state_dict",)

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

    def record_stream(self, tensors: list[Tensor]) -> None:
        stream = torch.cuda.current_stream(self.gpu)
        for tensor in tensors:
            if tensor.is_cuda:
                tensor.record_stream(stream)

    def mark_stream(self) -> Callable[[], bool]:
        if self.gpu is None:
            return super().mark_stream()
        return cast(Callable[[], bool], torch.cuda.current_stream(self.gpu).record_event().query)

    def pin(self, memory: mmap.mmap) -> None:
        if self.gpu is None:
            return
        runtime, pid = torch.cuda.cudart(), os.getpid()
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if int(runtime.cudaHostRegister(address, len(memory), 0)) != 0:
            # The runtime keeps the error for its next launch, so this one takes it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device_named(self.gpu))
            return
        unpin = weakref.finalize(
            memory, lambda: os.getpid() == pid and runtime.cudaHostUnregister(address)
        )
        unpin.atexit = False

    @contextlib.contextmanager
    def during_backward(self, parameters: list[Tensor], hook: Callable[[], None]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for each in parameters:
                if each.requires_grad:
                    hooks.enter_context(each.register_post_accumulate_grad_hook(lambda _: hook()))
            yield

    def row_major(self, tensor: Tensor) -> Tensor:
        # The memory of a lazily conjugated or negated tensor holds other values than it shows.
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        return super().row_major(tensor)

    def bytes_of(self, tensors: list[Tensor], most: int | None = None) -> list[bytes]:
        if not (on_gpu := [each for each in tensors if not each.is_cpu]):
            return super().bytes_of(tensors, most)
        from_gpu = iter(self.bytes_in_one_copy(on_gpu, most))
        from_host = iter(super().bytes_of([each for each in tensors if each.is_cpu], most))
        return [next(from_host if each.is_cpu else from_gpu) for each in tensors]

    def bytes_in_one_copy(self, tensors: list[Tensor], most: int | None) -> list[bytes]:
        """Joins the tensors first, because each copy from a GPU synchronizes with it."""
        flat = (each.detach().contiguous().view(-1) for each in tensors)
        # A lone element counts as contiguous whatever its stride, which a view of bytes refuses.
        pieces = [each.as_strided(each.shape, (1,)).view(torch.uint8)[:most] for each in flat]
        (whole,) = super().bytes_of([torch.cat(pieces)])
        ends = itertools.accumulate(map(len, pieces), initial=0)
        return [whole[begin:end] for begin, end in itertools.pairwise(ends)]

    def problem_with(self, tensor: Tensor) -> str | None:
        if type(tensor).__name__ == "DTensor":
            return (
                "is a DTensor, but each worker of a job holds the whole model; for FSDP or tensor "
                "parallelism, use torch.distributed with a process group (see docs/groups.md)"
            )
        # A subclass with its own dispatch has no memory of its own.
        is_special = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_special or tensor.layout != torch.strided or tensor.is_nested:
            return f"is a {type(tensor).__name__} of layout {tensor.layout}; use a plain tensor"
        return super().problem_with(tensor)

    def owns_memory(self, tensor: Tensor) -> bool:
        return bool(tensor.untyped_storage().resizable())

    def has_values(self, tensor: Tensor) -> bool:
        return not nn.parameter.is_lazy(tensor)

    def empty(self, dtype: str, shape: tuple[int, ...], gpu: int | None = None) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device_named(gpu))

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    def assign(self, tensor: Tensor, value: Tensor) -> None:
        tensor.detach().copy_(value.detach())

    def to_numpy(self, tensor: Tensor, dtype: str) -> Any:
        return tensor.detach().to("cpu", getattr(torch, dtype)).to_dense().numpy()

    def to_double(self, tensor: Tensor) -> Tensor:
        return tensor.detach().double()

    def from_numpy(self, array: Any, dtype: str) -> Tensor:
        return torch.from_numpy(array).to(getattr(torch, dtype))

    def versions_of(self, tensors: list[Tensor]) -> list[int]:
        try:
            return [each._version for each in tensors]
        except RuntimeError:
            # A tensor that was made in inference mode has none, and cannot be changed outside it.
            return [0 if each.is_inference() else each._version for each in tensors]

    def name_of_constant(self, value: object) -> str | None:
        # A GPU's number differs from worker to worker.
        if isinstance(value, torch.device):
            return str(value.type)
        return str(value) if isinstance(value, torch.dtype) else None

    def constant_named(self, name: str) -> object:
        if isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
            return dtype
        return torch.device(name, self.gpu if name == "cuda" else None)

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

    def records_gradients(self) -> bool:
        return bool(torch.is_grad_enabled())

    def gradient_of(self, parameter: Tensor) -> Tensor | None:
        return parameter.grad

    def take_gradient(self, parameter: Tensor) -> Tensor | None:
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
        return gradient

    def set_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        parameter.grad = in_layout_of(parameter, gradient)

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

    def which_require_grad(self, parameters: list[Tensor]) -> list[bool]:
        return [each.requires_grad for each in parameters]

    def set_requires_grad(self, parameter: Tensor, wanted: bool) -> None:
        parameter.requires_grad = wanted

    def leaves_zeros(self, arguments: tuple[Any, ...]) -> bool:
        return bool(arguments) and not arguments[0]

    def leaves_of(self, loss: Tensor) -> list[Tensor]:
        seen, pending = {None}, [loss.grad_fn]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [each for each, _ in node.next_functions]
        return [leaf for node in seen if torch.is_tensor(leaf := getattr(node, "variable", None))]

    def on_backward(self, parameter: Tensor, hook: Callable[[], None]) -> None:
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _: hook())

    def note_backward(self, parameter: Tensor, note: Callable[[object], None]) -> None:
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(note)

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

    def named_modules(self, model: Model) -> Iterator[tuple[str, Model]]:
        for name, module in model.named_modules():
            if "_orig_mod" not in module._modules:
                yield plain_name(f"{name}.").rstrip("."), module

    def parameters(self, model: Model) -> Iterator[tuple[str, Tensor]]:
        return ((plain_name(name), tensor) for name, tensor in model.named_parameters())

    def buffers(self, model: Model) -> Iterator[Buffer]:
        saved = model.state_dict().keys()
        for path, module in model.named_modules():
            empty = [
                n for n in module._non_persistent_buffers_set if module._buffers.get(n, 0) is None
            ]
            for attribute in (*dict(module.named_buffers(recurse=False)), *sorted(empty)):
                name = f"{path}.{attribute}".lstrip(".")
                yield Buffer(plain_name(name), module, attribute, name in saved)

    def members(self, module: Model) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return module._parameters, module._buffers, module._modules

    def rule_for(self, buffer: Buffer) -> str | None:
        return torch_layers.rule_for(buffer)

    def problem_with_layer(self, module: Model, has_one_slot: bool) -> str | None:
        return torch_layers.problem_with(module, has_one_slot)

    def has_sparse_gradients(self, module: Model) -> bool:
        return isinstance(module, nn.Embedding | nn.EmbeddingBag) and bool(module.sparse)

    def optimized(self, optimizer: Optimizer) -> Iterator[Tensor]:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer is a {type(optimizer).__name__}; give one of torch.optim")
        return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)

    def learning_rate(self, optimizer: Optimizer) -> float:
        rate = optimizer.param_groups[0].get("lr")
        return float("nan" if rate is None else rate)

    def around_step(
        self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
            # A wrapper such as Lookahead may never have run Optimizer.__init__().
            hook_method(optimizer, "step", lambda *_: before(), lambda _: after())
            return
        optimizer.register_step_pre_hook(lambda *_: before())
        optimizer.register_step_post_hook(lambda *_: after())

    def before_any_step(self, hook: Callable[[Optimizer], None]) -> Callable[[], object]:
        handle = register_optimizer_step_pre_hook(lambda optimizer, *_: hook(optimizer))
        remove: Callable[[], object] = handle.remove
        return remove

    def hyperparameters(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        lists = ("params", "param_names")
        return [{k: v for k, v in g.items() if k not in lists} for g in optimizer.param_groups]

    def set_hyperparameter(self, optimizer: Optimizer, group: int, name: str, value: Any) -> None:
        optimizer.param_groups[group][name] = value

    def inner_scheduler(self, optimizer: Optimizer) -> None:
        return None

    def settings_of(self, optimizer: Optimizer) -> Stateful:
        def load(groups: list[dict[str, Any]]) -> None:
            for group, settings in zip(optimizer.param_groups, groups, strict=False):
                group.update(settings)

        return Stateful(lambda: self.hyperparameters(optimizer), load)

    def state_tables(self, optimizer: Optimizer) -> Iterable[dict[Any, Any]]:
        return (each for each in getattr(optimizer, "state", {}).values() if type(each) is dict)

    def is_optimizer(self, value: object) -> bool:
        return issubclass(type(value), torch.optim.Optimizer)

    def unsaved_optimizers_in(self, optimizer: Optimizer) -> list[Optimizer]:
        if type(optimizer).state_dict is not torch.optim.Optimizer.state_dict:
            return []
        inner = filter(self.is_optimizer, vars(optimizer).values())
        return [each for each in inner if each.state is not optimizer.state]

    def is_enabled_scaler(self, value: Any) -> bool:
        return isinstance(value, torch.amp.GradScaler) and bool(value.is_enabled())

    def reset_scaler(self, scaler: Any) -> None:
        # A follower has scaled no loss, and a step that comes again has been unscaled before.
        on_cpu = getattr(scaler, "_device", None) == "cpu"
        scaler.scale(torch.zeros((), device=device_named(None if on_cpu else self.gpu)))
        getattr(scaler, "_per_optimizer_states", {}).clear()

    def stateful(self, owner: Any) -> Stateful:
        if isinstance(owner, nn.Module):
            return module_state(owner)
        if isinstance(owner, torch.optim.Optimizer):
            return optimizer_state(owner)
        return super().stateful(owner)

    def is_loader(self, data: object) -> bool:
        return isinstance(data, DataLoader)

    def collate_of(self, loader: Any) -> Callable[[Any], Any]:
        collate: Callable[[Any], Any] = loader.collate_fn
        return collate

    def is_iterable_dataset(self, data: object) -> bool:
        return isinstance(data, IterableDataset)

    def collate(self, samples: list[Any]) -> Any:
        return default_collate(samples)

    def draw(self) -> int:
        return int(torch.randint(2**31, (), device="cpu"))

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

    def state_of_generator(self, value: object) -> str | None:
        if type(value) is torch.Generator and value not in self._generators():
            return repr(value.get_state().numpy().tobytes())
        return super().state_of_generator(value)

    def enter_child(self) -> None:
        self.gpu = None
        torch.set_num_threads(1)

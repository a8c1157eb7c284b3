"""The part of the interface for PyTorch that handles all of a model's tensors in every step.

A loop in Python over hundreds of tensors would take a millisecond, so these loop in C, with map().
"""

import itertools
import math
import operator
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from paceline._frameworks.base import Form, Framework, Tensor

_GRAD, _REQUIRES_GRAD = map(operator.attrgetter, ("grad", "requires_grad"))


def device_named(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


def _strides(form: Form) -> tuple[int, ...]:
    return form.strides or torch.empty(form.shape, device="meta").stride()


def _set_all(parameters: list[Tensor], gradients: Any) -> None:
    deque(map(setattr, parameters, itertools.repeat("grad"), gradients), 0)


class TorchTables(Framework):
    has_views = True

    def form_of(self, tensor: Tensor) -> Form:
        """Autograd gives a gradient its parameter's strides, unless those leave gaps."""
        form = super().form_of(tensor)
        if tensor.layout != torch.strided or tensor.numel() == 0:
            return form
        strides = torch.empty_like(tensor, device="meta").stride()
        return form if strides == _strides(form) else form._replace(strides=strides)

    def empty_of(self, forms: list[Form]) -> list[Tensor]:
        def empty(form: Form) -> Tensor:
            if form.strides is None:
                return self.empty(form.dtype, form.shape, form.gpu)
            flat = self.empty(form.dtype, (math.prod(form.shape),), form.gpu)
            return flat.set_(flat.untyped_storage(), 0, form.shape, form.strides)

        return list(map(empty, forms))

    def addresses_of(self, tensors: list[Tensor]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, tensors))

    def in_order_of(self, form: Form, tensor: Tensor) -> Tensor:
        if form.strides is None:
            return self.row_major(tensor)
        steps = zip(form.shape, form.strides, tensor.stride(), strict=True)
        is_lazy = tensor.is_conj() or tensor.is_neg()
        if not is_lazy and all(size == 1 or wanted == own for size, wanted, own in steps):
            return tensor
        return tensor.new_empty_strided(form.shape, form.strides).copy_(tensor.detach())

    def check_for(self, forms: list[Form]) -> Callable[[list[Tensor]], bool]:
        if any(each.dtype.startswith("complex") for each in forms):
            return super().check_for(forms)
        read = operator.attrgetter("nbytes", "dtype", "is_cpu" if self.gpu is None else "device")
        wanted = []
        for form in forms:
            dtype = getattr(torch, form.dtype)
            place = True if self.gpu is None else torch.device(device_named(form.gpu))
            wanted.append((math.prod(form.shape) * dtype.itemsize, dtype, place))
        # A dimension of 1 may have any stride, so row-major tensors are asked whether they are.
        is_plain = [
            torch.empty_strided(e.shape, _strides(e), device="meta").is_contiguous() for e in forms
        ]
        is_strided = [not each for each in is_plain]
        strides = [each.strides for each in itertools.compress(forms, is_strided)]

        # A lazily negated tensor is the imaginary part of another, and so has gaps.
        is_single = [math.prod(each.shape) == 1 for each in forms]

        def check(tensors: list[Tensor]) -> bool:
            try:
                return (
                    list(map(read, tensors)) == wanted
                    and all(map(torch.Tensor.is_contiguous, itertools.compress(tensors, is_plain)))
                    and list(map(torch.Tensor.stride, itertools.compress(tensors, is_strided)))
                    == strides
                    and not any(map(torch.Tensor.is_neg, itertools.compress(tensors, is_single)))
                )
            except RuntimeError:
                # A sparse tensor has neither bytes nor strides.
                return False

        return check

    def views_of(self, memory: Any, offsets: list[int], forms: list[Form]) -> list[Tensor]:
        """Each has a storage of its own, so that to save or copy one does not take the others."""

        def view(offset: int, form: Form) -> Tensor:
            dtype, count = getattr(torch, form.dtype), math.prod(form.shape)
            if count == 0:
                return torch.empty(form.shape, dtype=dtype, device="cpu")
            flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
            return flat.new_empty(0).set_(flat.untyped_storage(), 0, form.shape, _strides(form))

        with torch.inference_mode(False):
            return list(map(view, offsets, forms))

    def count_uses(self, tensors: list[Tensor]) -> Callable[[], object]:
        storages = [each.untyped_storage() for each in tensors]
        handles = [each._cdata for each in storages]
        is_plain = all(each.is_contiguous() for each in tensors)
        order_of = torch.Tensor.is_contiguous if is_plain else torch.Tensor.stride
        return lambda: (
            sum(map(sys.getrefcount, tensors)),
            sum(map(sys.getrefcount, storages)),
            sum(map(torch.Tensor._use_count, tensors)),
            list(map(torch._C._storage_Use_Count, handles)),
            list(map(order_of, tensors)),
            # share_memory() moves a tensor, and arithmetic on it may attach a graph.
            self.addresses_of(tensors),
            any(map(_REQUIRES_GRAD, tensors)),
        )

    def gradients_of(self, parameters: list[Tensor]) -> list[Tensor | None]:
        return list(map(_GRAD, parameters))

    def take_gradients(self, parameters: list[Tensor]) -> list[Tensor | None]:
        gradients = list(map(_GRAD, parameters))
        if any(map(operator.is_not, gradients, itertools.repeat(None))):
            _set_all(parameters, itertools.repeat(None))
        return gradients

    def set_gradients(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        _set_all(parameters, gradients)

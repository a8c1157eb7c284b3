"""Hands PyTorch's tensors to a group's operations, and copies the results back into them."""

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from paceline._binding import dtypes
from paceline._binding.abi import Op
from paceline._binding.group import Group
from paceline._binding.library import uint64_array
from paceline._c10d.work import PendingOp

_DTYPES = {
    getattr(torch, name): code for name, code in dtypes.CODES.items() if hasattr(torch, name)
}
_COMPONENT_TYPES = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
_OPS = {
    "SUM": Op.SUM,
    "AVG": Op.MEAN,
    "MIN": Op.MIN,
    "MAX": Op.MAX,
    "PRODUCT": Op.PRODUCT,
    "BAND": Op.AND,
    "BOR": Op.OR,
    "BXOR": Op.XOR,
}
_COMPLEX_OPS = (Op.SUM, Op.MEAN)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _plain(tensor: Tensor) -> Tensor:
    if _is_plain(tensor):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


class Transfer:
    """The tensors of one operation, which have the type and the device of `like`."""

    def __init__(self, group: Group, pending: PendingOp, like: Tensor) -> None:
        self._group, self._pending, self._like = group, pending, like
        self._inputs: list[Tensor] = []
        self._validate(like)
        if like.is_cuda:
            pending.stream = torch.cuda.current_stream(like.device)
        # The library can move a type that it does not know as bytes.
        self._is_known = like.dtype in _DTYPES or like.dtype in _COMPONENT_TYPES
        self.dtype = _DTYPES.get(_COMPONENT_TYPES.get(like.dtype, like.dtype), _DTYPES[torch.uint8])
        self._parts = like.element_size() // dtypes.ITEM_SIZES[dtypes.NAMES[self.dtype]]

    def _check(self, tensor: Tensor) -> None:
        if tensor is not self._like:
            self._validate(tensor)

    def _validate(self, tensor: Tensor) -> None:
        like, name = self._like, self._pending.name
        has_memory = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not has_memory or tensor.layout != torch.strided or not (like.is_cpu or like.is_cuda):
            raise ValueError(
                f"{name} got a {type(tensor).__name__} of layout {tensor.layout} on "
                f"{tensor.device}; give it a plain, dense tensor on the CPU or a GPU"
            )
        if (tensor.dtype, tensor.device) != (like.dtype, like.device):
            raise ValueError(
                f"{name} got {tensor.dtype} on {tensor.device} beside {like.dtype} on "
                f"{like.device}; give its tensors one type and one device"
            )

    def require(self, what: str, found: int, wanted: int) -> None:
        if found != wanted:
            raise ValueError(
                f"{self._pending.name} among {self._group.size} ranks needs {wanted} {what}, "
                f"but got {found}"
            )

    def require_blocks(self, tensors: Sequence[Tensor], block: Tensor) -> None:
        self.require("tensors in its list", len(tensors), self._group.size)
        for tensor in tensors:
            self.require("elements in each tensor", tensor.numel(), block.numel())

    def count(self, tensor: Tensor) -> int:
        return int(tensor.numel() * self._parts)

    def counts(self, elements: Sequence[int]) -> "ctypes.Array[ctypes.c_uint64]":
        return uint64_array(tuple(each * self._parts for each in elements))

    def op(self, options: Any) -> int:
        wanted = getattr(options, "reduceOp", options)
        for name, op in _OPS.items():
            fits = self._is_known and (op in _COMPLEX_OPS or not self._like.is_complex())
            if fits and (wanted is None or wanted == getattr(ReduceOp, name)):
                return op
        raise ValueError(
            f"{self._pending.name} cannot reduce {self._like.dtype} by "
            f"{getattr(wanted, 'op', wanted)}; use real numbers, and one of {', '.join(_OPS)}"
        )

    def source(self, *tensors: Tensor) -> int:
        """Returns an address at which the tensors' elements lie one after another."""
        for tensor in tensors:
            self._check(tensor)
        if len(tensors) == 1:
            self._inputs.append(_plain(tensors[0]))
        else:
            self._inputs.append(torch.cat([each.detach().reshape(-1) for each in tensors]))
        return int(self._inputs[-1].data_ptr())

    def scratch(self, elements: int) -> Tensor:
        self._pending.outputs.append(self._like.new_empty(elements))
        return self._pending.outputs[-1]

    def copy_later(self, tensor: Tensor, flat: Tensor) -> None:
        self._check(tensor)
        self._pending.outputs.append(tensor)
        # As with Gloo, autograd does not count this as a change.
        self._pending.finalizers.append(lambda: tensor.data.copy_(flat.view(tensor.shape)))

    def target(self, *tensors: Tensor) -> int:
        """Returns an address for the library to write, whose elements end up in the tensors."""
        if len(tensors) == 1 and _is_plain(tensors[0]):
            self._check(tensors[0])
            # The script may give the tensor itself other memory meanwhile.
            self._pending.outputs.append(tensors[0].detach())
            return int(tensors[0].data_ptr())
        sizes = [tensor.numel() for tensor in tensors]
        flat = self.scratch(sum(sizes))
        for tensor, piece in zip(tensors, flat.split(sizes), strict=True):
            self.copy_later(tensor, piece)
        return int(flat.data_ptr())

    def start(self, function: Callable[..., int], *arguments: Any) -> None:
        stream = self._pending.stream if self._like.is_cuda else None
        place = None if stream is None else (self._like.get_device(), stream.cuda_stream)
        deadline = time.monotonic() + self._pending.timeout
        self._pending.tasks.append(self._group.start(function, arguments, place, deadline))

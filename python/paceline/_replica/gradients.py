"""Moves gradients into a slot's contribution, and out of a step's result."""

import ctypes
from collections.abc import Container
from typing import Any, NamedTuple

from paceline._binding import abi, dtypes
from paceline._binding.abi import Role
from paceline._binding.handle import Handle
from paceline._errors import Refusal
from paceline._frameworks.base import Framework, Model, Tensor

# The step takes the maximum over its slots, so a gradient is sparse only if it was in all of them.
_UNTOUCHED, _SPARSE, _DENSE = range(3)
_FINGERPRINT_TENSORS, _FINGERPRINT_BYTES = 8, 4096
_ROW_NUMBERS = ctypes.POINTER(ctypes.c_uint64)


class Parameter(NamedTuple):
    name: str
    tensor: Tensor
    dtype: str
    shape: tuple[int, ...]
    by_rows: bool
    segment: int


def _sparse_only(model: Model, framework: Framework) -> set[int]:
    """A table that is tied to a dense layer gets dense gradients."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in framework.modules(model):
        own = {id(tensor) for name, tensor in framework.parameters(module) if "." not in name}
        (sparse if framework.has_sparse_gradients(module) else dense).update(own)
    return sparse - dense


class Gradients:
    def __init__(
        self, handle: Handle, framework: Framework, model: Model, trained: dict[str, Tensor]
    ) -> None:
        self._handle = handle
        self._framework = framework
        self.parameters: list[Parameter] = []
        sparse = _sparse_only(model, framework)
        for name, tensor in trained.items():
            dtype, shape = framework.dtype_of(tensor), tuple(tensor.shape)
            by_rows = id(tensor) in sparse
            role = Role.SPARSE_GRADIENT if by_rows else Role.GRADIENT
            part = dtypes.PARTS_OF_COMPLEX.get(dtype)
            form = (dtype, shape) if part is None else (part, (*shape, 2))
            segment = handle.add_segment(name, role, *form)
            self.parameters.append(Parameter(name, tensor, dtype, shape, by_rows, segment))
        known = self._by_identity = {id(each.tensor): each for each in self.parameters}
        self._frozen = [pair for pair in framework.parameters(model) if id(pair[1]) not in known]
        self._layouts = (ctypes.c_int8 * len(trained))()
        self._layouts_segment = handle.add_segment(
            "(sparse or dense)", Role.MAXIMUM, "int8", (len(trained),)
        )

    def clear(self) -> bool:
        """Returns whether any parameter had a gradient."""
        take = self._framework.take_gradient
        return sum(take(parameter.tensor) is not None for parameter in self.parameters) > 0

    def take(self) -> list[Tensor | None]:
        for name, tensor in self._frozen:
            if self._framework.take_gradient(tensor) is not None:
                raise Refusal(
                    f"{name} has a gradient, but was frozen and in no optimizer when the job was "
                    "made; give the optimizer every parameter that will be trained, from the start"
                )
        return [self._framework.take_gradient(parameter.tensor) for parameter in self.parameters]

    def add(self, gradients: list[Tensor | None], added: Container[int] = ()) -> None:
        """`added` has the numbers of those that `add_one` has been given in this slot."""
        for index, gradient in enumerate(gradients):
            if index in added:
                self._layouts[index] = _DENSE
            elif gradient is None:
                self._layouts[index] = _UNTOUCHED
            else:
                self._layouts[index] = self._add(self.parameters[index], gradient)
        self._handle.call(abi.pace_add, self._layouts_segment, self._layouts)

    def add_one(self, index: int, gradient: Tensor) -> None:
        self._add(self.parameters[index], gradient)

    def write(self, tensor: Tensor, gradient: Tensor) -> None:
        """Replaces the step's gradient, for the update that the library makes."""
        self._add(self._by_identity[id(tensor)], gradient, (abi.pace_write, abi.pace_write_rows))

    def _add(
        self,
        parameter: Parameter,
        gradient: Tensor,
        calls: tuple[Any, Any] = (abi.pace_add, abi.pace_add_rows),
    ) -> int:
        framework, (add_dense, add_rows) = self._framework, calls
        sparse = framework.is_sparse(gradient)
        if parameter.by_rows:
            rows, values = map(framework.row_major, framework.rows_of(gradient))
            count = rows.shape[0]
            self._check(parameter, values, (count, *parameter.shape[1:]))
            addresses = (rows.data_ptr(), values.data_ptr()) if count else (None, None)
            self._handle.call(add_rows, parameter.segment, count, *addresses)
        else:
            dense = framework.to_dense(parameter.tensor, gradient) if sparse else gradient
            dense = framework.row_major(dense)
            self._check(parameter, dense, parameter.shape)
            self._handle.call(add_dense, parameter.segment, dense.data_ptr())
        return _SPARSE if sparse else _DENSE

    def _check(self, parameter: Parameter, values: Tensor, shape: tuple[int, ...]) -> None:
        """The library reads as many bytes as the segment was said to have."""
        framework = self._framework
        if (
            tuple(values.shape) != shape
            or framework.dtype_of(values) != parameter.dtype
            or framework.device_problem(values)
        ):
            raise Refusal(
                f"the shape, type or device of {parameter.name} has changed since the job was "
                "made; convert the model before that"
            )

    def read_result(self) -> None:
        ctypes.memset(self._layouts, _UNTOUCHED, len(self._layouts))
        self._handle.call(abi.pace_read, self._layouts_segment, self._layouts, None)
        for parameter, layout in zip(self.parameters, self._layouts, strict=True):
            if layout != _UNTOUCHED:
                self._framework.set_gradient(parameter.tensor, self._read(parameter, layout))

    def _read(self, parameter: Parameter, layout: int) -> Tensor:
        framework, call, segment = self._framework, self._handle.call, parameter.segment
        gpu = framework.gpu_of(parameter.tensor)
        if parameter.by_rows and layout == _SPARSE:
            count = ctypes.c_size_t()
            call(abi.pace_read_rows, segment, 0, None, None, count)
            rows = framework.empty("int64", (count.value,), gpu)
            values = framework.empty(parameter.dtype, (count.value, *parameter.shape[1:]), gpu)
            if count.value > 0:
                numbers = ctypes.cast(rows.data_ptr(), _ROW_NUMBERS)
                call(abi.pace_read_rows, segment, count, numbers, values.data_ptr(), count)
            return framework.from_rows(parameter.tensor, rows, values)
        dense = framework.empty(parameter.dtype, parameter.shape, gpu)
        call(abi.pace_read, segment, dense.data_ptr(), None)
        if layout == _DENSE:
            return dense
        return framework.from_rows(parameter.tensor, *framework.rows_of(dense))

    def set_zeros(self) -> None:
        for parameter in self.parameters:
            if self._framework.requires_grad(parameter.tensor):
                zeros = self._framework.zeros_like(parameter.tensor)
                self._framework.set_gradient(parameter.tensor, zeros)

    def fingerprint(self) -> list[bytes]:
        """Samples enough weights to notice an update or a load, and is cheap in every step."""
        chosen = self.parameters[:: 1 + len(self.parameters) // _FINGERPRINT_TENSORS]
        tensors = [each.tensor for each in chosen if each.tensor.is_contiguous()]
        return self._framework.bytes_of(tensors, _FINGERPRINT_BYTES)

    def are_finite(self) -> bool:
        gradients = (parameter.tensor.grad for parameter in self.parameters)
        return all(self._framework.is_finite(each) for each in gradients if each is not None)

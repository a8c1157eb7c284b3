"""Tells the library where the values of a segment are, so that it can read and write them."""

import ctypes
from collections.abc import Callable
from typing import Any

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._errors import Refusal
from paceline._frameworks.base import Framework, Tensor
from paceline._frameworks.optimizers import zero_moment
from paceline._replica.buffer_rules import Combiner
from paceline._replica.replica import Replica


class BoundTensor:
    """Tells the library where one tensor is, and holds its moments while they are here."""

    def __init__(
        self, handle: Handle, framework: Framework, segment: int, find: Callable[[], Tensor]
    ) -> None:
        self.segment, self.find = segment, find
        self.group = abi.NO_GROUP
        self.moments: list[Any] = []
        self.updates = ctypes.c_int64()
        self._handle, self._framework = handle, framework
        self._form = self._form_of(find())
        self._staging: Tensor | None = None
        self._address: int | None = None

    def _form_of(self, tensor: Tensor) -> tuple[str, tuple[int, ...]]:
        return self._framework.dtype_of(tensor), tuple(tensor.shape)

    def clear_moments(self, count: int) -> None:
        self.moments = [zero_moment(*self._form) for _ in range(count)]
        self.updates.value = 0
        self._address = None

    def bind(self) -> None:
        """The library writes row-major memory, so any other tensor gets a staging copy."""
        tensor = self.find()
        self._staging = None if tensor.is_contiguous() else self._framework.row_major(tensor)
        if self._staging is not None:
            tensor = self._staging
        address = tensor.data_ptr() if 0 not in self._form[1] else 0
        if address == self._address:
            return
        if self._form_of(tensor) != self._form or self._framework.device_problem(tensor):
            raise Refusal(
                "the shape, type or device of a tensor has changed since the job was made; convert "
                "the model before that"
            )
        parameter = abi.Parameter(values=address, group=self.group)
        parameter.updates = ctypes.pointer(self.updates)
        for index, moment in enumerate(self.moments):
            parameter.moments[index] = moment.ctypes.data
        self._handle.call(abi.pace_parameter_set, self.segment, parameter)
        self._address = address

    def copy_back(self) -> None:
        if self._staging is not None:
            self._framework.assign(self.find(), self._staging)


class _BoundEncoded(BoundTensor):
    """A buffer whose segment has 64-bit values, whatever its own type."""

    def __init__(self, replica: Replica, combiner: Combiner, find: Callable[[], Tensor]) -> None:
        self._combiner, self._find_buffer = combiner, find
        self._encoded = replica.framework.empty(combiner.sent, tuple(find().shape))
        super().__init__(replica.handle, replica.framework, combiner.segment, lambda: self._encoded)

    def bind(self) -> None:
        values = self._combiner.to_sent(self._find_buffer()).reshape(tuple(self._encoded.shape))
        self._framework.assign(
            self._encoded, self._framework.from_numpy(values, self._combiner.sent)
        )
        super().bind()

    def copy_back(self) -> None:
        values = self._framework.to_numpy(self._encoded, self._combiner.sent).reshape(-1)
        self._framework.assign(self._find_buffer(), self._combiner.from_sent(values))


def bind_buffer(replica: Replica, combiner: Combiner, find: Callable[[], Tensor]) -> BoundTensor:
    if combiner.is_plain:
        return BoundTensor(replica.handle, replica.framework, combiner.segment, find)
    return _BoundEncoded(replica, combiner, find)


def bind_tensor(replica: Replica, segment: int, tensor: Tensor) -> BoundTensor:
    return BoundTensor(replica.handle, replica.framework, segment, lambda: tensor)

"""Where a module keeps a buffer."""

import math
import operator
from typing import Any

from paceline._errors import Refusal
from paceline._frameworks.base import Buffer, Framework, Tensor

_LARGE_ELEMENTS = 2**20


class Place:
    """The place of one buffer, whose tensor a forward pass may replace."""

    def __init__(self, framework: Framework, buffer: Buffer) -> None:
        self._framework = framework
        self.buffer = buffer
        tensor = getattr(buffer.owner, buffer.attribute)
        self._form = None if tensor is None else (tensor.shape, tensor.dtype)
        self.may_be_cache = not buffer.is_saved
        self.is_attribute = buffer.attribute in vars(buffer.owner)
        self.is_large = self.is_attribute and math.prod(tensor.shape) > _LARGE_ELEMENTS
        """A plain attribute may hold a whole dataset, which is not worth a copy."""
        self.is_cache = self._is_computed = False

    def find(self) -> Tensor | None:
        """An unsaved buffer whose shape has changed is a cache. It is None from then on."""
        tensor = getattr(self.buffer.owner, self.buffer.attribute, None)
        tensor = tensor if self._framework.is_tensor(tensor) else None
        if tensor is None or (tensor.shape, tensor.dtype) != self._form:
            if not self.may_be_cache:
                raise Refusal(
                    f"the shape or type of the buffer {self.buffer.name} has changed since the "
                    "job was made; run one forward pass before that, or if it is a cache, "
                    "register it as not persistent"
                )
            self.is_cache = True
        if self.may_be_cache and tensor is not None and self._framework.requires_grad(tensor):
            # A forward pass has left a result here, as Paddle's weight_norm does.
            self.is_cache = self._is_computed = True
        return None if self.is_cache else tensor

    def _holder(self) -> Any:
        owner, key = self.buffer.owner, self.buffer.attribute
        parameters, buffers, _ = self._framework.members(owner)
        return vars(owner) if self.is_attribute else parameters if key in parameters else buffers

    @property
    def has_table(self) -> bool:
        """A TorchScript module has no dicts."""
        return isinstance(self._holder(), dict)

    def table(self) -> dict[str, Any]:
        owner, key = self.buffer.owner, self.buffer.attribute
        own: dict[str, Any] = self._holder() if self.has_table else {key: getattr(owner, key)}
        return own

    def find_any(self) -> Tensor | None:
        """Also returns a cache."""
        tensor = self.find()
        if self.is_cache and not self._is_computed:
            tensor = getattr(self.buffer.owner, self.buffer.attribute, None)
            return tensor if self._framework.is_tensor(tensor) else None
        return tensor

    def put(self, value: Tensor) -> None:
        """Leaves a cache alone."""
        framework = self._framework
        if (tensor := self.find()) is None:
            return
        if tensor.is_contiguous() and (not self.is_attribute or framework.owns_memory(tensor)):
            framework.assign(tensor, value)
        elif operator.ne(*framework.bytes_of([tensor, value])):
            # Its elements may share their memory, as after expand(), or lie in a file.
            form = framework.dtype_of(tensor), tuple(tensor.shape), framework.gpu_of(tensor)
            framework.assign(own := framework.empty(*form), value)
            setattr(self.buffer.owner, self.buffer.attribute, own)

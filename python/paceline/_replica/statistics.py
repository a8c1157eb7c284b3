"""The buffers of the framework's own layers, such as BatchNorm's, which stay where they are.

A model may have hundreds, so the library copies, compares, adds and restores them in one call each.
"""

import operator
from typing import Any

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._binding.table import Table
from paceline._errors import Refusal
from paceline._frameworks.base import Framework, Tensor
from paceline._replica.places import Place


class Statistics:
    def __init__(self, handle: Handle, framework: Framework, places: dict[int, Place]) -> None:
        """Takes each buffer by its segment."""
        self._handle, self._framework = handle, framework
        self._places = list(places.values())
        self._table = Table(list(places))
        self._holders = [each.table() for each in self._places]
        self._keys = [each.buffer.attribute for each in self._places]
        self._aliases: list[Tensor] = []
        self._addresses: list[int] = []
        self._found: abi.Table | None = None
        self._is_kept = False

    def _find(self) -> abi.Table:
        """A forward pass or a script may have replaced any of them, or its memory."""
        framework = self._framework
        try:
            now = framework.addresses_of(list(map(operator.getitem, self._holders, self._keys)))
        except (KeyError, TypeError, AttributeError):
            now = []
        if now != self._addresses or self._found is None:
            # These keep the memory, so that no other tensor can come to lie at the same address.
            self._aliases = [self._readable(each).detach() for each in self._places]
            self._addresses = framework.addresses_of(self._aliases)
            self._found = self._table.at(self._addresses)
        return self._found

    def _readable(self, place: Place) -> Tensor:
        framework, tensor = self._framework, place.find()
        assert tensor is not None, "a combined buffer is never a cache"
        if framework.gpu_of(tensor) != framework.gpu or framework.device_problem(tensor):
            raise Refusal(
                f"the buffer {place.buffer.name} has moved to {framework.device_name(tensor)} "
                "since the job was made; move the model before that"
            )
        if not tensor.is_contiguous():
            setattr(place.buffer.owner, place.buffer.attribute, tensor := tensor.contiguous())
        return tensor

    def _call(self, function: Any) -> None:
        if self._places:
            self._framework.share_stream(self._handle)
            self._handle.call(function, self._find())

    def begin_passes(self) -> None:
        self._call(abi.pace_buffers_keep)
        self._is_kept = True

    def end_pass(self, adds: bool) -> None:
        if adds and self._places:
            self._handle.call(abi.pace_buffers_add_changes, found := self._find())
            self._handle.call(abi.pace_buffers_restore, found)
        else:
            self.restore()

    def restore(self) -> None:
        if self._is_kept:
            self._call(abi.pace_buffers_restore)

    def forget(self) -> None:
        """After a load, the copy is of another state."""
        self._is_kept = False

    def read_result(self) -> None:
        """The script has not run since `begin_passes` or `end_pass`."""
        if self._places:
            self._handle.call(abi.pace_read_table, self._found)

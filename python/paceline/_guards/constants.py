"""Finds workers that train with different constants, such as unseeded random features.

These are the tensors and modules outside the job's state that reach the loss. Each worker adds a
projection of their values, and its negative, to a segment that takes the maximum.
"""

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline._binding import abi
from paceline._binding.abi import Role
from paceline._errors import Refusal
from paceline._frameworks.base import Tensor
from paceline._replica.replica import Replica

_SAMPLED_ELEMENTS, _MOST_TENSORS = 256, 64
# A projection is about 1 in size. Machines that round differently stay within the tolerance.
_SCALE, _TOLERANCE = 1e6, 2000
_NAMES_SHOWN = 6


class _Candidate(NamedTuple):
    value: Any
    tensors: list[Tensor]
    unsaved: list[Tensor]


class Constants:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._handle = replica, replica.handle
        self._segment = replica.handle.add_segment("(constants)", Role.MAXIMUM, "int64", (2,))
        self._names: list[str] = []
        self._candidates: dict[str, _Candidate] = {}
        self._projection = 0
        self._is_due = False

    def take(self, of_script: dict[str, Any]) -> None:
        """A module's list or dict of tensors is not in the state either."""
        replica, self._candidates = self._replica, {}
        values = replica.attributes.containers() | of_script
        found = {name: list(self._tensors_in(value)) for name, value in values.items()}
        saved = replica.saved_addresses() if any(found.values()) else set()
        for name, tensors in sorted(found.items()):
            if unsaved := [each for each in tensors if each.data_ptr() not in saved]:
                self._candidates[name] = _Candidate(values[name], tensors, unsaved[:_MOST_TENSORS])
        self._names = list(self._candidates)

    def _project_candidates(self) -> None:
        """One that the first pass has filled holds results, and no constants."""
        kept = [
            tensor
            for each in self._candidates.values()
            if list(map(id, self._tensors_in(each.value))) == list(map(id, each.tensors))
            for tensor in each.unsaved
        ]
        self._projection = round(_SCALE * sum(map(self._project, kept)))
        self._candidates = {}

    def _tensors_in(self, value: Any) -> Iterator[Tensor]:
        """A module's buffers may be a BatchNorm's statistics, which move without being used."""
        framework = self._replica.framework
        items: Any = [value]
        if framework.is_module(value):
            items = (tensor for _, tensor in framework.parameters(value))
        elif isinstance(value, list | tuple | dict):
            items = itertools.islice(
                value.values() if isinstance(value, dict) else value, _MOST_TENSORS
            )
        return filter(framework.is_readable, items)

    def _project(self, tensor: Tensor) -> float:
        framework = self._replica.framework
        sample = framework.sample_of(tensor, _SAMPLED_ELEMENTS)
        kind = "complex128" if "complex" in framework.dtype_of(tensor) else "float64"
        values = framework.to_numpy(sample, kind).real.ravel()
        values = np.where(np.abs(values) < 1e30, values, 0)
        weights = np.random.RandomState(0).uniform(-1, 1, values.size)
        return float(weights @ values / (np.linalg.norm(values) or 1))

    def begin_passes(self) -> None:
        self._is_due = bool(self._names)

    def end_pass(self) -> None:
        if self._is_due:
            self._is_due = False
            if self._candidates:
                self._project_candidates()
            pair = (ctypes.c_int64 * 2)(self._projection, -self._projection)
            self._handle.call(abi.pace_add, self._segment, pair)

    def check(self) -> None:
        if not self._names:
            return
        pair = (ctypes.c_int64 * 2)()
        self._handle.call(abi.pace_read, self._segment, pair, None)
        if pair[0] + pair[1] > _TOLERANCE:
            raise Refusal(
                "the workers differ in a tensor or module that the loss depends on and that is not "
                f"in the job's state, among {', '.join(self._names[:_NAMES_SHOWN])}; seed the "
                "generator before making it, or make it a buffer or a submodule of the model"
            )

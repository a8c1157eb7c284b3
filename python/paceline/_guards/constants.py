"""Finds workers or starts that train with different constants, such as unseeded random features.

These are the tensors and modules outside the job's state that reach the loss. A projection of each
goes into the job's description. After a job.map() it is too late for that, so each worker adds the
sum of its projections, and the negative, to a segment that takes the maximum.
"""

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline._binding import abi
from paceline._binding.abi import Role, Topic
from paceline._errors import Refusal
from paceline._frameworks.base import Tensor
from paceline._replica.replica import Replica

_SAMPLED_ELEMENTS, _MOST_TENSORS = 256, 64
# A projection is about 1 in size. Machines that round differently stay within the tolerance.
_SCALE, _TOLERANCE, _DIGEST_SCALE = 1e6, 2000, 500
_NAMES_SHOWN, _MOST_DESCRIBED = 6, 64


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
        self._is_due = self._is_described = False

    def take(self, of_script: dict[str, Any]) -> None:
        """A module's list or dict of tensors is not in the state either."""
        replica, self._candidates = self._replica, {}
        values = replica.attributes.containers() | of_script
        found = {name: list(self._tensors_in(value)) for name, value in values.items()}
        saved = replica.saved_addresses() if any(found.values()) else set()
        for name, tensors in sorted(found.items()):
            if unsaved := [each for each in tensors if each.data_ptr() not in saved]:
                self._candidates[name] = _Candidate(values[name], tensors, unsaved[:_MOST_TENSORS])
        if not self._handle.has_started:
            self._describe()
        elif not self._is_described and not self._handle.is_async:
            self._names = list(self._candidates)
        self._candidates = self._candidates if self._names else {}

    def _describe(self) -> None:
        self._is_described = True
        for name, each in itertools.islice(self._candidates.items(), _MOST_DESCRIBED):
            projection = sum(map(self._project, each.unsaved))
            what = f"a digest of {name}, which is outside the state (seed it if it is random),"
            self._handle.describe(Topic.SETTING, what, str(round(projection * _DIGEST_SCALE)))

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
        size = np.linalg.norm(values)
        return float(weights @ values / (size or 1) + np.log1p(size))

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

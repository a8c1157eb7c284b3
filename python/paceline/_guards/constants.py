"""Finds workers or starts that train with different constants, such as unseeded random features.

These are the values outside the job's state that reach the loss. A projection of each goes into
the job's description. Some may prove to be results of the first pass, as a hook's are, and after a
job.map() the description is closed. Of those, each worker adds the sum of the projections, and its
negative, to a segment that takes the maximum.
"""

import ctypes
import dis
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from paceline._binding import abi
from paceline._binding.abi import Role, Topic
from paceline._errors import Refusal
from paceline._frameworks.base import Tensor
from paceline._replica.replica import Replica
from paceline._script.scope import Scope, Variable

_SAMPLED_ELEMENTS, _MOST_TENSORS = 256, 64
# A projection is about 1 in size. Machines that round differently stay within the tolerance.
_SCALE, _TOLERANCE, _DIGEST_SCALE = 1e6, 2000, 500
_FEWEST_NUMBERS = 4
_NAMES_SHOWN, _MOST_DESCRIBED = 6, 64


class _Candidate(NamedTuple):
    value: Any
    tensors: list[Tensor]
    unsaved: list[Tensor]


def _address_of(values: Any) -> int | None:
    if isinstance(values, np.ndarray):
        return int(values.ctypes.data)
    return int(values.data_ptr()) if hasattr(values, "data_ptr") else None


def _is_numbers(value: Any) -> bool:
    """An integer or a short list is often the number of a rank or a device."""
    if isinstance(value, list | tuple) and len(value) >= _FEWEST_NUMBERS:
        return set(map(type, value[:_SAMPLED_ELEMENTS])) <= {int, float}
    return type(value) is float or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _may_be_filled(variable: Variable, value: Any) -> bool:
    """A hook can put its result into a container, or into an attribute of its own object."""
    # A number is left out as well, since it may follow from the job's length.
    if isinstance(value, list | dict | float):
        return True
    if variable.label.isidentifier():
        return False
    kinds = type(variable.holder).__mro__
    methods = (m for kind in kinds for name, m in vars(kind).items() if name != "__init__")
    codes = (each.__code__ for each in methods if inspect.isfunction(each))
    stores = (e for code in codes for e in dis.get_instructions(code) if e.opname == "STORE_ATTR")
    return isinstance(variable.holder, list | dict) or any(e.argval == variable.key for e in stores)


class Constants:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._handle = replica, replica.handle
        self._segment = replica.handle.add_segment("(constants)", Role.MAXIMUM, "int64", (2,))
        self._names: list[str] = []
        self._candidates: dict[str, _Candidate] = {}
        self._projection = 0
        self._described: set[str] = set()
        self._of_script: dict[str, Variable] = {}
        self._is_due = False

    def take(self, of_script: dict[Variable, Any]) -> None:
        """A module's list or dict of tensors is not in the state either."""
        replica, self._candidates = self._replica, {}
        values = replica.attributes.containers()
        fixed = set() if replica.attributes.may_fill_containers() else set(values)
        fixed |= {
            each.label for each, value in of_script.items() if not _may_be_filled(each, value)
        }
        values |= {each.label: value for each, value in of_script.items()}
        found = {name: list(self._tensors_in(value)) for name, value in values.items()}
        saved = replica.saved_addresses() if any(found.values()) else set()
        for name, tensors in sorted(found.items()):
            if not (unsaved := [e for e in tensors if _address_of(e) not in saved][:_MOST_TENSORS]):
                continue
            is_open = not self._handle.has_started and len(self._described) < _MOST_DESCRIBED
            if is_open and name in fixed and not any(getattr(e, "grad_fn", None) for e in unsaved):
                self._describe(name, unsaved)
            if name not in self._described and not self._handle.is_async:
                self._candidates[name] = _Candidate(values[name], tensors, unsaved)
        self._of_script = {each.label: each for each in of_script if each.label in self._candidates}
        self._names = list(self._candidates)

    def _describe(self, name: str, tensors: list[Tensor]) -> None:
        self._described.add(name)
        what = f"a digest of `{name}`, which is outside the state (seed it if it is random),"
        projection = sum(map(self._project, tensors))
        # A table with a value for each step or epoch changes with the job's length.
        steps, shape = self._handle.query(abi.pace_job_total_steps), tensors[0].shape
        is_table = len(shape) == 1 and (shape[0] == steps + 1 or steps % max(shape[0], 1) == 0)
        self._handle.describe(
            Topic.SCHEDULE if is_table else Topic.SETTING,
            what,
            str(round(projection * _DIGEST_SCALE)),
        )

    def _is_as_it_was(self, name: str, candidate: _Candidate) -> bool:
        variable = self._of_script.get(name)
        is_held = variable is not None and not isinstance(variable.holder, Scope)
        now = variable.read() if variable is not None and is_held else candidate.value
        return list(map(id, self._tensors_in(now))) == list(map(id, candidate.tensors))

    def _project_candidates(self) -> None:
        """One that the first pass has filled holds results, and no constants."""
        kept = [
            tensor
            for name, each in self._candidates.items()
            if self._is_as_it_was(name, each)
            for tensor in each.unsaved
        ]
        self._projection = round(_SCALE * sum(map(self._project, kept)))
        self._candidates = {}

    def _tensors_in(self, value: Any) -> Iterator[Tensor]:
        """A module's buffers may be a BatchNorm's statistics, which move without being used."""
        framework = self._replica.framework
        items: Any = [value]
        if _is_numbers(value):
            return iter(items)
        if framework.is_module(value):
            items = (tensor for _, tensor in framework.parameters(value))
        elif isinstance(value, list | tuple | dict):
            items = itertools.islice(
                value.values() if isinstance(value, dict) else value, _MOST_TENSORS
            )
        return filter(framework.is_readable, items)

    def _project(self, tensor: Tensor) -> float:
        framework = self._replica.framework
        values: Any
        if isinstance(tensor, np.ndarray):
            values = np.float64(tensor.flat[:: tensor.size // _SAMPLED_ELEMENTS | 1])
        elif framework.is_tensor(tensor):
            kind = "complex128" if "complex" in framework.dtype_of(tensor) else "float64"
            values = framework.to_numpy(framework.sample_of(tensor, _SAMPLED_ELEMENTS), kind)
        else:
            numbers = [tensor] if type(tensor) is float else tensor[:_SAMPLED_ELEMENTS]
            values = np.array(numbers, "float64")
        values = np.ravel(values).real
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
                "the workers differ in a value that the loss depends on and that is not "
                f"in the job's state, among {', '.join(self._names[:_NAMES_SHOWN])}; seed the "
                "generator before making it, or make it a buffer or a submodule of the model"
            )

"""What the nodes merge after local steps: the trained weights, and the buffers that have a rule."""

import ctypes
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paceline._binding import abi
from paceline._binding.abi import Role
from paceline._errors import Refusal
from paceline._frameworks.base import Optimizer, Stateful, Tensor
from paceline._replica.bound import bind_buffer, bind_tensor
from paceline._replica.edits import Edits
from paceline._replica.replica import Replica

_NARROW = ("float16", "bfloat16")
_MASTER_TOLERANCE = 2**-7
_NOTABLE_FROZEN_ELEMENTS = 2**24


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    else:
        yield value


def _count(tensors: list[Tensor]) -> int:
    return sum(math.prod(each.shape) for each in tensors)


class MergedValues:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        parameters = replica.gradients.parameters
        self._bound = [bind_tensor(replica, each.segment, each.tensor) for each in parameters]
        for place, combiner, _ in replica.buffers.combined:
            self._bound.append(bind_buffer(replica, combiner, place.find))
        self._counters: list[tuple[Stateful, Any]] = []
        self._flags: list[tuple[set[str], Sequence[str], Any]] = []
        self._unchecked = set(map(id, replica.optimizers))
        weights = [each.tensor for each in parameters]
        trained = [each for each in weights if replica.framework.requires_grad(each)]
        self._warn_of_frozen(_count(weights) - _count(trained), _count(trained))
        self.edits = Edits(replica, weights, trained)
        self.bind()

    @staticmethod
    def _warn_of_frozen(frozen: int, trained: int) -> None:
        if frozen >= max(trained, _NOTABLE_FROZEN_ELEMENTS):
            warnings.warn(
                f"the optimizer has {frozen:,} frozen weights, which --local-steps must merge like "
                "the others; to save that memory and traffic, give it only those that are trained",
                stacklevel=1,
            )

    def add_flags(self, name: str, raised: set[str], names: Sequence[str]) -> None:
        """A merge adds to `raised` the names that any node has in it."""
        values = np.zeros(len(names), np.int64)
        self._add_segment(name, Role.MAXIMUM, values)
        self._flags.append((raised, names, values))

    def _add_segment(self, name: str, role: Role, values: Any) -> None:
        handle = self._replica.handle
        segment = handle.add_segment(name, role, values.dtype.name, values.shape)
        address = ctypes.c_void_p(values.ctypes.data)
        handle.call(abi.pace_parameter_set, segment, abi.Parameter(values=address))

    def add_counters(self, name: str, counters: Stateful) -> None:
        """They are a list of numbers, to which each node adds for its own batches."""
        values = np.array(counters.get(), np.float64)
        self._add_segment(name, Role.TOTAL, values)
        self._counters.append((counters, values))

    def bind(self, for_save: bool = False) -> None:
        """The flags are not in the state, and a worker that loads it will have none raised."""
        for raised, names, values in self._flags:
            values[:] = [each in raised and not for_save for each in names]
        for each in self._bound:
            each.bind()
        for counters, values in self._counters:
            values[:] = counters.get()

    def copy_back(self) -> None:
        for each in self._bound:
            each.copy_back()
        for counters, values in self._counters:
            counters.set(values.tolist())
        for raised, names, values in self._flags:
            raised.update(itertools.compress(names, values))

    def check_updated(self, optimizer: Optimizer) -> None:
        """An optimizer's own copy of the weights would undo every merge in its next step."""
        if id(optimizer) not in self._unchecked:
            return
        self._unchecked.remove(id(optimizer))
        framework = self._replica.framework
        narrow = [e for e in framework.optimized(optimizer) if framework.dtype_of(e) in _NARROW]
        if not narrow:
            return
        weights = framework.to_numpy(narrow[0], "float32")
        for each in _leaves(framework.stateful(optimizer).get()):
            if not framework.is_tensor(each) or tuple(each.shape) != weights.shape:
                continue
            if framework.dtype_of(each) == "float32" and weights.any():
                kept = framework.to_numpy(each, "float32")
                if np.allclose(kept, weights, rtol=_MASTER_TOLERANCE, atol=2**-24):
                    raise Refusal(
                        "the optimizer keeps master weights, which --local-steps cannot merge; "
                        "keep the model in float32 and use autocast, or leave out --local-steps"
                    )

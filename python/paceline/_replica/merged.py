"""What the nodes merge after local steps: the trained weights, and the buffers that have a rule."""

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paceline._binding import abi
from paceline._binding.abi import Role
from paceline._errors import Refusal
from paceline._frameworks.base import Optimizer, Stateful
from paceline._replica.bound import bind_buffer, bind_tensor
from paceline._replica.replica import Replica

_NARROW = ("float16", "bfloat16")
_MASTER_TOLERANCE = 2**-7


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    else:
        yield value


class MergedValues:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        parameters = replica.gradients.parameters
        self._bound = [bind_tensor(replica, each.segment, each.tensor) for each in parameters]
        for place, combiner, _ in replica.buffers.combined:
            self._bound.append(bind_buffer(replica, combiner, place.find))
        self._counters: list[tuple[Stateful, Any]] = []
        self._unchecked = set(map(id, replica.optimizers))
        self.bind()

    def add_counters(self, name: str, counters: Stateful) -> None:
        """They are a list of numbers, to which each node adds for its own batches."""
        handle, values = self._replica.handle, np.array(counters.get(), np.float64)
        segment = handle.add_segment(name, Role.TOTAL, "float64", values.shape)
        address = ctypes.c_void_p(values.ctypes.data)
        handle.call(abi.pace_parameter_set, segment, abi.Parameter(values=address))
        self._counters.append((counters, values))

    def bind(self) -> None:
        for each in self._bound:
            each.bind()
        for counters, values in self._counters:
            values[:] = counters.get()

    def copy_back(self) -> None:
        for each in self._bound:
            each.copy_back()
        for counters, values in self._counters:
            counters.set(values.tolist())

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

"""Calls that the workers share out."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from paceline._binding import abi
from paceline._data import rng
from paceline._replica import tree
from paceline._replica.replica import Replica


@contextlib.contextmanager
def _without_trace(replica: Replica) -> Iterator[None]:
    """Workers run different calls, or none, and must still be alike afterwards."""
    framework = replica.framework
    modes = [(each, each.training) for top in replica.modules for each in framework.modules(top)]
    buffers = replica.buffers.copies()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for buffer, value in buffers:
            framework.assign(getattr(buffer.owner, buffer.attribute), value)


def run_map(
    replica: Replica, function: Callable[[int], Any], count: int, seed: int, alone: bool
) -> list[Any]:
    framework, call = replica.framework, replica.handle.call

    def run(index: int) -> bytes:
        rng.seed_all(framework, seed, index)
        with _without_trace(replica):
            return tree.encode(f"the value of call {index}", function(index), framework)

    def fetch(index: int) -> bytes:
        data, size = ctypes.c_void_p(), ctypes.c_size_t()
        call(abi.pace_map_get, index, data, size)
        return ctypes.string_at(data, size.value)

    with rng.preserved(framework):
        if not alone:
            index = ctypes.c_uint32()
            replica.wait(abi.pace_map_begin, count)
            while replica.wait(abi.pace_map_next, index):
                value = run(index.value)
                call(abi.pace_map_put, value, len(value))
        return [tree.decode(each, framework) for each in map(run if alone else fetch, range(count))]

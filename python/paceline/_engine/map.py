"""Runs calls of a function spread over the workers, between steps or after a step's passes."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from paceline._binding import abi
from paceline._data import rng
from paceline._data.rng import Purpose
from paceline._engine.engine import Engine
from paceline._replica import tree
from paceline._replica.replica import Replica


@contextlib.contextmanager
def preserving_modes_and_buffers(replica: Replica) -> Iterator[None]:
    """Workers run different calls, or none, and must still be alike afterwards."""
    framework = replica.framework
    modes = [(each, each.training) for top in replica.modules for each in framework.modules(top)]
    found = ((place, place.find()) for place in replica.buffers.places())
    buffers = [(place, tensor.clone()) for place, tensor in found if tensor is not None]
    attributes = replica.attributes.part.get()
    try:
        yield
    finally:
        replica.attributes.part.set(attributes)
        for module, training in modes:
            module.training = training
        for place, value in buffers:
            place.put(value)


def exchange(engine: Engine, run: Callable[[int], bytes], count: int) -> list[bytes]:
    """Runs this worker's calls of the map that has begun, and returns the values of all."""
    call, index = engine.replica.handle.call, ctypes.c_uint32()
    while engine.waiter.wait(abi.pace_map_next, index):
        value = run(index.value)
        call(abi.pace_map_put, value, len(value))

    def fetch(number: int) -> bytes:
        data, size = ctypes.c_void_p(), ctypes.c_size_t()
        call(abi.pace_map_get, number, data, size)
        return ctypes.string_at(data, size.value)

    return list(map(fetch, range(count)))


def run_map(engine: Engine, function: Callable[[int], Any], count: int, job_seed: int) -> list[Any]:
    """In a discarded step the other workers are elsewhere, so this one runs every call."""
    replica, framework = engine.replica, engine.replica.framework
    seed = rng.derive(job_seed, Purpose.MAP)
    engine.merge()
    if (step := engine.step) is not None:
        seed = rng.derive(step.info.seed, Purpose.MAP, step.maps)
        step.maps += 1

    def run(index: int) -> bytes:
        rng.seed_all(framework, seed, index)
        rng.seed_each(engine.generators, seed, index)
        with preserving_modes_and_buffers(replica):
            return tree.encode(f"the value of call {index}", function(index), framework)

    with rng.preserved(framework), contextlib.ExitStack() as stack:
        # The workers have run different calls, and must draw alike afterwards.
        stack.callback(rng.seed_each, engine.generators, seed, count)
        if engine.in_discarded_step:
            return [tree.decode(run(each), framework) for each in range(count)]
        engine.waiter.wait(abi.pace_map_begin, count)
        return [tree.decode(each, framework) for each in exchange(engine, run, count)]

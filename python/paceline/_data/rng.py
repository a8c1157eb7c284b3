"""Seeds the three global random generators: the framework's, NumPy's and Python's.

A resumed job must draw the same numbers, so the purposes and the derivation never change.
"""

import contextlib
import random
import zlib
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import numpy as np

from paceline._frameworks.base import Framework

# Each purpose has its own sequence, so a slot loads the same in a loader as in the worker.
Purpose = IntEnum("Purpose", "LOAD COMPUTE BEFORE AFTER MAP STREAM EPOCH PROBE ORDER SHARD WINDOW")


def derive(seed: int, *numbers: int) -> int:
    for number in numbers:
        seed = (seed + number + 1) * 0x9E3779B97F4A7C15 % 2**64
        seed ^= seed >> 32
    return seed


def seed_all(framework: Framework, seed: int, *numbers: int) -> None:
    seed = derive(seed, *numbers)
    seed_apart(framework, seed, seed, seed)


def seed_apart(framework: Framework, of_framework: int, of_python: int, of_numpy: int) -> None:
    framework.seed(of_framework >> 1)
    random.seed(of_python)
    np.random.seed(of_numpy >> 32)


def get_states(framework: Framework) -> tuple[Any, ...]:
    return framework.generator().get(), random.getstate(), np.random.get_state()


def set_states(framework: Framework, states: tuple[Any, ...]) -> None:
    framework.generator().set(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


@contextlib.contextmanager
def preserved(framework: Framework) -> Iterator[None]:
    states = get_states(framework)
    try:
        yield
    finally:
        set_states(framework, states)


def seed_each(generators: dict[str, Any], seed: int, *numbers: int) -> None:
    """Takes those that a script has made."""
    for name, each in generators.items():
        own = derive(seed, *numbers, zlib.crc32(name.encode(errors="replace")))
        if isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)(own).state
        else:
            (each.manual_seed if hasattr(each, "manual_seed") else each.seed)(own >> 32)

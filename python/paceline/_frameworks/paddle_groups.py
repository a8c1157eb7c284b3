"""Paddle's process groups in a worker. `_process/collectives.py` says what is done to them."""

import functools
import os
from typing import Any

import paddle
from paddle import distributed
from paddle.base import core

from paceline._process import collectives
from paceline._process.environment import is_supervised


class _LateGroup:
    def __init__(self, backend: str, _: Any, rank: int, size: int, *__: Any, **___: Any) -> None:
        self.name, self.rank, self.size = backend.upper, lambda: rank, lambda: size

    def barrier(self, *_: Any) -> collectives.Passed:
        return collectives.Passed()

    def __getattr__(self, name: str) -> Any:
        raise collectives.late_error() if collectives.is_operation(name) else AttributeError(name)


def _port() -> str:
    """Paddle looks for its store in this order."""
    if os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
        return os.environ["MASTER_PORT"]
    return os.environ.get("PADDLE_MASTER", "").rpartition(":")[2]


def watch_rendezvous() -> None:
    """Takes effect when the script calls init_parallel_env()."""
    open_store = getattr(core, "create_or_get_global_tcp_store", None)
    if open_store is None or not is_supervised():
        return

    def meet() -> Any:
        place = distributed.ParallelEnv()
        if collectives.is_late(place.world_size):
            for module in (distributed.parallel, distributed.collective):
                module._new_process_group_impl = _LateGroup
            return None
        collectives.note_rendezvous(place.rank, place.world_size, _port())
        return open_store()

    core.create_or_get_global_tcp_store = meet


def _world_size(*_: object) -> int:
    return int(distributed.get_world_size()) if distributed.is_initialized() else 1


@functools.cache
def _install() -> None:
    if hasattr(core, "ProcessGroup"):
        collectives.guard_operations(core.ProcessGroup)
    # This one reaches its group from C++.
    collectives.guard(paddle.DataParallel, "forward", _world_size, "a paddle.DataParallel")


def guard_groups() -> int:
    """Lets a job hear of the collectives. Returns the size of the default group, or 1."""
    if is_supervised():
        _install()
    return _world_size()

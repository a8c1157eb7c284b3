"""Lets a job hear of PyTorch's collectives, on any backend."""

import functools
import sys

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from paceline._c10d.backend import ProcessGroup
from paceline._process.collectives import guard, guard_operations
from paceline._process.environment import is_supervised


def _world_size(*_: object) -> int:
    return int(distributed.get_world_size()) if distributed.is_initialized() else 1


@functools.cache
def _install() -> None:
    # A script may have imported the functions by name, so the groups' methods are guarded.
    guard_operations(distributed.ProcessGroup)
    guard_operations(ProcessGroup)
    # These two reach their groups from C++.
    guard(
        DistributedDataParallel,
        "forward",
        lambda model: model.process_group.size(),
        "a DistributedDataParallel",
    )
    functional = sys.modules.get("torch.distributed._functional_collectives")
    if hasattr(functional, "_maybe_wrap_tensor"):
        guard(functional, "_maybe_wrap_tensor", _world_size, "a functional collective")


def guard_groups() -> int:
    """Returns the size of the default group, or 1."""
    if is_supervised():
        _install()
    return _world_size()

"""Checks of what a script passes to a Job."""

import math
import warnings
from typing import Any

from paceline._binding import abi
from paceline._binding.handle import checked_integer
from paceline._data.slots import Sizes
from paceline._process.environment import world_size
from paceline._replica.replica import Replica

_LONGEST_METRIC_NAME = 100


def optional_count(name: str, value: int | None, bits: int = 64) -> int:
    return 0 if value is None else checked_integer(name, value, bits=bits)


def checked_metric(name: Any, value: Any) -> tuple[bytes, float]:
    """The library would check these too, but a failure there is final for the job."""
    encoded = name.encode(errors="replace") if isinstance(name, str) else b""
    if not 0 < len(encoded) <= _LONGEST_METRIC_NAME or b"\0" in encoded:
        raise ValueError(
            f"{name!r} cannot be a metric's name; give text of 1 to {_LONGEST_METRIC_NAME} bytes"
        )
    try:
        number = value.item() if hasattr(value, "item") else value
        return encoded, math.ldexp(number, 0)
    except (TypeError, ValueError, RuntimeError, AssertionError):
        raise TypeError(
            f"the metric {name!r} is a {type(value).__name__}; give one number, or a tensor of one"
        ) from None


def warn_of_lone_samples(replica: Replica, sizes: Sizes, drop_last: bool) -> None:
    """BatchNorm raises on one sample, and an epoch's short last step may be hours away."""
    modules = replica.framework.modules(replica.model)
    if not any(type(each).__name__.lower() == "batchnorm1d" for each in modules):
        return
    samples, batch_size, _ = sizes
    in_steps = (min(samples, batch_size), 0 if drop_last else samples % batch_size)
    if replica.handle.query(abi.pace_job_merges_slots):
        # A worker with three slots may have to cut them into two passes.
        has_lone = 1 in in_steps or (world_size() > 1 and batch_size <= 2 * world_size())
    else:
        replica.handle.call(abi.pace_peek_batch, 0, 0, first := abi.Batch())
        has_lone = first.count == 1 or any(size % first.count == 1 for size in in_steps)
    if has_lone:
        warnings.warn(
            "some passes may have one sample, which BatchNorm cannot normalise; give another "
            "micro_batch, or drop_last=True",
            stacklevel=3,
        )

"""What `paceline run` has told this worker through its environment."""

import os

from paceline._binding import abi


def is_supervised() -> bool:
    return bool(os.environ.get("PACELINE_BROKER"))


def given_gpu() -> int | None:
    """Returns the GPU that `--gpus` has given this worker."""
    number = int(abi.pace_gpu())
    return None if number < 0 else number


def rank() -> int:
    """This worker's number, from 0. It stays the same when the worker is restarted."""
    return int(os.environ.get("PACELINE_RANK", "0")) if is_supervised() else 0


def world_size() -> int:
    """How many workers the job had when this one was started."""
    return int(os.environ.get("PACELINE_WORLD_SIZE", "1")) if is_supervised() else 1

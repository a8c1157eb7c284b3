"""What the workers of one machine divide between them: its GPUs, and their turns at its disk."""

import contextlib
import errno
import itertools
import os
import socket
import sys
import time
from collections.abc import Iterator

import torch

from paceline._adapters import first_start
from paceline._errors import Error
from paceline._process.environment import given_gpu, is_supervised
from paceline.torch import device

_PAUSE_SECONDS = 0.05
_QUIET_TRIES = 200
# Half an hour, as PyTorch waits at a barrier.
_MOST_TRIES = 36000
_MOST_MARKS = 100
_has_turn = False
_blocks = itertools.count()
_marks: list[socket.socket] = []


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0")) if is_supervised() else 0


def choose_gpu() -> torch.device:
    """The one from `--gpus`, or else that of the local rank, as under torchrun."""
    if given_gpu() is not None:
        return device()
    chosen = torch.device("cuda", local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(chosen)
    return chosen


def _address(name: str) -> str:
    return f"\0paceline-{name}-{os.environ.get('TORCHELASTIC_RUN_ID')}"


def _claim(claim: socket.socket, name: str = "turn") -> bool:
    try:
        claim.bind(_address(name))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def _is_claimed(name: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_address(name)) == 0


def _await_first_rank(name: str) -> None:
    """The time limit is for a worker that does not come, and not for one that is at work."""
    idle_tries = 0
    for tries in itertools.count():
        if _is_claimed(name) or first_start.ask().is_fixed:
            return
        if tries == _QUIET_TRIES:
            print("paceline: waiting for the first worker to prepare the data", file=sys.stderr)
        idle_tries = 0 if _is_claimed("turn") else idle_tries + 1
        if idle_tries > _MOST_TRIES:
            raise Error(
                "this machine's first worker has not come to main_process_first() in half an hour; "
                "see `paceline stack` for where it is, and enter the block on every worker"
            )
        time.sleep(_PAUSE_SECONDS)


@contextlib.contextmanager
def first_rank_first() -> Iterator[None]:
    """Until the job is made, a machine's other workers enter only after its first has left."""
    name = f"passed-{next(_blocks)}"
    if local_rank() > 0 and not _has_turn:
        _await_first_rank(name)
    yield
    if is_supervised() and local_rank() == 0 and len(_marks) < _MOST_MARKS:
        _marks.append(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        _claim(_marks[-1], name)


@contextlib.contextmanager
def one_at_a_time() -> Iterator[None]:
    """Stands for a barrier behind the first rank, so that the others find what it has downloaded.

    A worker that dies gives up its turn. A socket's name does that, and leaves no file behind.
    """
    global _has_turn
    if _has_turn or not is_supervised():
        yield
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as claim:
        tries = 0
        while not _claim(claim):
            time.sleep(_PAUSE_SECONDS)
            if (tries := tries + 1) == _QUIET_TRIES:
                print("paceline: waiting for another worker to prepare the data", file=sys.stderr)
        # A process that is forked meanwhile may outlast the turn.
        os.register_at_fork(after_in_child=claim.close)
        _has_turn = True
        try:
            yield
        finally:
            _has_turn = False

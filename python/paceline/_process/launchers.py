"""Refuses a job whose process was started by another launcher, inside `paceline run` or not."""

import errno
import functools
import hashlib
import os
import re
import socket

from paceline._binding.handle import Handle
from paceline._errors import Refusal
from paceline._process.environment import is_supervised
from paceline._process.exit import fail_job

# These variables count the processes that a launcher has started.
_COUNTS = {
    "WORLD_SIZE": "torchrun or a launcher like it",
    "PADDLE_TRAINERS_NUM": "Paddle's launcher",
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "mpirun",
    "SLURM_STEP_NUM_TASKS": "srun",
}
_REMEDY = "start the script itself with `paceline run --workers-per-node {} -- python SCRIPT`"


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 1


def _check_alone(group_size: int) -> None:
    """Each of several lone processes would train a model of its own, on all the data."""
    # A worker's child inherits the worker's counts, and may be meant to run alone.
    for variable, launcher in () if "PACELINE_WORKER" in os.environ else _COUNTS.items():
        if (count := _count(variable)) > 1:
            raise Refusal(
                f"{launcher} has started {count} processes, and each would train a model of its "
                f"own; {_REMEDY.format(count)}, or unset {variable} if that is what you want"
            )
    if group_size > 1:
        raise Refusal(
            f"this process is one of {group_size} in a process group, and each would train a model "
            f"of its own; remove the group, and {_REMEDY.format(group_size)}"
        )


def _check_inner_launcher() -> None:
    # Workers get both launchers' variables, but with a run id of this form, and without the other.
    under_torchrun = not re.fullmatch("[0-9a-f]{16}", os.environ.get("TORCHELASTIC_RUN_ID", ""))
    for is_inside, variable, launcher in (
        (
            under_torchrun and "TORCHELASTIC_ERROR_FILE" in os.environ,
            "LOCAL_WORLD_SIZE",
            "torchrun",
        ),
        ("PADDLE_AUTO_CLUSTER" in os.environ, "PADDLE_LOCAL_SIZE", "Paddle's launcher"),
    ):
        if is_inside and (count := _count(variable)) > 1:
            raise Refusal(
                f"{launcher} has started {count} processes inside one worker, but a worker is one "
                f"process; leave {launcher} out, and {_REMEDY.format(count)}"
            )


@functools.cache
def _claim_worker(pid: int) -> None:
    """Only one process can bind this name, whatever has started it. The claim lasts until exit."""
    worker = f"{os.environ['PACELINE_BROKER']} {os.environ.get('PACELINE_TOKEN')}"
    with socket.socket(socket.AF_UNIX) as claim:
        try:
            claim.bind(f"\0paceline-worker-{hashlib.sha256(worker.encode()).hexdigest()[:32]}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise Refusal(
                "two processes of one worker each make a job, as after spawn(), but a worker is "
                f"one process; train in the script's own, and {_REMEDY.format('N')}. To run a "
                "second program alone, unset PACELINE_BROKER for it"
            ) from None
        claim.detach()


def check_launcher(group_size: int) -> None:
    """`group_size` is that of the framework's own process group, or 1 if there is none."""
    if is_supervised():
        try:
            _check_inner_launcher()
            _claim_worker(os.getpid())
        except Refusal as refusal:
            # The inner launcher would catch it, and perhaps start the process again.
            fail_job(Handle(stream=True), refusal)
            raise
    else:
        _check_alone(group_size)

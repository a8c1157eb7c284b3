"""What the job's first start has fixed, on which its batch size and its order depend."""

import time
from typing import NamedTuple

from paceline._binding import abi
from paceline._errors import Error

_PAUSE_SECONDS = 0.05


class FirstStart(NamedTuple):
    workers: int
    step: int
    """The steps of a run that was begun elsewhere."""
    is_fixed: bool
    """If not, this worker makes the job, and may choose the two numbers."""
    has_begun: bool


def ask() -> FirstStart:
    """It waits while the nodes look for checkpoints, and `paceline status` then says so."""
    answer = abi.FirstStart()
    while (status := abi.pace_ask_first_start(answer)) == abi.AGAIN:
        time.sleep(_PAUSE_SECONDS)
    if status != abi.OK:
        raise Error("cannot reach the node's broker; start this program with `paceline run`")
    return FirstStart(answer.workers, answer.step, answer.is_fixed, answer.has_begun)

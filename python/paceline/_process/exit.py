"""What a worker does when its script ends."""

import atexit
import contextlib
import sys
from collections.abc import Callable

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._errors import Error, Refusal, Stopped
from paceline._process.environment import is_supervised


def at_clean_exit(handle: Handle, function: Callable[[], None]) -> None:
    """Calls the function at exit, but not after an uncaught exception or in a forked child."""

    def call_if_clean() -> None:
        if not handle.is_forked and getattr(sys, "last_value", None) is None:
            function()

    if is_supervised():
        atexit.register(call_if_clean)


def fail_job(handle: Handle, refusal: Refusal) -> None:
    with contextlib.suppress(Error, Stopped):
        handle.call(abi.pace_job_fail, str(refusal).encode(errors="replace"))


def fail_job_on_refusal(handle: Handle) -> None:
    """A restarted worker would only repeat a Refusal, or miss it and train a wrong model."""

    def fail() -> None:
        error = getattr(sys, "last_value", None)
        if isinstance(error, Refusal) and not handle.is_forked:
            fail_job(handle, error)

    if is_supervised():
        atexit.register(fail)

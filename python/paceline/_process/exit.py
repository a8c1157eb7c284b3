"""What a worker does when its script ends."""

import atexit
import sys
import warnings
from collections.abc import Callable

from paceline._binding.handle import Handle
from paceline._process.environment import is_supervised


def at_clean_exit(handle: Handle, function: Callable[[], None]) -> None:
    """Calls the function at exit, but not after an uncaught exception or in a forked child."""

    def call_if_clean() -> None:
        if not handle.is_forked and getattr(sys, "last_value", None) is None:
            function()

    if is_supervised():
        atexit.register(call_if_clean)


def warn_not_saved(cause: str, remedy: str) -> None:
    warnings.warn(
        f"this worker leaves without saving its state, since the script {cause}; to have the "
        f"last steps saved, {remedy}",
        stacklevel=1,
    )

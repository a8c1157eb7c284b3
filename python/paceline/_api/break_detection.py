"""Tells a `break` from an exception, which close a generator in the same way."""

import dis
import inspect
import sys
from types import FrameType

# These instructions drop a loop's iterator or the last name of it. Only FOR_ITER can raise, and
# then the loop's body has run to its end.
_DROPS = {"POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR", "RETURN_VALUE", "RETURN_CONST"}
_DROPS |= {"DELETE_FAST", "DELETE_NAME"}


def is_left_on_purpose() -> bool:
    """A generator calls this while it is being closed. False means that an exception closes it."""
    frame: FrameType | None = sys._getframe(1)
    # Progress bars and the like are generators between ours and the script's loop.
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DROPS

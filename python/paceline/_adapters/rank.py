"""The rank that a script sees, in a framework that believes it runs alone."""

import dis
import inspect
import itertools
from types import FrameType

from paceline._adapters.habits import FRAMEWORKS
from paceline._adapters.sharing import sharing

_LIBRARIES = {*FRAMEWORKS, "accelerate", "trl", "peft", "paceline"}
_PROPERTIES = {"global_rank", "local_rank", "process_index", "local_process_index"}
_PROPERTIES |= {"is_main_process", "is_local_main_process"}
_SIZES = {"world_size", "num_processes", "num_devices"}


def _is_compared_with_constant(frame: FrameType) -> bool:
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    names = [each.opname for each in itertools.islice(later, 2)]
    return names[0] in ("LOAD_CONST", "LOAD_SMALL_INT") and names[1] in (
        "COMPARE_OP",
        "CONTAINS_OP",
    )


def _script_frame() -> FrameType | None:
    """The caller, past the properties that hand the question on. None for a library."""
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES:
            return frame
        if package != "paceline" and frame.f_code.co_name not in _PROPERTIES:
            break
        frame = frame.f_back
    return None


def is_called_by_script() -> bool:
    return _script_frame() is not None


def rank(for_libraries: int) -> int:
    """0 on the main worker, and 1 on the others. But code that divides its data by the rank and the
    world size, which is 1, must keep all of it, and so gets 0 too."""
    if sharing.is_main or (frame := _script_frame()) is None:
        return for_libraries
    divides = not _SIZES.isdisjoint(frame.f_code.co_names) and not _is_compared_with_constant(frame)
    return int(not divides)

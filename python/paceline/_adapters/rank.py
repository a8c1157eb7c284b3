"""The rank and the world size that a script sees, in a framework that believes it runs alone.

A script asks for its rank for two reasons. To divide its data, every worker must be rank 0 of 1,
and so keep all of it. To choose who writes, only the main one may be 0. So the rank of the others
is 0 in arithmetic and against the world size, and 1 in any other comparison.
"""

import inspect
import operator
from collections.abc import Callable
from types import FrameType
from typing import Any

from paceline._adapters.habits import FRAMEWORKS
from paceline._adapters.sharing import sharing
from paceline._script import source

NAMES = {"is_world_process_zero", "is_local_process_zero", "should_save", "should_log"}
NAMES |= {"process_index", "local_process_index", "is_main_process", "is_local_main_process"}
NAMES |= {"on_main_process", "is_global_zero", "rank_zero_only", "global_rank", "local_rank"}
"""Code that has one of these may act for rank 0 alone."""
_LIBRARIES = {*FRAMEWORKS, "accelerate", "trl", "peft", "paceline"}
_PROPERTIES = {*NAMES, "world_size", "num_processes"}


class _Number(int):
    def __reduce__(self) -> tuple[type, tuple[int]]:
        """A file or another process gets a plain number."""
        return int, (self + 0,)


class _OfSize(_Number):
    """The world size, or what comes of it in `index % size` and `size - 1`."""

    def __rmod__(self, other: int) -> Any:
        return _OfSize(other % int(self)) if isinstance(other, int) else NotImplemented

    def __sub__(self, other: int) -> Any:
        return _OfSize(int(self) - other) if isinstance(other, int) else NotImplemented


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    return lambda rank, other: compare(
        0 if isinstance(other, _OfSize) else int(rank),
        int(other) if isinstance(other, _Number) else other,
    )


class _OtherRank(_Number):
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __int__(self) -> int:
        """A script that keeps its rank finds out when this worker has become the main one."""
        return int(not sharing.is_main)

    def __hash__(self) -> int:
        return int(self)

    def __bool__(self) -> bool:
        return bool(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_called_by_script() -> bool:
    """Looks past the properties that hand the question on."""
    frame = inspect.currentframe()
    while frame is not None:
        if (package := _package_of(frame)) not in _LIBRARIES:
            return True
        if package != "paceline" and frame.f_code.co_name not in _PROPERTIES:
            break
        frame = frame.f_back
    return False


def after_training() -> None:
    """The script's running functions may know their rank already, or read it from an attribute."""
    own = (each for each in source.frames() if _package_of(each) not in _LIBRARIES)
    if any(not NAMES.isdisjoint(each.f_code.co_names) for each in own):
        sharing.insist_on_finishing()


def is_main() -> bool:
    """What a script does by this answer after the training, no other worker does again."""
    if sharing.has_trained and sharing.is_shared and is_called_by_script():
        sharing.insist_on_finishing()
    return sharing.is_main


def rank(for_libraries: int) -> int:
    return for_libraries if is_main() or not is_called_by_script() else _OtherRank(0)


def world_size() -> int:
    return 1 if sharing.is_main or not is_called_by_script() else _OfSize(1)

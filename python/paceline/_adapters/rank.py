"""The rank that a script sees, in a framework that believes it runs alone.

A script asks for its rank for two reasons. To divide its data, every worker must be rank 0 of 1,
and so keep all of it. To choose who writes, only the main one may be 0. So the rank of the others
is 1 where it is printed or compared with a constant, and else 0.
"""

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from paceline._adapters.habits import FRAMEWORKS
from paceline._adapters.sharing import sharing
from paceline._script import source

NAMES = {"is_world_process_zero", "is_local_process_zero", "should_save", "should_log"}
NAMES |= {"process_index", "local_process_index", "is_main_process", "is_local_main_process"}
NAMES |= {"on_main_process", "is_global_zero", "rank_zero_only", "global_rank", "local_rank"}
"""Code that has one of these may act for rank 0 alone."""
_LIBRARIES = {*FRAMEWORKS, "accelerate", "trl", "peft", "paceline"}
_SIZES = {"world_size", "num_processes", "num_devices"}


@functools.cache
def _has_constant(code: CodeType, offset: int) -> bool:
    """Tells whether the comparison there is one such as `rank == 0` or `MAIN == self.rank`."""
    before = [each for each in dis.get_instructions(code) if each.offset < offset]
    operands = [each for each in before if each.opname != "LOAD_ATTR"][-2:]
    if not operands or not operands[-1].opname.startswith("LOAD_"):
        return False
    return any(
        each.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        or (each.opname in ("LOAD_GLOBAL", "LOAD_NAME") and each.argval.isupper())
        for each in operands
    )


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def method(rank: Any, other: Any) -> bool:
        frame = sys._getframe(1)
        return compare(rank.shown if _has_constant(frame.f_code, frame.f_lasti) else 0, other)

    return method


class _OtherRank(int):
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    @property
    def shown(self) -> int:
        """A script that keeps its rank finds out when this worker has become the main one."""
        return int(not sharing.is_main)

    def __int__(self) -> int:
        return self.shown if _SIZES.isdisjoint(sys._getframe(1).f_code.co_names) else 0

    def __hash__(self) -> int:
        return self.shown

    def __bool__(self) -> bool:
        return bool(self.shown)

    def __repr__(self) -> str:
        return repr(self.shown)

    def __format__(self, spec: str) -> str:
        return format(self.shown, spec)

    def __mod__(self, _: Any) -> Any:
        return self

    __deepcopy__ = __mod__

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """A loader's process gets a plain number, to divide its data by."""
        return int, (0,)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_called_by_script() -> bool:
    """Looks past the properties that hand the question on."""
    frame = inspect.currentframe()
    while frame is not None:
        if (package := _package_of(frame)) not in _LIBRARIES:
            return True
        if package != "paceline" and frame.f_code.co_name not in NAMES:
            break
        frame = frame.f_back
    return False


def after_training() -> None:
    """The script's running functions may know their rank already, or read it from an attribute."""
    own = (each for each in source.frames() if _package_of(each) not in _LIBRARIES)
    if any(not NAMES.isdisjoint(each.f_code.co_names) for each in own):
        sharing.insist_on_finishing()
        if sharing.is_main and not sharing.began_as_main:
            print(
                "paceline: this worker has become rank 0 during the training, and lacks what the "
                "script has made for rank 0 before it; if the rest fails for that, run the same "
                "command again",
                file=sys.stderr,
            )


def is_main() -> bool:
    """What a script does by this answer after the training, no other worker does again."""
    if sharing.has_trained and sharing.is_shared and is_called_by_script():
        sharing.insist_on_finishing()
    return sharing.is_main


def rank(for_libraries: int) -> int:
    return for_libraries if is_main() or not is_called_by_script() else _OtherRank(0)

"""Notices a script that keeps the iterator of job.steps(), so that a `break` closes nothing."""

import gc
import weakref
from types import FrameType, FunctionType, ModuleType

from paceline._guards.last_update import LastUpdate
from paceline._process.environment import is_supervised
from paceline._replica.replica import Replica
from paceline._script import source
from paceline._script.turns import lines_now

# The search goes this far from a variable, and into no larger container.
_DEEPEST, _MOST_ITEMS = 6, 256
_OPAQUE = (type, ModuleType, FunctionType, FrameType)


def is_kept(generator: object) -> bool:
    """Tells whether a variable of the script holds the generator, as through `enumerate`."""
    frames = list(source.callers())
    tables = [*map(source.locals_of, frames), *(each.f_globals for each in frames)]
    level = [value for table in tables for value in table.values()]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        fresh = {id(e): e for e in level if id(e) not in seen and not issubclass(type(e), _OPAQUE)}
        if id(generator) in fresh:
            return True
        seen |= fresh.keys()
        held = map(gc.get_referents, fresh.values())
        level = [item for items in held if len(items) <= _MOST_ITEMS for item in items]
    return False


class KeptIterator:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._at_start = lines_now()
        self._unchecked: weakref.ref[object] | None = None
        self.last_update: LastUpdate | None = None

    def begin_loop(self, generator: object) -> None:
        """In async mode the servers have the state, whatever the script does to its copy."""
        if is_supervised() and not self._replica.handle.is_async and self.last_update is None:
            self._unchecked = weakref.ref(generator)

    def begin_passes(self) -> None:
        if self._unchecked is not None and is_kept(self._unchecked()):
            self.last_update = LastUpdate(self._replica, self._at_start)
        self._unchecked = None
        if self.last_update is not None:
            self.last_update.before_passes()

    def after_result(self) -> None:
        if self.last_update is not None:
            self.last_update.drop()

    def after_update(self) -> None:
        if self.last_update is not None:
            self.last_update.after_update()

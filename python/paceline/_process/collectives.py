"""The frameworks' own process groups in a worker: how they form, and who hears of their calls.

A group has fixed ranks and a job has not, so a worker that is restarted or joins cannot be in the
group of the others. It gets a stand-in, which has its rank and lets barriers pass.
"""

import functools
import os
import re
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from paceline._binding.group import world_group
from paceline._errors import Error
from paceline._process.environment import is_supervised, rank, world_size

# Both frameworks' groups name their operations like this, with many suffixes.
_OPERATION = re.compile(
    "_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|send|recv|(monitored_)?barrier)"
)

_listener: Callable[[], Callable[[str], None] | None] | None = None


class Passed:
    """The task of a barrier that has nobody to wait for."""

    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    is_completed = wait


def is_operation(name: str) -> bool:
    return _OPERATION.match(name) is not None


def is_late(size: int) -> bool:
    """Whether the other ranks of a group of this size have gone on to the job's steps."""
    return size > 1 and is_supervised() and os.environ.get("PACELINE_LATE") == "1"


def late_error() -> Error:
    return Error(
        "this worker was restarted or has joined, so the others are not in its process group, and "
        "only a barrier can do without them; remove the group's other operations, and share values "
        "with job.map()"
    )


def note_rendezvous(own_rank: int, size: int, port: str | None) -> None:
    """Tells the broker that the ranks are fixed, unless it sees that by their use of its port."""
    is_own = port != os.environ.get("PACELINE_STORE_PORT")
    if is_supervised() and is_own and size > 1 and (own_rank, size) == (rank(), world_size()):
        world_group()


def listen(method: Callable[[str], None]) -> None:
    """The method gets each guarded operation's name before that starts, and may raise."""
    global _listener
    _listener = weakref.WeakMethod(method)


def _try_barrier(begin: Callable[[], Any]) -> Any:
    """A death that the job has survived must not fail the script at a barrier after the loop."""
    try:
        task = begin()
        if task is not None:
            task.wait()
    except (RuntimeError, OSError) as error:
        warnings.warn(
            f"a barrier has waited for nobody, since its process group has ended: {error}",
            stacklevel=1,
        )
        return Passed()
    return task


def guard(owner: Any, attribute: str, size_of: Callable[[Any], int], name: str = "") -> None:
    """`size_of` gets the call's first argument, and returns the number of ranks that take part."""
    plain = getattr(owner, attribute)

    @functools.wraps(plain)
    def guarded(first: Any, *arguments: Any, **keywords: Any) -> Any:
        if size_of(first) <= 1:
            return plain(first, *arguments, **keywords)
        if _listener is not None and (listener := _listener()) is not None:
            listener(name or f"{attribute.lstrip('_')}()")
        if attribute == "barrier":
            return _try_barrier(lambda: plain(first, *arguments, **keywords))
        return plain(first, *arguments, **keywords)

    setattr(owner, attribute, guarded)


def guard_operations(group_class: type) -> None:
    for attribute in filter(is_operation, list(vars(group_class))):
        guard(group_class, attribute, lambda group: group.size())

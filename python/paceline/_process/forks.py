"""Lets objects prepare for a fork, without being kept alive by that."""

import os
import threading
import weakref
from collections.abc import Callable

# Each with the thread that uses its object.
_methods: dict[weakref.WeakMethod[Callable[[], None]], int] = {}


def before_fork(method: Callable[[], None]) -> None:
    """Calls the method whenever the present thread is about to fork."""
    _methods[weakref.WeakMethod(method, lambda dead: _methods.pop(dead, None))] = (
        threading.get_ident()
    )


def _prepare() -> None:
    for reference, thread in _methods.copy().items():
        if thread == threading.get_ident() and (method := reference()):
            method()


os.register_at_fork(before=_prepare)

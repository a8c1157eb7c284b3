"""Hooks on the user's objects, which neither keep the job alive nor end up in copies."""

import functools
import weakref
from collections.abc import Callable
from typing import Any


def weak_hook(method: Callable[..., None], *first: Any) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*more: Any) -> None:
        if (alive := reference()) is not None:
            alive(*first, *more)

    return call


class _HookedMethod:
    def __init__(
        self, owner: Any, name: str, before: Callable[..., None], after: Callable[[Any], None]
    ) -> None:
        self._owner = owner
        self._name = name
        self._before = before
        self._after = after
        self.__wrapped__ = getattr(owner, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._before(*arguments, *keywords.values())
        result = self.__wrapped__(*arguments, **keywords)
        self._after(result)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the owner gets its own plain method."""
        return functools.partial, (getattr(type(self._owner), self._name), self._owner)


def hook_method(
    owner: Any,
    name: str,
    before: Callable[..., None],
    after: Callable[[Any], None] = lambda _: None,
) -> None:
    """`before` gets the call's arguments, and `after` its result."""
    if hasattr(owner, name):
        setattr(owner, name, _HookedMethod(owner, name, before, after))

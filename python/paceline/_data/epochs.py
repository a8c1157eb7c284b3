"""Tells a dataset its epoch, also in a worker that has missed the epoch's first step."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

from paceline._frameworks.base import Stateful

# A dataset without set_epoch() often has such an attribute, which the script sets.
EPOCH_NAMES = ("epoch", "_epoch", "current_epoch", "cur_epoch")
_DEEPEST = 8


def wrapped_in(data: Any, depth: int = 0) -> Iterator[Any]:
    """Yields the dataset, and those that it wraps unless it has a set_epoch() to tell them."""
    yield data
    if depth < _DEEPEST and not callable(getattr(data, "set_epoch", None)):
        own = getattr(data, "__dict__", {})
        several = own.get("datasets")
        for inner in (own.get("dataset"), *(several if isinstance(several, list | tuple) else ())):
            if inner is not None:
                yield from wrapped_in(inner, depth + 1)


class Epochs:
    def __init__(self, data: Any) -> None:
        found = list({id(each): each for each in wrapped_in(data)}.values())
        self._listeners = [each for each in found if callable(getattr(each, "set_epoch", None))]
        self._others = [e for e in found if hasattr(e, "__dict__") and not hasattr(e, "set_epoch")]

    def tell(self, epoch: int) -> None:
        for each in self._listeners:
            each.set_epoch(epoch)

    def state(self) -> Stateful | None:
        """The script may set such an attribute for the first time in any step."""

        def get() -> list[dict[str, Any]]:
            owners = map(vars, self._others)
            return [
                {name: own[name] for name in EPOCH_NAMES if isinstance(own.get(name), Integral)}
                for own in owners
            ]

        def load(values: list[dict[str, Any]]) -> None:
            for owner, old, new in zip(self._others, get(), values, strict=False):
                for name in old.keys() - new.keys():
                    if hasattr(type(owner), name):
                        delattr(owner, name)
                for name in new.keys() & EPOCH_NAMES:
                    setattr(owner, name, new[name])

        return Stateful(get, load) if self._others else None

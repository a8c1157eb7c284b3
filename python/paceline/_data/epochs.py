"""Tells a dataset its epoch, also in a worker that has missed the epoch's first step."""

from collections.abc import Iterator
from typing import Any

from paceline._frameworks.base import Stateful

# A dataset without set_epoch() often has such an attribute, which the script sets.
_ATTRIBUTES = ("epoch", "_epoch", "current_epoch", "cur_epoch")
_DEEPEST = 8


def _find(data: Any, depth: int = 0) -> Iterator[Any]:
    """Yields the dataset, and those that it wraps unless it has a set_epoch() to tell them."""
    yield data
    if depth < _DEEPEST and not callable(getattr(data, "set_epoch", None)):
        own = getattr(data, "__dict__", {})
        several = own.get("datasets")
        for inner in (own.get("dataset"), *(several if isinstance(several, list | tuple) else ())):
            if inner is not None:
                yield from _find(inner, depth + 1)


class Epochs:
    def __init__(self, data: Any) -> None:
        found = list({id(each): each for each in _find(data)}.values())
        self._listeners = [each for each in found if callable(getattr(each, "set_epoch", None))]
        self._attributes = [
            (each, name)
            for each in found
            if not hasattr(each, "set_epoch")
            for name in _ATTRIBUTES
            if isinstance(getattr(each, "__dict__", {}).get(name, ""), int | None)
        ]

    def tell(self, epoch: int) -> None:
        for each in self._listeners:
            each.set_epoch(epoch)

    def state(self) -> Stateful | None:
        def load(values: list[Any]) -> None:
            for (owner, name), value in zip(self._attributes, values, strict=False):
                setattr(owner, name, value)

        if not self._attributes:
            return None
        return Stateful(lambda: [getattr(*each) for each in self._attributes], load)

"""Notices what an evaluation's batches do that cannot be put together from the workers' parts.

Every worker then evaluates all batches, which is slower and gives the plain framework's result.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from paceline._adapters.effects import Effects
from paceline._adapters.habits import writes_of
from paceline._adapters.holders import Holder, Holders


def _marks(model: Any) -> dict[str, tuple[int, int]]:
    found = model.named_buffers()
    return {name: (id(each), 0 if each.is_inference() else each._version) for name, each in found}


@contextlib.contextmanager
def watching_modules(model: Any, covered: list[Holder], causes: list[str]) -> Iterator[None]:
    """Adds a cause if a buffer changes, or if a module that is no holder gathers something."""
    known = {id(each.owner) for each in covered}
    own = [
        Holder(name or "the model", each, [key for key in vars(each) if key not in written])
        for name, each in model.named_modules()
        if id(each) not in known and (written := writes_of(each.__class__).gathering)
    ]
    effects, before = Effects(Holders(own, model, []), True), _marks(model)
    effects.begin(None)
    yield
    causes += (".".join(path[:2]) for _, path, _ in effects.end())
    causes += effects.unshared
    causes += (name for name, mark in _marks(model).items() if before.get(name, mark) != mark)

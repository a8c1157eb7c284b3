"""Finds the random generators that a script has made itself, so that the job can seed them."""

import inspect
from collections.abc import Callable
from typing import Any

from paceline._frameworks.base import Framework

# The search reaches a transform's generator through wrapped datasets, and leaves out the samples.
_DEEPEST, _MOST_ITEMS = 7, 64


def _parts_of(value: Any, framework: Framework, enters: Callable[[Any], bool]) -> dict[Any, Any]:
    if isinstance(value, dict | list | tuple):
        is_short = len(value) <= _MOST_ITEMS
        return {} if not is_short else value if isinstance(value, dict) else dict(enumerate(value))
    is_opaque = inspect.ismodule(value) or inspect.isclass(value) or framework.is_tensor(value)
    if is_opaque or not enters(value):
        return {}
    methods = (inspect.getattr_static(type(value), n, None) for n in ("__getitem__", "__call__"))
    functions = list(filter(inspect.isfunction, (value, *methods)))
    used = {name: f.__globals__.get(name) for f in functions for name in f.__code__.co_names}
    return used | dict(getattr(value, "__dict__", {}))


def own_generators(
    named: dict[str, Any], framework: Framework, enters: Callable[[Any], bool] = lambda _: True
) -> dict[str, Any]:
    """Names each by the way to it, which is the same in every process."""
    seen: dict[int, tuple[str, Any]] = {}
    level = sorted(named.items())
    for _ in range(_DEEPEST):
        fresh = [each for each in level if seen.setdefault(id(each[1]), each) is each]
        parts = ((path, _parts_of(value, framework, enters)) for path, value in fresh)
        level = [(f"{path}/{key}", part) for path, found in parts for key, part in found.items()]
    return {path: each for path, each in seen.values() if framework.state_of_generator(each)}

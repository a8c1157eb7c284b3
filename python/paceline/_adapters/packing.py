"""Turns the values that workers pass each other into bytes, and back."""

import copy
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from paceline._binding.abi import Kind
from paceline._frameworks.torch import Torch
from paceline._replica import tree

_FRAMEWORK = Torch()
_JSON = b"j"
_SCALARS = (type(None), bool, int, float, str)


class OnGpu(NamedTuple):
    """The receiver puts this tensor on its own GPU."""

    tensor: Any


class Extent(NamedTuple):
    values: int
    arrays: int
    elements: int


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """A mapping that is no dict, such as a BatchEncoding, becomes one."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        items = {key: _mapped(each, function) for key, each in value.items()}
        if not type(value).__module__.startswith("collections") or not isinstance(value, dict):
            return items
        same = copy.copy(value)
        # A Counter's update() would add them.
        for key, each in items.items():
            same[key] = each
        return same
    if isinstance(value, list | tuple) and not isinstance(value, OnGpu):
        plain: Any = list if isinstance(value, list) else tuple
        kind = getattr(type(value), "_make", plain)
        return kind([_mapped(each, function) for each in value])
    return function(value)


def _for_travel(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return OnGpu(value.detach()) if value.is_cuda else value.detach()


def _on_arrival(value: Any) -> Any:
    return value.tensor.cuda() if isinstance(value, OnGpu) else value


def _is_json(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    return type(value) in _SCALARS


def pack(name: str, value: Any) -> bytes:
    """Raises a TypeError that names the first part that cannot travel."""
    # Every pass has a value, and JSON is far quicker for the usual few numbers.
    if _is_json(value):
        return _JSON + json.dumps(value).encode()
    return tree.encode(name, _mapped(value, _for_travel), _FRAMEWORK)


def unpack(data: bytes) -> Any:
    if data.startswith(_JSON):
        return json.loads(data[1:])
    return _mapped(tree.decode(data, _FRAMEWORK), _on_arrival)


def extent_of(value: Any) -> Extent | None:
    """None for a value that cannot travel."""
    if type(value) in _SCALARS:
        return Extent(1, 0, 0)
    try:
        nodes = tree.flatten({"": _mapped(value, lambda each: each)}, _FRAMEWORK)
    except (TypeError, RecursionError):
        return None
    shapes = [each.value.shape for each in nodes if each.kind == Kind.TENSOR]
    return Extent(len(nodes), len(shapes), sum(map(math.prod, shapes)))


def copied_to_host(value: Any) -> Any:
    def copied(each: Any) -> Any:
        return each.detach().to("cpu", copy=True) if torch.is_tensor(each) else copy.copy(each)

    return _mapped(value, copied)


def what_travels(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in values.items() if extent_of(each) is not None}

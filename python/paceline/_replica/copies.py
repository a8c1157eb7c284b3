"""Copies the values of a state, with or without the memory of their tensors."""

import copy
from collections.abc import Callable
from typing import Any

from paceline._frameworks.base import Framework, Tensor

_SCALARS = {bool, int, float, str, type(None)}


def identity_of(tensor: Tensor) -> tuple[Any, ...]:
    """A state_dict() gives a new alias of a tensor each time."""
    return tensor.data_ptr(), tuple(tensor.shape), tensor.dtype


def mapped(value: Any, framework: Framework, on_tensor: Callable[[Tensor], Tensor]) -> Any:
    """Returns a copy of the value, in which `on_tensor` has replaced each tensor."""

    def walk(item: Any) -> Any:
        if type(item) in _SCALARS:
            return item
        if framework.is_tensor(item):
            return on_tensor(item)
        if isinstance(item, dict):
            twin = copy.copy(item)
            for key, inner in item.items():
                twin[key] = walk(inner)
            return twin
        if isinstance(item, list | tuple):
            is_flat = _SCALARS.issuperset(map(type, item))
            return getattr(item, "_make", type(item))(item if is_flat else map(walk, item))
        return item if callable(item) else copy.deepcopy(item)

    return walk(value)


def substituted(value: Any, framework: Framework, pairs: list[tuple[Tensor, Tensor]]) -> Any:
    """Returns a copy in which the second tensor of each pair stands for the first."""
    others = {identity_of(old): new for old, new in pairs if framework.is_readable(old)}

    def choose(tensor: Tensor) -> Tensor:
        return others.get(identity_of(tensor), tensor) if framework.is_readable(tensor) else tensor

    return mapped(value, framework, choose)


def copied(value: Any, framework: Framework, to_host: bool) -> Any:
    """Tied weights stay tied."""
    made: dict[object, Tensor] = {}

    def clone(tensor: Tensor) -> Tensor:
        key = identity_of(tensor) if framework.is_readable(tensor) else id(tensor)
        if key not in made:
            moved = framework.to_host(tensor) if to_host else tensor
            made[key] = tensor.detach().clone() if moved is tensor else moved
        return made[key]

    return mapped(value, framework, clone)

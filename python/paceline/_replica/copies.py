"""Copies the values of a state, with or without the memory of their tensors."""

import copy
import operator
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from paceline._frameworks.base import Framework, Tensor

_SCALARS = {bool, int, float, str, type(None)}
_LONG, _RECENT = 256, 16


def identity_of(tensor: Tensor) -> tuple[Any, ...]:
    """A state_dict() gives a new alias of a tensor each time."""
    return tensor.data_ptr(), tuple(tensor.shape), tensor.dtype, tensor.is_contiguous()


def mapped(
    value: Any,
    framework: Framework,
    on_tensor: Callable[[Tensor], Tensor],
    on_array: Callable[[Any], Any] | None = None,
) -> Any:
    """Returns a copy of the value, in which `on_tensor` has replaced each tensor.

    With `on_array` the copy is quick. That function then replaces each NumPy array, and a long
    sequence is taken for a history, whose older items stay as they are.
    """

    def walk(item: Any) -> Any:
        if type(item) in _SCALARS:
            return item
        if framework.is_tensor(item):
            return on_tensor(item)
        if isinstance(item, dict):
            twin = copy.copy(item)
            if not _SCALARS.issuperset(map(type, item.values())):
                for key, inner in item.items():
                    twin[key] = walk(inner)
            return twin
        if on_array is not None and isinstance(item, np.ndarray):
            return on_array(item)
        if on_array is not None and isinstance(item, list | deque | set) and len(item) > _LONG:
            if isinstance(item, list) and not framework.is_tensor(item[0]):
                return item[:-_RECENT] + walk(item[-_RECENT:])
            if not isinstance(item, list):
                return copy.copy(item)
        if isinstance(item, list | tuple):
            return getattr(item, "_make", type(item))(map(walk, item))
        return item if callable(item) else copy.deepcopy(item)

    return walk(value)


def have_equal_tensors(one: Any, other: Any, framework: Framework) -> bool:
    ones: list[Tensor] = []
    others: list[Tensor] = []
    mapped(one, framework, ones.append)
    mapped(other, framework, others.append)
    pairs = (list(pair) for pair in zip(ones, others, strict=False))
    readable = (pair for pair in pairs if all(map(framework.is_readable, pair)))
    return len(ones) == len(others) and all(operator.eq(*framework.bytes_of(e)) for e in readable)


def substituted(value: Any, framework: Framework, pairs: list[tuple[Tensor, Tensor]]) -> Any:
    """Returns a copy in which the second tensor of each pair stands for the first."""
    others = {identity_of(old): new for old, new in pairs if framework.is_readable(old)}

    def choose(tensor: Tensor) -> Tensor:
        return others.get(identity_of(tensor), tensor) if framework.is_readable(tensor) else tensor

    return mapped(value, framework, choose)


def copied(value: Any, framework: Framework, to_host: bool, spared: Iterable[Tensor] = ()) -> Any:
    """Tied weights stay tied, and the `spared` tensors are not copied."""
    made: dict[object, Tensor] = {identity_of(each): each.detach() for each in spared}

    def clone(tensor: Tensor) -> Tensor:
        can_be_tied = framework.is_readable(tensor) and tensor.is_contiguous()
        key = identity_of(tensor) if can_be_tied else object()
        if key not in made:
            moved = framework.to_host(tensor) if to_host else tensor
            made[key] = tensor.detach().clone() if moved is tensor else moved
        return made[key]

    return mapped(value, framework, clone)

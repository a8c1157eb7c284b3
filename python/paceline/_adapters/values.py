"""Compares and changes single values, for `effects.py`."""

import contextlib
import numbers
from collections import deque
from collections.abc import Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from paceline._adapters.habits import NAMES_IN_FORMULAS
from paceline._adapters.patching import ABSENT


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def is_amount(value: Any) -> bool:
    return is_array(value) or (isinstance(value, numbers.Number) and not isinstance(value, bool))


def item(container: Any, key: Any) -> Any:
    return container[key] if isinstance(container, list) else dict.get(container, key, ABSENT)


def value_of(formula: CodeType, attributes: Any) -> Any:
    """The formula is of any class that has such an attribute, and so may not fit."""
    with contextlib.suppress(Exception):
        return eval(formula, {**NAMES_IN_FORMULAS, "self": SimpleNamespace(**attributes)})
    return ABSENT


def is_same(one: Any, other: Any) -> bool:
    if not (is_amount(one) and is_amount(other)) or np.shape(one) != np.shape(other):
        return False
    return bool(torch.as_tensor(one == other).all())


def rows_after(old: Any, now: Any) -> Any:
    if not is_array(now) or now.ndim == 0:
        return None
    count = 0 if old is None or old is ABSENT else len(old)
    return now[count:] if count == 0 or is_same(now[:count], old) else None


def refill(items: Any, old: Any) -> None:
    items.clear()
    (items.update if isinstance(items, set) else items.extend)(old)


def begins_with(items: Any, start: Any) -> bool:
    is_long_enough = isinstance(start, list | deque) and len(items) >= len(start)
    return is_long_enough and all(a is b for a, b in zip(items, start, strict=False))


def items_added(old: Any, now: Any) -> Any:
    """None if some have gone or changed, or if that cannot be told."""
    if isinstance(now, set):
        return now - old if now >= old else None
    if not isinstance(now, deque) or len(now) != now.maxlen:
        return list(now)[len(old) :] if begins_with(now, old) else None
    ends = (list(old)[dropped:] for dropped in range(len(old) + 1))
    kept = len(next(each for each in ends if begins_with(now, each)))
    # The same object in several places, such as True, hides how far the window has moved.
    is_certain = kept < len(now) and all(len(set(map(id, e))) == len(e) for e in (old, now))
    return list(now)[kept:] if is_certain else None


def has_changed(items: Iterator[Any]) -> bool:
    """For an iterator of a deque, which knows that even if the items are the same objects."""
    try:
        next(items, None)
    except RuntimeError:
        return True
    return False


def put(container: Any, key: Any, value: Any) -> None:
    if value is not ABSENT:
        container[key] = value
    elif key in container:
        del container[key]


def apply(kind: str, container: Any, key: Any, operand: Any) -> None:
    old = item(container, key)
    if kind == "delete":
        put(container, key, ABSENT)
    elif kind == "set" or old is ABSENT or old is None:
        container[key] = operand
    elif kind == "add":
        container[key] = old + operand
    elif kind == "join":
        join = torch.cat if torch.is_tensor(operand) else np.concatenate
        container[key] = join([old, operand]) if len(old) else operand
    elif kind in ("max", "min") and np.ndim(operand):
        container[key] = operand.clip(**{"min" if kind == "max" else "max": old})
    elif kind in ("max", "min"):
        container[key] = (max if kind == "max" else min)(old, operand)
    elif kind == "extend":
        (old.update if isinstance(old, set) else old.extend)(operand)
    elif kind == "put":
        old[tuple(operand[0])] = operand[1]

"""Compares and changes single values, for `effects.py`."""

import contextlib
import math
import numbers
from collections import deque
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from paceline._adapters.habits import FUNCTIONS_OF_FORMULAS
from paceline._adapters.patching import ABSENT


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def is_amount(value: Any) -> bool:
    return is_array(value) or (isinstance(value, numbers.Number) and not isinstance(value, bool))


def item(container: Any, key: Any) -> Any:
    return container[key] if isinstance(container, list) else dict.get(container, key, ABSENT)


def value_of(formula: CodeType, attributes: Any) -> Any:
    """The formula is of any class that has such an attribute, and so may not fit."""
    with contextlib.suppress(AttributeError, ArithmeticError, LookupError, TypeError, ValueError):
        return eval(formula, {**FUNCTIONS_OF_FORMULAS, "self": SimpleNamespace(**attributes)})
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


def holds_arrays(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_arrays, value))
    return is_array(value) and math.prod(value.shape) > 1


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
    elif kind in ("max", "min"):
        if torch.is_tensor(operand):
            container[key] = getattr(torch, f"{kind}imum")(
                torch.as_tensor(old).to(operand), operand
            )
        elif is_array(operand):
            container[key] = getattr(np, f"{kind}imum")(old, operand)
        else:
            container[key] = {"max": max, "min": min}[kind](old, operand)
    elif kind == "extend":
        (old.update if isinstance(old, set) else old.extend)(operand)
    elif kind == "put":
        old[tuple(operand[0])] = operand[1]

"""One number for a constant's values, which changes with any of them and hardly with rounding."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline._frameworks.base import Framework

MOST_PARTS = 64
_SAMPLED_ELEMENTS = 256
_FEWEST_NUMBERS = 4
# What rounding leaves of a zero is far below this.
_SMALL = 1e-3


def _is_numbers(value: Any) -> bool:
    """An integer, or a short list of them, is often the number of a rank or a device."""
    if isinstance(value, list | tuple):
        kinds = set(map(type, value[:_SAMPLED_ELEMENTS]))
        return kinds <= {int, float} and (float in kinds or len(value) >= _FEWEST_NUMBERS)
    return isinstance(value, float | np.floating) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    )


def parts_of(value: Any, framework: Framework) -> Iterator[Any]:
    """Yields tensors, arrays, floats and lists of numbers.

    A module's buffers are left out: a BatchNorm's statistics move without being used.
    """
    items: Any = [value]
    if framework.is_module(value):
        items = (tensor for _, tensor in framework.parameters(value))
    elif isinstance(value, list | tuple | dict) and not _is_numbers(value):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, MOST_PARTS)
    # A dict of settings may have a float that the training never reads.
    return (
        each
        for each in items
        if framework.is_readable(each)
        or (_is_numbers(each) and (each is value or isinstance(each, np.ndarray)))
    )


def address_of(part: Any) -> int | None:
    if isinstance(part, np.ndarray):
        return int(part.ctypes.data)
    return int(part.data_ptr()) if hasattr(part, "data_ptr") else None


def project(part: Any, framework: Framework) -> float:
    values: Any
    if isinstance(part, np.ndarray):
        values = np.float64(part.flat[:: part.size // _SAMPLED_ELEMENTS | 1])
    elif framework.is_tensor(part):
        kind = "complex128" if "complex" in framework.dtype_of(part) else "float64"
        values = framework.to_numpy(framework.sample_of(part, _SAMPLED_ELEMENTS), kind)
    else:
        values = np.array(
            part[:_SAMPLED_ELEMENTS] if isinstance(part, list | tuple) else part, "f8"
        )
    values = np.ravel(values).real
    values = np.where(np.abs(values) < 1e30, values, 0)
    weights = np.random.RandomState(0).uniform(-1, 1, values.size)
    size = np.linalg.norm(values)
    return float(weights @ values / (size + _SMALL) + np.log1p(size / _SMALL))

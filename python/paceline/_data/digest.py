"""A digest of some samples, which shows whether two workers or two starts have the same data.

Each sample is loaded more than once from the same seed. A part of the samples that still varies
has a generator that the job cannot seed, and stands as question marks, which match anything. So do
the samples for which there was no time, and numbers that another machine might round the other way.
"""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from paceline._frameworks.base import Framework

# Each round has its own samples, and loads each of them so many times.
_ROUNDS = ((4, 4), (12, 2), (48, 2), (448, 2))
_SECONDS = 1.0
# A sample's first parts, such as its image and its label, are compared apart.
_PARTS = 4
UNKNOWN = "?" * 12
_MOST_FLOATS = 512
_DEEPEST = 6
_NO_FLOATS = np.empty(0)


class _Part(NamedTuple):
    exact: bytes
    floats: Any

    def equals(self, other: "_Part") -> bool:
        return self.exact == other.exact and np.array_equal(self.floats, other.floats)


def _leaves(value: Any, framework: Framework, depth: int = 0) -> Iterator[Any]:
    """Yields bytes and arrays."""
    if framework.is_tensor(value) and not framework.problem_with(value):
        kind = framework.dtype_of(value)
        wide = "complex128" if "complex" in kind else "float64" if "float" in kind else "int64"
        yield framework.to_numpy(value, wide)
    elif isinstance(value, str | os.PathLike):
        # Each machine may keep the same files in another folder.
        text = str(value)
        yield (os.path.basename(text) if text.startswith("/") else text).encode(errors="replace")
    elif isinstance(value, bytes | bytearray):
        yield bytes(value)
    elif depth < _DEEPEST and (plain := _as_plain(value)) is not None:
        yield from _leaves(plain, framework, depth + 1)
    elif _is_numeric(value):
        yield np.asarray(value)
    elif depth < _DEEPEST and isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves(value[key], framework, depth + 1)
    elif depth < _DEEPEST and isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, framework, depth + 1)
    elif depth < _DEEPEST and hasattr(value, "__dict__") and not callable(value):
        yield from _leaves(vars(value), framework, depth + 2)


def _as_plain(value: Any) -> Any:
    """For an array of objects, a table of Arrow, and the encoding of a tokenizer."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind == "O" else None
    if hasattr(type(value), "to_pylist"):
        return value.to_pylist()
    return value.ids if hasattr(type(value), "ids") else None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > _PARTS and set(map(type, value)) <= {int, float}
    return isinstance(value, int | float) or hasattr(value, "__array_interface__")


def _parts_of(sample: Any, framework: Framework) -> list[_Part]:
    hashes = [hashlib.blake2b(digest_size=8) for _ in range(_PARTS)]
    floats: list[list[Any]] = [[] for _ in range(_PARTS)]
    for number, leaf in enumerate(_leaves(sample, framework)):
        part = min(number, _PARTS - 1)
        if isinstance(leaf, bytes):
            hashes[part].update(leaf)
            continue
        hashes[part].update(repr(leaf.shape).encode())
        if leaf.dtype.kind in "fc":
            values = np.where(np.isfinite(leaf), leaf, 0).real.astype("float64").ravel()
            starts = np.arange(0, values.size, 1 + values.size // _MOST_FLOATS)
            floats[part].append(np.add.reduceat(values, starts) if values.size else values)
        elif leaf.dtype.kind != "O":
            hashes[part].update(leaf.tobytes())
    return [_Part(h.digest(), _joined(f)) for h, f in zip(hashes, floats, strict=True)]


def _joined(arrays: list[Any]) -> Any:
    return np.concatenate(arrays) if arrays else _NO_FLOATS


def _rounded(number: float) -> str:
    is_near_border = not math.isfinite(number) or abs(number % 1 - 0.5) < 0.02
    return "??" if is_near_border else f"{round(number) % 256:02x}"


def _text_of(parts: list[_Part]) -> str:
    exact = hashlib.blake2b(b"".join(each.exact for each in parts), digest_size=3).hexdigest()
    values = _joined([each.floats for each in parts if each.floats.size])
    if not values.size or (size := float(np.linalg.norm(values))) == 0:
        return exact + "0" * 6
    # Random projections change with any value and with the order, and hardly with rounding.
    values = values - values.mean()
    weights = np.random.RandomState(0).uniform(-1, 1, (2, values.size))
    projections = weights @ values / (np.linalg.norm(values) + size / 100)
    return exact + "".join(map(_rounded, (64 * math.log2(size), *(128 * projections))))


def of_sample(sample: Any, framework: Framework) -> str:
    return _text_of(_parts_of(sample, framework))


def agree(one: str, other: str) -> bool:
    return all(a == b or "?" in (a, b) for a, b in zip(one, other, strict=True))


def digest(length: int, load: Callable[[int], Any], framework: Framework) -> str:
    """`load(index)` seeds the generators, and returns a sample."""
    wanted = sum(count for count, _ in _ROUNDS)
    generator = np.random.RandomState(0)
    drawn = (
        generator.permutation(length)
        if length <= wanted
        else generator.randint(length, size=wanted)
    )
    indices = [int(index) for index in drawn]
    rounds, varies = [], [False] * _PARTS
    began, loads = time.monotonic(), 0
    for count, repeats in _ROUNDS:
        chosen, indices = indices[:count], indices[count:]
        spent = time.monotonic() - began
        if not chosen or (loads and spent * (1 + len(chosen) * repeats / loads) > _SECONDS):
            break
        try:
            runs = [[_parts_of(load(i), framework) for i in chosen] for _ in range(repeats)]
        except Exception:
            # The step that needs a bad sample shows its error, and names it.
            break
        loads += len(chosen) * repeats
        for first, *others in zip(*runs, strict=True):
            for part, (one, *rest) in enumerate(zip(first, *others, strict=True)):
                varies[part] |= not all(one.equals(each) for each in rest)
        rounds.append([_text_of([each[part] for each in runs[0]]) for part in range(_PARTS)])
    known = (UNKNOWN if varies[part] else text for each in rounds for part, text in enumerate(each))
    return "".join(known).ljust(len(_ROUNDS) * _PARTS * len(UNKNOWN), "?")

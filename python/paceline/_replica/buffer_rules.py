"""How the changes that a step's passes make to one buffer are combined."""

import ctypes
import fnmatch
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline._binding import abi, dtypes
from paceline._binding.abi import Role
from paceline._binding.handle import Handle
from paceline._frameworks.base import Buffer, Framework, Tensor

LOCAL = "local"
_RULES = ("sum", "mean", "max", "min", LOCAL)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or any(fnmatch.fnmatchcase(n, pattern) for n in (name, f".{name}"))


def check_rules(given: Mapping[str, str]) -> None:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f'buffers is {given!r:.60}; give a dict such as {{"n": "sum"}}')
    for pattern, rule in given.items():
        if rule not in _RULES:
            raise ValueError(f"buffers gives {pattern} the rule {rule!r}; use one of {_RULES}")


def choose_rules(
    buffers: list[Buffer], given: Mapping[str, str], framework: Framework, attributes: list[str]
) -> list[str | None]:
    """An exact name goes first, then the first pattern, then the framework's rule, then "*"."""
    for pattern, rule in given.items():
        known = [each.name for each in buffers] + (attributes if rule == LOCAL else [])
        if not any(matches(name, pattern) for name in known):
            names = ", ".join(each.name for each in buffers[:8]) or "none"
            raise ValueError(f"buffers names {pattern!r}, which is no buffer; there are: {names}")

    def choose(buffer: Buffer) -> str | None:
        found = (rule for key, rule in given.items() if key != "*" and matches(buffer.name, key))
        rule = given.get(buffer.name) or next(found, None) or framework.rule_for(buffer)
        rule = rule or given.get("*")
        if rule == LOCAL and buffer.is_saved:
            raise ValueError(
                f"the buffer {buffer.name} is saved, so it cannot be local to a worker; register "
                "it as not persistent"
            )
        return rule

    return list(map(choose, buffers))


def is_combinable(dtype: str) -> bool:
    return not dtype.startswith(("float8", "uint64", "complex"))


def _ordered(bits: Any) -> Any:
    """Maps the bits of doubles to integers in the same order, and back."""
    return bits ^ ((bits >> 63) & np.int64(2**63 - 1))


class Combiner:
    """One buffer's segment. The library averages floats and takes the maximum of integers as they
    are. Every other rule works on 64-bit values."""

    def __init__(self, handle: Handle, framework: Framework, name: str, rule: str, like: Tensor):
        self.rule = rule
        self._handle, self._framework = handle, framework
        self._dtype, self._shape = framework.dtype_of(like), tuple(like.shape)
        if not is_combinable(self._dtype):
            raise ValueError(f"the buffer {name} is {self._dtype}, which has no {rule}; widen it")
        self._is_float = self._dtype in dtypes.FLOATS
        self._wide = "float64" if self._is_float else "int64"
        self.is_plain = rule == ("mean" if self._is_float else "max")
        role = {"sum": Role.TOTAL, "mean": Role.AVERAGE}.get(rule, Role.MAXIMUM)
        self.sent = "int64" if role == Role.MAXIMUM else "float64"
        sent = self._dtype if self.is_plain else self.sent
        self.segment = handle.add_segment(name, role, sent, self._shape)

    def encode(self, tensor: Tensor, before: Tensor) -> bytes:
        """Returns what a pass adds to a segment that is not plain."""
        values = self.to_sent(tensor) if self.rule != "sum" else self._values(tensor)
        if self.rule == "sum":
            old = self._values(before)
            values = np.subtract(values, old, out=np.zeros_like(old), where=values != old)
        return bytes(values.astype(self.sent).tobytes())

    def to_sent(self, tensor: Tensor) -> Any:
        """Returns its values as a segment that is not plain has them."""
        values = self._values(tensor)
        if self.rule in ("max", "min"):
            values = _ordered(values.view(np.int64)) if self._is_float else values
            values = values if self.rule == "max" else ~values
        return values.astype(self.sent)

    def from_sent(self, values: Any, added_to: Tensor | None = None) -> Tensor:
        if self.rule in ("max", "min"):
            values = values if self.rule == "max" else ~values
            values = _ordered(values).view(np.float64) if self._is_float else values
        elif not self._is_float:
            values = np.rint(values).astype(np.int64)
        if added_to is not None:
            values = self._values(added_to) + values
        return self._framework.from_numpy(values.reshape(self._shape), self._dtype)

    def read(self, before: Tensor) -> Tensor | None:
        """Returns the buffer's value after the step, or None if no pass has changed it."""
        framework, touched = self._framework, ctypes.c_bool()
        if self.is_plain:
            value = framework.empty(self._dtype, self._shape, framework.gpu_of(before))
            self._handle.call(abi.pace_read, self.segment, value.data_ptr(), touched)
            return value if touched else None
        values = np.empty(self._shape, self.sent).reshape(-1)
        self._handle.call(abi.pace_read, self.segment, values.ctypes.data, touched)
        return self.from_sent(values, before if self.rule == "sum" else None) if touched else None

    def _values(self, tensor: Tensor) -> Any:
        return self._framework.to_numpy(tensor, self._wide).reshape(-1)

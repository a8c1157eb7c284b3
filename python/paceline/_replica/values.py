"""Ordinary Python values for which the state's tree has no kind, as simpler values with a tag.

Nothing is pickled. A class is found by its name among the modules that are already imported, and
only if it is of a kind that holds nothing but data.
"""

import collections
import dataclasses
import enum
import io
import json
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline._frameworks.base import Framework

_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float)}
_DICTS = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict}


def find_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def name_of_class(value: object) -> str | None:
    name = f"{type(value).__module__}:{type(value).__qualname__}"
    return name if find_class(name) is type(value) else None


def _class_named(name: str, is_right_kind: Callable[[Any], bool]) -> Any:
    if (found := find_class(name)) is None or not is_right_kind(found):
        raise ValueError(f"it holds a {name}, which this script has not imported")
    return found


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def class_of_container(value: object) -> str | None:
    """Names the class of a dict or tuple that is not a plain one, if it can be made again."""
    if type(value) in _DICTS.values():
        return type(value).__name__
    if type(value) is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return f"defaultdict {getattr(value.default_factory, '__name__', '')}"
    return name_of_class(value) if _is_named_tuple(type(value)) else None


def make_container(name: str, items: dict[Any, Any]) -> Any:
    if name in _DICTS:
        return _DICTS[name](items)
    if name.startswith("defaultdict "):
        return collections.defaultdict(_FACTORIES[name.partition(" ")[2]], items)
    return _class_named(name, _is_named_tuple)._make(items.values())


def simplify(value: Any, framework: Framework) -> tuple[str, Any] | None:
    """Returns a tag and a simpler value, or None for a value that cannot travel."""
    if isinstance(value, complex):
        return "complex", (float(value.real), float(value.imag))
    if isinstance(value, bytes | bytearray):
        return "bytes" if isinstance(value, bytes) else "bytearray", np.frombuffer(
            value, "u1"
        ).copy()
    if isinstance(value, io.BytesIO):
        return "file", (value.getvalue(), value.tell())
    if isinstance(value, set | frozenset):
        # The order of a set differs from process to process, and the workers' states must not.
        return "set" if isinstance(value, set) else "frozenset", sorted(value, key=repr)
    if isinstance(value, collections.deque):
        return "deque", (list(value), value.maxlen)
    if isinstance(value, range):
        return "range", (value.start, value.stop, value.step)
    if isinstance(value, pathlib.PurePath):
        return "path", str(value)
    if isinstance(value, np.dtype) and value.names is None:
        return "numpy type", value.str
    if (constant := framework.name_of_constant(value)) is not None:
        return "constant", constant
    if (name := name_of_class(value)) is None:
        return None
    if isinstance(value, enum.Enum):
        return "member", (name, value.value)
    if dataclasses.is_dataclass(value):
        return "record", (name, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    return None


def _file(content: bytes, position: int) -> io.BytesIO:
    file = io.BytesIO(content)
    file.seek(position)
    return file


def _record(name: str, fields: dict[str, Any]) -> Any:
    record = object.__new__(_class_named(name, dataclasses.is_dataclass))
    for field in dataclasses.fields(record):
        object.__setattr__(record, field.name, fields[field.name])
    return record


def restore(tag: str, simple: Any, framework: Framework) -> Any:
    readers: dict[str, Callable[[Any], Any]] = {
        "integer": lambda text: int(text, 16),
        "text": json.loads,
        "parts": framework.compose,
        "pairs": dict,
        "complex": lambda pair: complex(*pair),
        "bytes": bytes,
        "bytearray": bytearray,
        "file": lambda pair: _file(*pair),
        "set": set,
        "frozenset": frozenset,
        "deque": lambda pair: collections.deque(*pair),
        "range": lambda numbers: range(*numbers),
        "path": pathlib.Path,
        "numpy type": np.dtype,
        "constant": framework.constant_named,
        "member": lambda pair: _class_named(pair[0], lambda k: issubclass(k, enum.Enum))(pair[1]),
        "record": lambda pair: _record(*pair),
    }
    return readers[tag](simple)

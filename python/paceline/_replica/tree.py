"""Converts Python values to and from the C API's flat list of entries, or bytes, without pickle."""

import copy
import enum
import functools
import inspect
import json
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paceline._binding.abi import Kind
from paceline._binding.dtypes import ITEM_SIZES
from paceline._binding.library import memory_at
from paceline._frameworks.base import Framework
from paceline._replica import values

# This key marks a dict that stands for a value for which the tree has no kind.
_TAG = "__paceline__"
# This key names the class of a container that is not a plain dict or tuple.
_CLASS = "__paceline_class__"
_MAX_DEPTH = 60
_ALLOWED = (
    "tensors, NumPy values, numbers, strings, bytes, None, the standard containers, and enums and "
    "dataclasses that are defined at the top of a module"
)


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    address: int = 0
    owner: object = None
    origin: int = 0
    """The address of the tensor that it shows, which may be in another order or place."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class Node(NamedTuple):
    """Nodes are numbered from 1, and 0 is the dict that holds everything."""

    parent: int
    key: str | int
    kind: int
    value: Any = None


Path = tuple[str | int, ...]


def paths_of(nodes: list[Node]) -> list[Path]:
    paths: list[Path] = [()]
    for node in nodes:
        paths.append((*paths[node.parent], node.key))
    return paths[1:]


def _fits_in_c(value: object) -> bool:
    if isinstance(value, str):
        return "\0" not in value and value.encode(errors="replace").decode() == value
    return isinstance(value, int) and -(2**63) <= value < 2**63


class _Flattener:
    def __init__(self, framework: Framework, on_host: bool) -> None:
        self.framework = framework
        self.on_host = on_host
        self.nodes: list[Node] = []
        self.tensors: dict[tuple[Any, ...], int] = {}

    def add(self, parent: int, key: str | int, value: Any, path: str, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise TypeError(f"{path[:80]} is nested over {_MAX_DEPTH} deep, or holds itself")
        kind, content = self.classify(value, path, depth)
        is_container = kind <= Kind.TUPLE
        self.nodes.append(Node(parent, key, kind, None if is_container else content))
        number = len(self.nodes)
        for name, item in content if is_container else ():
            self.add(number, name, item, f"{path}[{name!r}]", depth + 1)

    def classify(self, value: Any, path: str, depth: int) -> tuple[Kind, Any]:
        if isinstance(value, Array):
            return Kind.TENSOR, value
        if self.framework.is_tensor(value):
            return self.classify_tensor(value, path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in ITEM_SIZES:
            array = np.asarray(value, value.dtype.newbyteorder("="), order="C")
            held = Array(array.dtype.name, array.shape, array.ctypes.data, array)
            return _tagged("array" if isinstance(value, np.ndarray) else "scalar", held)
        if isinstance(value, enum.Enum) and (member := values.simplify(value, self.framework)):
            return _tagged(*member)
        if value is None:
            return Kind.NONE, None
        if isinstance(value, bool):
            return Kind.BOOLEAN, value
        if isinstance(value, float):
            return Kind.REAL, value
        if isinstance(value, int):
            return (Kind.INTEGER, value) if _fits_in_c(value) else _tagged("integer", hex(value))
        if isinstance(value, str):
            return (Kind.TEXT, value) if _fits_in_c(value) else _tagged("text", json.dumps(value))
        if isinstance(value, dict | list | tuple):
            return _container(value, with_class=depth > 0)
        if (simple := values.simplify(value, self.framework)) is not None:
            return _tagged(*simple)
        # A function is code, so a load keeps the script's own. Only settings are sure to have one.
        is_function = inspect.isroutine(value) or isinstance(value, type | functools.partial)
        if is_function and (path.startswith("scheduler[") or "['param_groups']" in path):
            return _tagged("function", None)
        what = type(value).__name__ + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
        raise TypeError(f"{path} is a {what}, which cannot travel; use only {_ALLOWED}")

    def classify_tensor(self, tensor: Any, path: str) -> tuple[Kind, Any]:
        if (parts := self.framework.decompose(tensor)) is not None:
            return _tagged("parts", parts)
        if problem := self.framework.problem_with(tensor):
            raise TypeError(f"{path} {problem}")
        given = tensor
        tensor = self.framework.row_major(self.framework.to_host(given) if self.on_host else given)
        array = Array(self.framework.dtype_of(tensor), tuple(tensor.shape), owner=tensor)
        if array.size == 0:
            return Kind.TENSOR, array
        array = array._replace(address=tensor.data_ptr(), origin=given.data_ptr())
        first = self.tensors.setdefault(array[:3], len(self.nodes) + 1)
        return (Kind.TENSOR, array) if first > len(self.nodes) else (Kind.ALIAS, first)


def _tagged(tag: str, value: Any) -> tuple[Kind, Any]:
    return Kind.DICT, ((_TAG, tag), ("value", value))


def _container(value: Any, with_class: bool) -> tuple[Kind, Any]:
    is_dict = isinstance(value, dict)
    if is_dict and not all(_is_plain_key(key) for key in value):
        return _tagged("pairs", list(value.items()))
    items = value.items() if is_dict else enumerate(value)
    if with_class and (name := values.class_of_container(value)):
        return Kind.DICT, (*items, (_CLASS, name))
    return Kind.DICT if is_dict else Kind.LIST if isinstance(value, list) else Kind.TUPLE, items


def _is_plain_key(key: object) -> bool:
    return _fits_in_c(key) and not isinstance(key, bool | enum.Enum) and key not in (_TAG, _CLASS)


def flatten(parts: dict[str, Any], framework: Framework, on_host: bool = False) -> list[Node]:
    """Raises a TypeError that names the first value that cannot travel."""
    flattener = _Flattener(framework, on_host)
    for name, value in parts.items():
        flattener.add(0, name, value, name, 0)
    return flattener.nodes


def _template_in(template: Any, key: Any, framework: Framework) -> Any:
    if isinstance(template, dict):
        return template.get(key)
    if isinstance(template, list | tuple):
        return template[key] if isinstance(key, int) and 0 <= key < len(template) else None
    # A sparse tensor stands for its parts.
    return template if framework.is_tensor(template) else None


def build(
    nodes: list[Node],
    read: Callable[[int, int], object],
    framework: Framework,
    templates: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`read(number, address)` copies out a tensor's elements, unless its node has an owner.

    Without `templates`, tensors are on the host. With them, each is on the device of the tensor at
    the same path there. One that has no template is on the job's GPU, unless it is a scalar, which
    works with tensors anywhere.
    """
    children: dict[int, dict[Any, int]] = defaultdict(dict)
    for number, node in enumerate(nodes, 1):
        children[node.parent][node.key] = number

    def untag(tag: str, number: int, template: Any) -> Any:
        if tag in ("array", "scalar"):
            array = np.empty(nodes[number - 1].value.shape, nodes[number - 1].value.dtype)
            read(number, array.ctypes.data)
            return array if tag == "array" else array[()]
        if tag == "function":
            return template
        template = template if tag == "parts" else None
        return values.restore(tag, value_of(number, template), framework)

    def value_of(number: int, template: Any) -> Any:
        node, below = nodes[number - 1], children[number]
        if node.kind == Kind.ALIAS:
            # An alias gets its own copy, because its owner may keep it and change it in place.
            value = value_of(node.value, template)
            return value.clone() if value is nodes[node.value - 1].value.owner else value
        if node.kind == Kind.TENSOR and node.value.owner is not None:
            return node.value.owner
        if node.kind == Kind.TENSOR:
            gpu = framework.gpu if templates is not None and node.value.shape else None
            gpu = framework.gpu_of(template) if framework.is_tensor(template) else gpu
            tensor = framework.empty(node.value.dtype, node.value.shape, gpu)
            if node.value.size > 0:
                read(number, tensor.data_ptr())
            return tensor
        if node.kind > Kind.TUPLE:
            return node.value
        if _TAG in below:
            return untag(value_of(below[_TAG], None), below["value"], template)
        items = {
            key: value_of(child, _template_in(template, key, framework))
            for key, child in below.items()
        }
        if _CLASS in items:
            return values.make_container(items.pop(_CLASS), items)
        if node.kind == Kind.DICT:
            return items
        return list(items.values()) if node.kind == Kind.LIST else tuple(items.values())

    return {
        name: value_of(number, _template_in(templates, name, framework))
        for name, number in children[0].items()
    }


def restore_classes(value: Any, template: Any) -> Any:
    """Gives the containers in `value` their classes in `template`, such as Counter."""
    if isinstance(value, dict) and isinstance(template, dict):
        restored = copy.copy(template)
        restored.clear()
        for key, item in value.items():
            restored[key] = restore_classes(item, template.get(key))
        return restored
    if not isinstance(template, list | tuple) or not isinstance(value, list | tuple):
        return value
    if len(value) != len(template):
        return value
    make = getattr(type(value), "_make", type(value))
    return getattr(type(template), "_make", make)(map(restore_classes, value, template))


def encode(name: str, value: Any, framework: Framework) -> bytes:
    """Returns a line of JSON, followed by the tensors' bytes."""
    nodes = flatten({name: value}, framework, on_host=True)
    arrays = [node.value for node in nodes if node.kind == Kind.TENSOR]
    heads = [n._replace(value=n.value[:2]) if n.kind == Kind.TENSOR else n for n in nodes]
    head = json.dumps(heads, separators=(",", ":")).encode()
    return b"".join([head, b"\n", *(memory_at(array.address, array.size) for array in arrays)])


def decode(data: bytes, framework: Framework) -> Any:
    head = data[: data.index(b"\n")]
    body = memoryview(data)[len(head) + 1 :]
    nodes: list[Node] = []
    pieces, offset = {}, 0
    for node in map(Node._make, json.loads(head)):
        if node.kind == Kind.TENSOR:
            node = node._replace(value=Array(node.value[0], tuple(node.value[1])))
            pieces[len(nodes) + 1] = offset, node.value.size
            offset += node.value.size
        nodes.append(node)

    def read(number: int, address: int) -> None:
        start, size = pieces[number]
        if size > 0:
            memory_at(address, size)[:] = body[start : start + size]

    (value,) = build(nodes, read, framework).values()
    return value

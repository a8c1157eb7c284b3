"""Exposes the objects' state_dict()s to the library, and loads those that it brings."""

import ctypes
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from paceline._binding import abi, dtypes
from paceline._binding.abi import Kind
from paceline._binding.handle import Handle
from paceline._binding.library import uint64_array
from paceline._frameworks.base import Framework, Stateful, Tensor
from paceline._replica import tree
from paceline._replica.tree import Array, Node

_SCALARS: dict[int, Any] = {
    Kind.BOOLEAN: ctypes.c_bool,
    Kind.INTEGER: ctypes.c_int64,
    Kind.REAL: ctypes.c_double,
}
# A text under this key is not compared between the workers.
MAY_DIFFER = "(progress)"
_REMEDY = "run the job's own program, or start a new job with another --dir"


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def stateful_of(name: str, given: Any, framework: Framework) -> Stateful:
    """Accepts one object, or a list of them."""
    try:
        parts = [framework.stateful(owner) for owner in as_list(given) or [given]]
    except TypeError as error:
        raise TypeError(f"{name} is a {type(given).__name__}; {error}") from None
    if not isinstance(given, list | tuple):
        return parts[0]

    def load(values: Any) -> None:
        if not isinstance(values, list) or len(values) != len(parts):
            raise ValueError(f"it is not a list of {len(parts)}")
        for part, value in zip(parts, values, strict=True):
            part.set(value)

    return Stateful(lambda: [part.get() for part in parts], load)


class State:
    def __init__(
        self,
        handle: Handle,
        framework: Framework,
        parts: dict[str, Stateful],
        frozen: Callable[[], list[Tensor]] = list,
    ) -> None:
        self._frozen = frozen
        # By the number of frozen tensors, which changes only with a thaw.
        self._frozen_paths: dict[int, set[tree.Path]] = {}
        self.parts = parts
        self._handle = handle
        self._framework = framework
        self._exposed: list[object] = []
        self.check()

    def check(self) -> None:
        """Raises a TypeError that names the first value that cannot travel."""
        tree.flatten(self.values(), self._framework)

    def addresses(self) -> set[int]:
        """Those of the tensors that it holds now."""
        nodes = tree.flatten(self.values(), self._framework)
        return {each.value.address for each in nodes if each.kind == Kind.TENSOR}

    def values(self, names: Collection[str] | None = None) -> dict[str, Any]:
        return {n: part.get() for n, part in self.parts.items() if names is None or n in names}

    def expose(self, instead: dict[str, Any] | None = None, without: Collection[str] = ()) -> None:
        """The library reads the tensors where they are, until release().

        `instead` has values that stand for the present ones, and may have further parts.
        """
        self.release()
        given, wanted = instead or {}, [name for name in self.parts if name not in without]
        values = {name: given[name] if name in given else self.parts[name].get() for name in wanted}
        nodes = tree.flatten(values | given, self._framework)
        self._exposed.append(nodes)
        for node, is_frozen in zip(nodes, self._which_are_frozen(nodes), strict=True):
            entry = self._entry_for(node)
            entry.frozen = is_frozen
            self._handle.call(abi.pace_state_add, entry, None)

    def _which_are_frozen(self, nodes: list[Node]) -> list[bool]:
        """All workers must say the same, though some may expose copies. So it goes by the path."""
        frozen = list(filter(self._framework.is_readable, self._frozen()))
        if not frozen:
            return [False] * len(nodes)
        if len(frozen) not in self._frozen_paths:
            addresses = {each.data_ptr() for each in frozen} - {0}
            own = tree.flatten(self.values(), self._framework)
            self._frozen_paths[len(frozen)] = {
                path
                for node, path in zip(own, tree.paths_of(own), strict=True)
                if node.kind == Kind.TENSOR and node.value.origin in addresses
            }
        paths = self._frozen_paths[len(frozen)]
        pairs = zip(nodes, tree.paths_of(nodes), strict=True)
        return [node.kind == Kind.TENSOR and path in paths for node, path in pairs]

    def release(self) -> None:
        if self._exposed:
            self._handle.query(abi.pace_state_clear)
            self._exposed.clear()

    def digest(self, without: Collection[str]) -> int:
        digest = ctypes.c_uint64()
        self.expose(without=without)
        self._framework.share_stream(self._handle)
        self._handle.call(abi.pace_state_digest, digest)
        self.release()
        return digest.value

    def _entry_for(self, node: Node) -> abi.Entry:
        entry = abi.Entry(parent=node.parent, kind=node.kind, may_differ=node.key == MAY_DIFFER)
        if isinstance(node.key, str):
            entry.key = node.key.encode()
        else:
            entry.index = node.key
        if node.kind == Kind.TENSOR:
            entry.data = node.value.address
            entry.dtype = dtypes.CODES[node.value.dtype]
            entry.dimensions = len(node.value.shape)
            entry.shape = uint64_array(node.value.shape)
        elif node.kind == Kind.ALIAS:
            entry.target = node.value
        elif node.value is not None:
            is_text = node.kind == Kind.TEXT
            make = ctypes.create_string_buffer if is_text else _SCALARS[node.kind]
            cell = make(node.value.encode() if is_text else node.value)
            self._exposed.append(cell)
            entry.data = ctypes.addressof(cell)
        return entry

    def _own_frozen(self) -> Iterator[Array]:
        """A state leaves them out only if it has the same, and so in this order."""
        nodes = tree.flatten(self.values(), self._framework)
        for node in itertools.compress(nodes, self._which_are_frozen(nodes)):
            yield node.value

    def _incoming_nodes(self) -> Iterator[Node]:
        entry, number = abi.Entry(), 1
        own_frozen = self._own_frozen()
        while self._handle.call(abi.pace_incoming_entry, number, entry) == abi.OK:
            value: Any = None
            if entry.kind == Kind.TENSOR and entry.frozen:
                value = next(own_frozen)
            elif entry.kind == Kind.TENSOR:
                value = Array(dtypes.NAMES[entry.dtype], tuple(entry.shape[: entry.dimensions]))
            elif entry.kind == Kind.ALIAS:
                value = entry.target
            elif entry.kind == Kind.TEXT:
                value = ctypes.string_at(entry.data).decode()
            elif entry.kind in _SCALARS:
                value = _SCALARS[entry.kind].from_address(entry.data).value
            key = entry.index if entry.key is None else entry.key.decode()
            yield Node(entry.parent, key, entry.kind, value)
            number += 1

    def refuse(self, reason: str) -> None:
        self._handle.call(abi.pace_incoming_refuse, reason.encode(errors="replace"))

    def receive(self) -> dict[str, Any]:
        """Returns the parts of the incoming state."""

        def read(number: int, address: int) -> None:
            self._handle.call(abi.pace_incoming_read, number, address)

        try:
            return tree.build(list(self._incoming_nodes()), read, self._framework, self.values())
        except (ValueError, LookupError) as error:
            self.refuse(f"the job's state does not fit this worker: {error}; {_REMEDY}")
            raise

    def load(self, values: dict[str, Any], kept: Collection[str]) -> None:
        """Takes the parts out of `values`. Those named in `kept` stay as they are.

        Only one side need have a part whose name is in brackets: those are Paceline's own.
        """
        for name in values.keys() ^ self.parts.keys():
            if name not in kept and not name.startswith("("):
                sides = ("the job", "this worker")
                has, lacks = sides if name in values else reversed(sides)
                self.refuse(f"{has} has '{name}' in its state, and {lacks} does not; {_REMEDY}")
        for name, part in self.parts.items():
            if name in kept or name not in values:
                continue
            try:
                part.set(tree.restore_classes(values.pop(name), part.get()))
            except (RuntimeError, ValueError, LookupError) as error:
                cause = " ".join(str(error).split())[:600]
                self.refuse(f"the job's '{name}' does not fit this worker's: {cause}; {_REMEDY}")

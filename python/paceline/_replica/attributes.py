"""The plain attributes of modules, such as a dropout rate or a temperature, as a part of the state.

What a pass assigns stays with its worker, since workers compute different passes. What the script
changes between the passes is alike on all workers, and travels.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from paceline._frameworks.base import Buffer, Framework, Model, Stateful
from paceline._replica.buffer_rules import LOCAL, matches
from paceline._replica.forward_code import ForwardCode

PART = "(attributes)"
_ABSENT = object()
_MOST_ITEMS = 256


class Attribute(NamedTuple):
    name: str
    owner: Model
    key: str
    holder: dict[str, Any]

    @property
    def value(self) -> Any:
        return self.holder.get(self.key, _ABSENT)


def _is_simple(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= _MOST_ITEMS and all(map(_is_simple, value))
    return type(value) in (bool, int, float, str, type(None)) or isinstance(value, np.number)


class Attributes:
    def __init__(
        self,
        framework: Framework,
        modules: list[tuple[str, Model]],
        buffers: list[Buffer],
        rules: Mapping[str, str],
    ) -> None:
        self._framework, self._modules = framework, dict(modules)
        self._internal = framework.internal_attributes()
        classes = {kind for _, module in modules for kind in type(module).__mro__}
        self._code = ForwardCode(classes - set(framework.module_class.__mro__))
        self._buffers = {(id(each.owner), each.attribute) for each in buffers}
        self._local_patterns = [key for key, rule in rules.items() if rule == LOCAL]
        self.names = [each.name for each in self._find()]
        self.tensors = list(self._find_tensors(rules))
        """These are treated like buffers outside the state_dict()."""
        self._buffers |= {(id(each.owner), each.attribute) for each in self.tensors}
        self._first: dict[str, Any] | None = None
        self._assigned_in_passes: set[str] = set()
        # This is None outside the passes. In them, it has the values before their assignments.
        self._before_passes: dict[str, tuple[Attribute, Any]] | None = None
        self._changed: list[Attribute] | None = None
        self._at_step_start: dict[str, Any] | None = None
        self._index()
        self.part = Stateful(self._get, self._load)

    def _find(self) -> Iterator[Attribute]:
        """Paddle keeps any tensor in an attribute among the layer's buffers."""
        for path, module in self._modules.items():
            for holder in self._holders_of(module):
                for key, value in holder.items():
                    is_known = key in self._internal or (id(module), key) in self._buffers
                    if not (is_known or callable(value) or self._is_computed(module, key)):
                        yield Attribute(f"{path}.{key}".lstrip("."), module, key, holder)

    def _holders_of(self, module: Model) -> list[dict[str, Any]]:
        """A TorchScript module keeps its buffers elsewhere."""
        holders = vars(module), self._framework.members(module)[1]
        return [each for each in holders if isinstance(each, dict)]

    def _is_computed(self, module: Model, key: str) -> bool:
        """A hook computes it before each use, as for weight_norm, spectral_norm and pruning."""
        parameters = self._framework.members(module)[0]
        return f"{key}_orig" in parameters or f"{key}_v" in parameters

    def _find_tensors(self, rules: Mapping[str, str]) -> Iterator[Buffer]:
        """One that the forward pass assigns is mostly a result, unless it has a rule."""
        for each in self._find():
            has_rule = any(key != "*" and matches(each.name, key) for key in rules)
            if self._is_plain_tensor(each.value) and (
                has_rule or not self._code.assigns(each.owner, each.key)
            ):
                yield Buffer(each.name, each.owner, each.key, is_saved=False)

    def _is_plain_tensor(self, value: Any) -> bool:
        return self._framework.is_plain_tensor(value) and self._framework.is_readable(value)

    def containers(self) -> dict[str, Any]:
        """The lists, tuples and dicts that the forward pass reads, and does not assign."""
        return {
            each.name: each.value
            for each in self.watched
            if type(each.value) in (list, tuple, dict)
            and each.key in self._code.mentioned
            and not self._code.assigns(each.owner, each.key)
        }

    def may_fill_containers(self) -> bool:
        hooks = ("_forward_hooks", "_forward_pre_hooks", "_forward_post_hooks")
        has_hooks = any(vars(each).get(name) for each in self._modules.values() for name in hooks)
        return has_hooks or self._code.fills_containers

    def mentions(self, names: set[str]) -> bool:
        return not names.isdisjoint(self._code.mentioned)

    # Watching

    def _is_stock(self, module: Model) -> bool:
        kind, base = type(module), self._framework.module_class
        package = base.__module__.partition(".")[0]
        return kind is not base and kind.__module__.startswith(f"{package}.")

    def _may_change(self, attribute: Attribute) -> bool:
        """Most attributes of a framework's own layers are sizes, and not worth reading."""
        if any(matches(attribute.name, pattern) for pattern in self._local_patterns):
            return False
        if not self._is_stock(attribute.owner) or isinstance(attribute.value, float):
            return True
        constants = getattr(attribute.owner, "__constants__", ())
        return not attribute.key.startswith("_") and attribute.key not in constants

    def _index(self) -> None:
        self.watched = list(filter(self._may_change, self._find()))
        self._holders = [each.holder for each in self.watched]
        self._keys = [each.key for each in self.watched]
        own = [m for path, m in self._modules.items() if not path or not self._is_stock(m)]
        self._growing = [holder for each in own for holder in self._holders_of(each)]
        self._sizes = list(map(len, self._growing))
        self._values = self._read_values()

    def _read_values(self) -> list[Any]:
        return list(map(dict.get, self._holders, self._keys, itertools.repeat(_ABSENT)))

    def read(self) -> None:
        values = self._read_values()
        has_grown = self._sizes != list(map(len, self._growing))
        if not has_grown and all(map(operator.is_, values, self._values)):
            return
        before = {each.name: old for each, old in zip(self.watched, self._values, strict=True)}
        self._values, self._changed = values, None
        if has_grown:
            self._index()
        if self._before_passes is None:
            return
        for each in self.watched:
            if (old := before.get(each.name, _ABSENT)) is not each.value:
                self._before_passes.setdefault(each.name, (each, old))
                self._assigned_in_passes.add(each.name)

    def begin_step(self) -> None:
        """Until the passes end, the library may ask for the state as it was at this point."""
        self._at_step_start = self.current()

    def begin_passes(self) -> None:
        self.read()
        self._before_passes = {}

    def end_passes(self) -> list[tuple[Attribute, Any]]:
        """Returns those that the passes have assigned, each with its value before."""
        self._at_step_start = None
        if self._before_passes is None:
            return []
        self.read()
        assigned, self._before_passes = self._before_passes, None
        return list(assigned.values())

    # The state

    def begin_loop(self) -> None:
        """Until its loop, a script may set what is particular to its worker."""
        if self._first is None:
            self._index()
            self._first = {each.name: each.value for each in self.watched}

    def _plain(self, value: Any) -> str:
        return repr(value) if _is_simple(value) else type(value).__name__

    def _is_shared(self, attribute: Attribute) -> bool:
        if self._first is None or self._code.assigns(attribute.owner, attribute.key):
            return False
        is_used = attribute.name in self._first or attribute.key in self._code.mentioned
        return is_used and attribute.name not in self._assigned_in_passes

    def _has_changed(self, attribute: Attribute) -> bool:
        value = attribute.value
        if value is (self._first or {}).get(attribute.name, _ABSENT):
            return False
        if self._is_plain_tensor(value) or (
            isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        ):
            return True
        return _is_simple(value) and self._plain(value) != self._plain_first(attribute.name)

    def _plain_first(self, name: str) -> str:
        return self._plain((self._first or {}).get(name, _ABSENT))

    def changed(self) -> list[Attribute]:
        """Those that the script has changed between the passes, as of the last `read`."""
        if self._changed is None:
            self._changed = [e for e in self.watched if self._is_shared(e) and self._has_changed(e)]
        return self._changed

    def text(self) -> str:
        """Workers whose attributes agree have the same text."""
        return str(sorted((each.name, self._plain(each.value)) for each in self.changed()))

    def _get(self) -> dict[str, Any]:
        return self.current() if self._at_step_start is None else self._at_step_start

    def current(self) -> dict[str, Any]:
        self.read()
        changed = sorted(self.changed(), key=lambda each: each.name)
        return {each.name: [self._plain_first(each.name), each.value] for each in changed}

    def _load(self, values: dict[str, Any]) -> None:
        """A first value that the script has changed since the job began wins."""
        if values:
            self.begin_loop()
        self._at_step_start = None
        for name in self.current().keys() - values.keys():
            self._assign(name, (self._first or {}).get(name, _ABSENT))
        for name, (first, value) in values.items():
            if first == self._plain_first(name):
                self._assign(name, value)
        self.read()

    def _assign(self, name: str, value: Any) -> None:
        path, _, key = name.rpartition(".")
        if (module := self._modules.get(path)) is not None:
            delattr(module, key) if value is _ABSENT else setattr(module, key, value)

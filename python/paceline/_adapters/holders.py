"""The attributes of callbacks and similar objects, as a part of the job's state.

Every worker calls the same hooks, so these attributes are alike, but for such things as timings.
Small values therefore travel without being compared. Large ones and modules, such as an average of
the weights, are saved in shares and compared like the model.
"""

import copy
import dataclasses
import enum
import functools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from paceline._adapters.flows import Flows
from paceline._adapters.habits import Writes, writes_of
from paceline._adapters.method import Method
from paceline._adapters.packing import Extent, extent_of
from paceline._adapters.patching import ABSENT
from paceline._replica.values import find_class, name_of_class
from paceline._script.source import is_of_script

MOST_SMALL_ELEMENTS = 4096
DEEPEST = 6
# An attribute with more values than this is taken for a constant table, unless the code changes it.
_MOST_VALUES = 10000
_STATE, _CLASS, _FIELDS = "(state_dict)", "(class)", "(fields)"

Contents = dict[str, dict[str, Any]]


class Holder(NamedTuple):
    name: str
    owner: Any
    left_out: Collection[str] = ()
    has_state_dict: bool = False
    """Its own state_dict() travels too."""
    keeps_modules: bool = True
    acts_in_passes: bool = True


def named_by_class(owners: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """The names stay the same if a script adds a callback of another class."""
    seen: list[str] = []
    for each in owners:
        seen.append(name := type(each).__name__)
        yield name if seen.count(name) == 1 else f"{name} {seen.count(name)}", each


def _has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _set_items(table: dict[Any, Any], items: dict[Any, Any]) -> None:
    """A Counter's own update() would add them."""
    for key, each in items.items():
        table[key] = each


class Holders:
    def __init__(self, holders: list[Holder], model: Any, foreign: Iterable[Any]) -> None:
        """What is `foreign` has a state of its own or none, whichever holder refers to it."""
        self.all, self._model = holders, model
        self._foreign = {id(each): each for each in (*foreign, *model.modules())}
        self._foreign |= {id(each.owner): each.owner for each in holders}
        self.writes = Writes()
        self._classes: set[type] = set()
        self.local: set[tuple[str, str]] = set()
        """These attributes stay with each worker. They are given by their holder's name."""
        self.own: set[tuple[str, str]] = set()
        """These follow each worker's own batches. A worker that joins begins with another's."""
        self._at_start: Contents = {}
        for each in holders:
            self._read_class(type(each.owner))
        self._methods: list[Method] = list(self.writes.methods)

    def _read_class(self, kind: type) -> None:
        if kind not in self._classes:
            self._classes.add(kind)
            self.writes.include(writes_of(kind))
            vars(self).pop("flows", None)

    @functools.cached_property
    def flows(self) -> Flows:
        return Flows(self._methods, self.writes.methods[len(self._methods) :])

    def attributes(self, holder: Holder) -> Iterator[tuple[str, Any]]:
        for name, value in list(vars(holder.owner).items()):
            if name not in holder.left_out and (holder.name, name) not in self.local:
                yield name, value

    def fields_of(self, value: Any) -> dict[str, Any] | None:
        """Those of a helper that the script has defined, such as a meter."""
        # An object that C code makes, such as an open file, has more to it than its fields.
        is_plain = operator.is_(type(value).__new__, object.__new__)
        is_helper = is_plain and id(value) not in self._foreign and is_of_script(value)
        is_data = hasattr(value, "__getitem__") or isinstance(value, enum.Enum | torch.nn.Module)
        if not is_helper or is_data or not isinstance(getattr(value, "__dict__", None), dict):
            return None
        if name_of_class(value) is None and not dataclasses.is_dataclass(value):
            return None
        self._read_class(type(value))
        fields: dict[str, Any] = vars(value)
        return fields

    # Reading

    def _content(self, value: Any, keeps_modules: bool, depth: int = 0) -> Any:
        """The value, with the objects in it as dicts. ABSENT stands for what cannot travel."""
        if id(value) in self._foreign or depth > DEEPEST:
            return ABSENT
        if _has_state_dict(value):
            is_kept = keeps_modules or not isinstance(value, torch.nn.Module)
            return {_STATE: value.state_dict()} if is_kept else ABSENT
        if type(value) is list:
            return [self._content(each, keeps_modules, depth + 1) for each in value]
        fields = value if isinstance(value, dict) else self.fields_of(value)
        if fields is None:
            return value
        inner = {key: self._content(each, keeps_modules, depth + 1) for key, each in fields.items()}
        if fields is value:
            same = copy.copy(value)
            _set_items(same, inner)
            return same
        kept = {key: each for key, each in inner.items() if extent_of(each) is not None}
        return {_CLASS: name_of_class(value), _FIELDS: kept}

    def _contents(self, holder: Holder) -> Iterator[tuple[str, Any, Extent]]:
        found = [(n, self._content(v, holder.keeps_modules)) for n, v in self.attributes(holder)]
        if holder.has_state_dict and (own := holder.owner.state_dict()):
            found.append((_STATE, own))
        for name, content in found:
            if (extent := extent_of(content)) is not None:
                yield name, content, extent

    def mark_start(self, carries_all: bool) -> None:
        """What stays as it is now does not travel, so each worker keeps its own paths and clocks,
        and a script's new settings apply."""
        for holder in self.all:
            kept = self._at_start[holder.name] = {}
            for name, content, extent in self._contents(holder):
                if not extent.arrays and extent.values <= _MOST_VALUES:
                    kept |= {} if carries_all else {name: copy.deepcopy(content)}
                elif not extent.arrays and name not in self.writes.changed:
                    self.local.add((holder.name, name))

    def read(self) -> tuple[Contents, Contents]:
        """Returns the small values and the large ones."""
        small: Contents = {}
        large: Contents = {}
        for holder in self.all:
            at_start = self._at_start.get(holder.name, {})
            for name, content, extent in self._contents(holder):
                if extent.arrays or content != at_start.get(name, ABSENT):
                    is_module = isinstance(vars(holder.owner).get(name), torch.nn.Module)
                    chosen = large if is_module or extent.elements > MOST_SMALL_ELEMENTS else small
                    if chosen is small or (holder.name, name) not in self.own:
                        chosen.setdefault(holder.name, {})[name] = content
        return small, large

    # Loading

    def go_back_to_start(self) -> None:
        small, large = self.read()
        self.load(
            {
                holder: {
                    name: copy.deepcopy(value)
                    for name, value in values.items()
                    if name in small.get(holder, ()) or name in large.get(holder, ())
                }
                for holder, values in self._at_start.items()
            }
        )

    def load(self, contents: Contents) -> None:
        for holder in self.all:
            table = vars(holder.owner)
            for name, content in contents.get(holder.name, {}).items():
                if name == _STATE:
                    holder.owner.load_state_dict(content)
                else:
                    table[name] = self._filled(table.get(name), content, f"{holder.name}.{name}")

    def _filled(self, old: Any, content: Any, path: str) -> Any:
        """Keeps the old object where it can, since others may refer to it."""
        if isinstance(content, dict) and _STATE in content:
            return self._loaded(old, content[_STATE], path)
        if isinstance(content, dict) and _FIELDS in content:
            if self.fields_of(old) is None:
                if (kind := find_class(content[_CLASS] or "")) is None:
                    raise ValueError(f"{path} is a {content[_CLASS]}, which this script lacks")
                old = object.__new__(kind)
            for key, each in content[_FIELDS].items():
                vars(old)[key] = self._filled(vars(old).get(key), each, f"{path}.{key}")
            return old
        if isinstance(content, dict):
            before = old if isinstance(old, dict) else {}
            items = {key: self._filled(before.get(key), e, path) for key, e in content.items()}
            table = old if isinstance(old, dict) else content
            table.clear()
            _set_items(table, items)
            return table
        if type(content) is list:
            kept = old if type(old) is list else []
            padded = [*kept, *[None] * len(content)]
            kept[:] = [self._filled(a, b, path) for a, b in zip(padded, content, strict=False)]
            return kept
        if torch.is_tensor(content) and torch.is_tensor(old):
            return self._tensor_for(old, content.to(old.device))
        return content

    def _tensor_for(self, old: Any, new: Any) -> Any:
        """The old one may be one of the model's weights, and so is never written to. A parameter
        may be in an optimizer, and so keeps its identity."""
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return new
        if torch.equal(old, new):
            return old
        if not isinstance(old, torch.nn.Parameter):
            return new
        old.data.copy_(new)
        return old

    def _loaded(self, old: Any, state: dict[str, Any], path: str) -> Any:
        if not _has_state_dict(old):
            if state.keys() != self._model.state_dict().keys():
                raise ValueError(
                    f"{path} was made during the training, and this worker lacks it; make it "
                    "before the first step"
                )
            old = copy.deepcopy(self._model)
        old.load_state_dict(state)
        return old

"""What a pass does to the attributes of callbacks and modules, so that every worker can repeat it.

A pass runs on one worker, and may be lost or run twice. So its changes are taken out again, and
travel with its gradients. Every worker then applies those of all passes, in their order. Lists grow
and sums add up as in one process, and of several assignments the last holds.

A change that depends on the batches before it cannot be repeated so. The attribute then becomes
each worker's own, unless the loss depends on it.
"""

import copy
import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline._adapters import values
from paceline._adapters.holders import DEEPEST, MOST_SMALL_ELEMENTS, Holder, Holders
from paceline._adapters.packing import extent_of
from paceline._adapters.patching import ABSENT
from paceline._errors import Refusal
from paceline._replica.values import find_class, name_of_class

# A longer container is not watched, unless the code is seen to change it.
_MOST_ITEMS = 1024
_PLAIN = (type(None), bool, int, float, str)

# Of these changes the last holds. The others build on what is there.
_ASSIGNMENTS = ("set", "put", "delete", "default", "make")

Change = list[Any]
"""The kind of change, the path from a holder's name to the value, and the operand."""


class _Before(NamedTuple):
    value: Any
    inside: dict[Any, "_Before"] | None = None
    """What a dict or a helper held."""
    copied: Any = None
    """A copy of a list or an array."""
    items: Iterator[Any] | None = None
    """An iterator of a deque."""


_NOTHING = _Before(ABSENT)


class _Found(NamedTuple):
    change: Change
    name: str
    """That of the nearest attribute."""
    needs_order: bool
    """It is right only if its batch has seen those before it."""


class Effects:
    def __init__(self, holders: Holders, is_divided: bool) -> None:
        """`is_divided` says that a step has several passes."""
        self._holders, self._writes, self._is_divided = holders, holders.writes, is_divided
        self._watched = [each for each in holders.all if each.acts_in_passes]
        self._owners = {each.name: each.owner for each in holders.all}
        self._before: list[dict[str, _Before]] = []
        self._found: list[_Found] = []
        self._undoing: list[tuple[list[Any], Callable[[], None]]] = []
        self._slot: int | None = None
        self.unshared: list[str] = []
        """What the last `end` has found that needs all of an evaluation's batches on one worker."""

    def _table_of(self, value: Any) -> dict[Any, Any] | None:
        return value if isinstance(value, dict) else self._holders.fields_of(value)

    def _attributes(self, holder: Holder) -> dict[str, Any]:
        own = () if self._slot is None else self._holders.own
        return {n: e for n, e in self._holders.attributes(holder) if (holder.name, n) not in own}

    def _move_counters(self, passes: int) -> None:
        """So that `count % 100 == 0` holds in one batch of a hundred, whichever worker has it."""
        for name, stride in self._holders.flows.strides.items() if passes else ():
            for each in self._watched:
                if type(self._attributes(each).get(name)) is int:
                    vars(each.owner)[name] += passes * stride

    def begin(self, slot: int | None) -> None:
        """An evaluation has no slot."""
        self._slot = slot
        self._move_counters(slot or 0)
        self._before = [
            {name: self._note(value, name, 0) for name, value in self._attributes(each).items()}
            for each in self._watched
        ]

    def _note(self, value: Any, name: str, depth: int) -> _Before:
        """`name` is that of the nearest attribute."""
        if type(value) in _PLAIN or depth > DEEPEST:
            return _Before(value)
        is_changed = name in self._writes.changed
        if values.is_array(value):
            plain = value.detach() if torch.is_tensor(value) else value
            return _Before(value, copied=copy.deepcopy(plain) if is_changed else None)
        if isinstance(value, list | deque | set):
            is_watched = is_changed or len(value) <= _MOST_ITEMS
            items = iter(value) if isinstance(value, deque) else None
            return _Before(value, None, copy.copy(value) if is_watched else None, items)
        table = self._table_of(value)
        if table is None or (len(table) > _MOST_ITEMS and not is_changed):
            return _Before(value)
        inside = {
            key: self._note(each, name if table is value else key, depth + 1)
            for key, each in table.items()
        }
        return _Before(value, inside)

    @torch.no_grad()
    def end(self) -> list[Change]:
        """Undoes the changes since `begin`, and returns them."""
        self._found, self._undoing = [], []
        for holder, before in zip(self._watched, self._before, strict=True):
            for name in {**before, **self._attributes(holder)}:
                path = [holder.name, name]
                self._compare(before.get(name, _NOTHING), vars(holder.owner), path, name)
        built = {each.name for each in self._found if self._builds(each)}
        apart = {tuple(e.change[1][:2]) for e in self._found if not self._can_repeat(e, built)}
        # A formula is checked on the values that the pass has left, so this comes last.
        for path, undo in self._undoing:
            if self._slot is None or tuple(path[:2]) not in apart:
                undo()
        self._move_counters(-(self._slot or 0))
        changes = [each.change for each in self._found if tuple(each.change[1][:2]) not in apart]
        self._before, self._found, self._undoing = [], [], []
        if self._slot is None:
            self.unshared = sorted(map(".".join, apart))
            return changes
        return [["own", list(each), None] for each in sorted(apart)] + changes

    def _builds(self, found: _Found) -> bool:
        return found.needs_order or found.change[0] not in _ASSIGNMENTS

    def _can_repeat(self, found: _Found, built: set[str]) -> bool:
        """`built` names the attributes in which this pass has built on earlier ones."""
        (kind, path, operand), name, flows = found.change, found.name, self._holders.flows
        if self._is_divided and self._slot is not None and self._builds(found):
            is_seen = name in self._writes.gathering | flows.recurrent or kind == "derive"
            is_cache = kind == "set" and name in flows.guarded - flows.recurrent
            if is_seen and not is_cache and {name, path[1]} <= flows.in_loss:
                raise Refusal(
                    f"the loss depends on {path[0]}.{path[1]}, which earlier batches have changed, "
                    "but any worker may compute any batch; go by the trainer's global_step, or "
                    f'give enable() or PacelineStrategy() buffers={{"{path[1]}": "local"}}, so '
                    "that each worker keeps its own, as the ranks of DDP do"
                )
        if self._is_divided or self._slot is None:
            is_lagging = kind != "derive" and not built.isdisjoint(flows.inputs_of(name))
            if found.needs_order or flows.is_restarted(path[1], name) or is_lagging:
                return False
        if self._slot is None:
            is_own = tuple(path[:2]) in self._holders.own and not _replaces_all(kind, path)
            if is_own or (len(path) == 2 and name in flows.deciding):
                return False
        extent = extent_of([path, operand]) if type(operand) not in _PLAIN else extent_of(path[-1])
        most = MOST_SMALL_ELEMENTS if self._slot is not None and kind == "set" else math.inf
        return extent is not None and extent.elements <= most

    def _add(
        self, kind: str, path: list[Any], name: str, operand: Any, needs_order: bool = False
    ) -> None:
        self._found.append(_Found([kind, path, operand], name, needs_order))

    def _undo_with(self, path: list[Any], function: Callable[..., None], *arguments: Any) -> None:
        self._undoing.append((path, functools.partial(function, *arguments)))

    def _compare(self, before: _Before, container: Any, path: list[Any], name: str) -> None:
        old, now = before.value, values.item(container, path[-1])
        if now is not old:
            self._add_replacement(old, container, path, name)
            self._undo_with(path, values.put, container, path[-1], old)
        elif before.inside is not None and (table := self._table_of(now)) is not None:
            for key in {**before.inside, **table}:
                inner = name if table is now else key
                self._compare(before.inside.get(key, _NOTHING), table, [*path, key], inner)
        elif values.is_array(before.copied):
            self._compare_array(before.copied, now, path, name)
        elif before.copied is not None:
            self._compare_items(before, now, path, name)

    def _add_replacement(self, old: Any, container: Any, path: list[Any], name: str) -> None:
        now, is_new = values.item(container, path[-1]), old is ABSENT
        is_first = is_new or old is None
        is_counted = name in self._writes.counted or isinstance(container, Counter)
        collects = name in self._writes.collecting or isinstance(container, defaultdict)
        merge = self._writes.merges.get(name)
        if now is ABSENT:
            self._add("delete", path, name, None)
        elif is_counted and values.is_amount(now) and (is_first or values.is_amount(old)):
            self._add("add", path, name, now if is_first else now - old)
        elif type(now) is list and is_first and (collects or is_counted):
            self._add("extend", path, name, now)
        elif type(now) is list and is_counted and values.begins_with(now, old):
            self._add("extend", path, name, now[len(old) :])
        elif isinstance(now, dict) and is_new:
            empty = copy.copy(now)
            empty.clear()
            self._add("default", path, name, empty)
            for key in now:
                self._add_replacement(ABSENT, now, [*path, key], name)
        elif is_first and (fields := self._holders.fields_of(now)) and name_of_class(now):
            self._add("make", path, name, name_of_class(now))
            for key in fields:
                self._add_replacement(ABSENT, fields, [*path, key], key)
        elif merge == "join" and (rows := values.rows_after(old, now)) is not None:
            self._add(merge, path, name, rows)
        elif merge in ("max", "min") and values.is_amount(now):
            self._add(merge, path, name, now)
        elif (number := self._formula_for(now, container, name)) is not None:
            self._add("derive", path, name, [number, now])
        elif not self._is_carried(name) or isinstance(now, bool):
            self._add("set", path, name, now, collects and isinstance(now, deque | set))
        elif is_first and self._slot is not None:
            # What is made when it is first needed has the first batch's value.
            self._add("default", path, name, now, name in self._holders.flows.recurrent)
        else:
            self._add("set", path, name, now, needs_order=True)

    def _is_carried(self, name: str) -> bool:
        return name in self._writes.carried or name in self._holders.flows.recurrent

    def _formula_for(self, value: Any, container: Any, name: str) -> int | None:
        for number, formula in enumerate(self._writes.formulas.get(name, ())):
            if values.is_same(values.value_of(formula, container), value):
                return number
        return None

    def _compare_array(self, old: Any, now: Any, path: list[Any], name: str) -> None:
        if old.shape != now.shape or not (differs := old != now).any():
            return
        if name in self._writes.counted:
            self._add("add", path, name, now - old)
        else:
            places = torch.where(differs) if torch.is_tensor(now) else np.nonzero(differs)
            operand = [places, now[places]] if now.ndim else [(), now + 0]
            self._add("put", path, name, operand, self._is_carried(name))
        self._undo_with(path, now.__setitem__, ..., old)

    def _compare_items(self, before: _Before, now: Any, path: list[Any], name: str) -> None:
        old = before.copied
        if isinstance(now, list) and len(now) == len(old) and name in self._writes.counted:
            for index, each in enumerate(old):
                self._compare(_Before(each), now, [*path, index], name)
            return
        if before.items is not None and not values.has_changed(before.items):
            return
        if (added := values.items_added(old, now)) is None:
            self._add("set", path, name, copy.copy(now), needs_order=True)
        elif added:
            self._add("extend", path, name, added)
        else:
            return
        self._undo_with(path, values.refill, now, old)

    @torch.no_grad()
    def apply(self, changes: list[Change]) -> list[str]:
        """Returns the attributes that have become each worker's own."""
        own, names = self._holders.own, []
        for kind, path, operand in sorted(changes, key=lambda each: each[0] == "derive"):
            holder, *keys = path
            if kind == "own" and (holder, keys[0]) not in own:
                own.add((holder, keys[0]))
                names.append(f"{holder}.{keys[0]}")
            if (holder, keys[0]) in own and not _replaces_all(kind, path):
                continue
            container: Any = vars(self._owners[holder])
            for key in keys[:-1]:
                value = container[key]
                container = value if isinstance(value, dict | list) else vars(value)
            if kind == "derive":
                formulas = self._writes.formulas.get(keys[-1], [])[operand[0] :]
                value = values.value_of(formulas[0], container) if formulas else ABSENT
                container[keys[-1]] = operand[1] if value is ABSENT else value
            elif kind == "make":
                made: Any = object.__new__(find_class(operand) or object)
                self._holders.fields_of(made)
                values.apply("default", container, keys[-1], made)
            else:
                values.apply(kind, container, keys[-1], operand)
        return names


def _replaces_all(kind: str, path: list[Any]) -> bool:
    return kind == "set" and len(path) == 2

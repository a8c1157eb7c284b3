"""What a pass does to the attributes of callbacks and modules, so that every worker can repeat it.

A pass runs on one worker, and may be lost or run twice. So its changes are taken out again, and
travel with its gradients. Every worker then applies those of all passes, in their order. Lists grow
and sums add up as in one process, and of several assignments the last holds.
"""

import copy
import functools
import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline._adapters import values
from paceline._adapters.holders import DEEPEST, MOST_SMALL_ELEMENTS, Holders
from paceline._adapters.packing import extent_of
from paceline._adapters.patching import ABSENT
from paceline._errors import Refusal

# A longer container is not watched, unless the code is seen to change it.
_MOST_ITEMS = 1024
_PLAIN = (type(None), bool, int, float, str)

Change = list[Any]
"""The kind of change, the path from a holder's name to the value, and the operand."""


class _Before(NamedTuple):
    value: Any
    inside: dict[Any, "_Before"] | None = None
    """What a dict or a helper held."""
    copied: Any = None
    """A copy of a list or an array."""


_NOTHING = _Before(ABSENT)


class Effects:
    def __init__(self, holders: Holders) -> None:
        self._holders, self._writes = holders, holders.writes
        self._watched = [each for each in holders.all if each.acts_in_passes]
        self._owners = {each.name: each.owner for each in holders.all}
        self._before: list[dict[str, _Before]] = []
        self._changes: list[Change] = []
        self._undoing: list[Callable[[], None]] = []
        self._is_evaluation = False
        self.unshared: list[str] = []
        """What the last `end` has found that needs all of an evaluation's batches on one worker."""

    def _table_of(self, value: Any) -> dict[Any, Any] | None:
        return value if isinstance(value, dict) else self._holders.fields_of(value)

    def begin(self) -> None:
        self._before = [
            {name: self._note(value, name, 0) for name, value in self._holders.attributes(each)}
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
            return _Before(value, copied=copy.copy(value) if is_watched else None)
        table = self._table_of(value)
        if table is None or (len(table) > _MOST_ITEMS and not is_changed):
            return _Before(value)
        inside = {
            key: self._note(each, name if table is value else key, depth + 1)
            for key, each in table.items()
        }
        return _Before(value, inside)

    @torch.no_grad()
    def end(self, is_evaluation: bool = False) -> list[Change]:
        """Undoes the changes since `begin`, and returns them."""
        self._changes, self.unshared, self._is_evaluation = [], [], is_evaluation
        self._undoing = []
        for holder, before in zip(self._watched, self._before, strict=True):
            for name in {**before, **dict(self._holders.attributes(holder))}:
                path = [holder.name, name]
                self._compare(before.get(name, _NOTHING), vars(holder.owner), path, name)
        # A formula is checked on the values that the pass has left.
        for undo in self._undoing:
            undo()
        self._before = []
        return self._changes

    def _add(self, kind: str, path: list[Any], operand: Any) -> bool:
        """What cannot travel stays with each worker, as does a large value that is assigned."""
        extent = extent_of([path, operand]) if type(operand) not in _PLAIN else extent_of(path[-1])
        if extent is None and kind != "set" and self._is_evaluation:
            return self._cannot_share(path)
        most = math.inf if self._is_evaluation or kind != "set" else MOST_SMALL_ELEMENTS
        if extent is None or extent.elements > most:
            self._changes.append(["local", path[:2], None])
            return False
        self._changes.append([kind, path, operand])
        return True

    def _cannot_share(self, path: list[Any]) -> bool:
        self.unshared.append(".".join(map(str, path)))
        self._changes.append(["local", path[:2], None])
        return True

    def _compare(self, before: _Before, container: Any, path: list[Any], name: str) -> None:
        old, now = before.value, values.item(container, path[-1])
        if now is not old:
            if self._add_replacement(old, container, path, name):
                self._undoing.append(functools.partial(values.put, container, path[-1], old))
        elif before.inside is not None and (table := self._table_of(now)) is not None:
            for key in {**before.inside, **table}:
                inner = name if table is now else key
                self._compare(before.inside.get(key, _NOTHING), table, [*path, key], inner)
        elif values.is_array(before.copied):
            self._compare_array(before.copied, now, path, name)
        elif before.copied is not None:
            self._compare_items(before.copied, now, path, name)

    def _add_replacement(self, old: Any, container: Any, path: list[Any], name: str) -> bool:
        now, is_new = values.item(container, path[-1]), old is ABSENT
        is_counted = name in self._writes.counted or isinstance(container, Counter)
        if now is ABSENT:
            return self._add("delete", path, None)
        if (
            is_counted
            and values.is_amount(now)
            and (is_new or old is None or values.is_amount(old))
        ):
            return self._add("add", path, now - old if values.is_amount(old) else now)
        if type(now) is list and (is_new or (is_counted and values.begins_with(now, old))):
            return self._add("extend", path, now[0 if is_new else len(old) :])
        if isinstance(now, dict) and is_new:
            empty = copy.copy(now)
            empty.clear()
            return self._add("default", path, empty) and all(
                self._add_replacement(ABSENT, now, [*path, key], name) for key in now
            )
        merge = self._writes.merges.get(name)
        if merge == "join" and (rows := values.rows_after(old, now)) is not None:
            return self._add(merge, path, rows)
        if merge in ("max", "min") and values.is_amount(now):
            return self._add(merge, path, now)
        for number, formula in enumerate(self._writes.formulas.get(name, ())):
            if values.is_same(values.value_of(formula, container), now):
                return self._add("derive", path, [number, now])
        return self._add_last("set", old, now, path, name, now)

    def _add_last(
        self, kind: str, old: Any, now: Any, path: list[Any], name: str, operand: Any
    ) -> bool:
        """Of these changes the last holds, which is wrong if it depends on those before it. In the
        training a number is then like one rank's own."""
        if self._is_evaluation and name in self._writes.carried | self._writes.derived:
            return self._cannot_share(path)
        if name in self._writes.carried and values.holds_arrays(old) and values.holds_arrays(now):
            raise Refusal(
                f"{'.'.join(map(str, path))} carries a tensor from one batch to the next, but any "
                "worker may compute any batch; begin it anew in each batch, make a moving average "
                f'a buffer, or give buffers={{"{path[1]}": "local"}} if it does not affect the '
                "training"
            )
        return self._add(kind, path, operand)

    def _compare_array(self, old: Any, now: Any, path: list[Any], name: str) -> None:
        if old.shape != now.shape or not (differs := old != now).any():
            return
        if name in self._writes.counted:
            self._add("add", path, now - old)
        else:
            places = torch.where(differs) if torch.is_tensor(now) else np.nonzero(differs)
            operand = [places, now[places]] if now.ndim else [(), now + 0]
            self._add_last("put", old, now, path, name, operand)
        self._undoing.append(functools.partial(now.__setitem__, ..., old))

    def _compare_items(self, old: Any, now: Any, path: list[Any], name: str) -> None:
        if isinstance(now, set):
            is_taken = now != old and self._add("extend", path, now - old)
        elif isinstance(now, deque) and len(now) == now.maxlen:
            ends = (list(old)[dropped:] for dropped in range(len(old) + 1))
            kept = len(next(each for each in ends if values.begins_with(now, each)))
            is_taken = kept < len(now) and self._add("extend", path, list(now)[kept:])
        elif values.begins_with(now, old):
            is_taken = len(now) > len(old) and self._add("extend", path, list(now)[len(old) :])
        elif isinstance(now, list) and len(now) == len(old) and name in self._writes.counted:
            for index, each in enumerate(old):
                self._compare(_Before(each), now, [*path, index], name)
            return
        else:
            # Some items have gone or changed, as in a list that is kept short.
            is_taken = (
                self._cannot_share(path)
                if self._is_evaluation
                else self._add("set", path, copy.copy(now))
            )
        if is_taken:
            self._undoing.append(functools.partial(values.refill, now, old))

    @torch.no_grad()
    def apply(self, changes: list[Change]) -> None:
        for kind, (holder, *keys), operand in sorted(changes, key=lambda e: e[0] == "derive"):
            if kind == "local":
                self._holders.local.add((holder, keys[0]))
            if (holder, keys[0]) in self._holders.local:
                continue
            container: Any = vars(self._owners[holder])
            for key in keys[:-1]:
                value = container[key]
                container = value if isinstance(value, dict | list) else vars(value)
            if kind == "derive":
                formulas = self._writes.formulas.get(keys[-1], [])[operand[0] :]
                value = values.value_of(formulas[0], container) if formulas else ABSENT
                container[keys[-1]] = operand[1] if value is ABSENT else value
            else:
                values.apply(kind, container, keys[-1], operand)

"""Finds a plain attribute that carries a value from pass to pass, such as a hidden state.

Each worker would carry its own. Many attributes only keep a pass's result or a cache. So one is
refused only if it keeps changing in the same form, and a pass is then seen to read the old value.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline._errors import Refusal
from paceline._frameworks.base import Framework, Tensor
from paceline._guards.probe import Probe
from paceline._replica.attributes import Attribute

# So many steps must have changed it. An integer must have counted on in all of them.
_CHANGES, _COUNTS = 2, 6


@dataclass
class _History:
    attribute: Attribute
    changes: int = 0
    probes: int = 0
    direction: int = 0
    last_step: int = 0
    is_harmless: bool = False


class Carried:
    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._histories: dict[str, _History] = {}
        self._steps = 0
        self._probe: Probe | None = None
        self._before: tuple[object, object] = None, None
        self._in_place: list[Attribute] = []
        self._versions: list[tuple[Tensor, int]] = []

    def begin_passes(self, watched: list[Attribute]) -> None:
        if self._steps < _COUNTS or self._steps.bit_count() == 1:
            self._in_place = [each for each in watched if self._framework.is_tensor(each.value)]
        self._versions = self._read_versions()
        due = (each for each in self._histories.values() if self._is_due(each))
        if (history := next(due, None)) is not None:
            # If this step shows nothing, the next probe comes later.
            history.changes, history.probes = 0, history.probes + 1
            self._open_probe(history.attribute)

    def _open_probe(self, attribute: Attribute) -> None:
        self._before = self._form(attribute.value), self._content(attribute.value)
        self._probe = Probe(attribute)

    def close_probe(self) -> Probe | None:
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.close()
        return probe

    def end_pass(self) -> None:
        if (probe := self.close_probe()) is None:
            return
        name, value = probe.attribute.name, probe.attribute.value
        if self._form(value) != self._before[0] or self._content(value) == self._before[1]:
            self._open_probe(probe.attribute)
        elif probe.was_read:
            raise Refusal(
                f"the inner loop carries the attribute {name} from one micro-batch to the next, "
                "but any worker may compute any of them; start a hidden state anew in each. Make "
                'a counter or an average a buffer, with "sum" or "mean" in Job(..., buffers=). '
                f'If it does not affect the training, give buffers={{"{name}": "local"}}'
            )
        else:
            self._histories[name].is_harmless = True

    def end_passes(self, assigned: list[tuple[Attribute, Any]]) -> None:
        self._steps += 1
        versions = zip(self._in_place, self._versions, self._read_versions(), strict=True)
        in_place = [
            (e, was[0]) for e, was, now in versions if was[0] is now[0] and was[1] != now[1]
        ]
        self._versions = []
        for attribute, old in (*assigned, *in_place):
            form = self._form(attribute.value)
            if form is not None and form == self._form(old):
                self._note(attribute, old)

    def _read_versions(self) -> list[tuple[Tensor, int]]:
        values, framework = [each.value for each in self._in_place], self._framework
        return [(v, framework.versions_of([v])[0] if framework.is_tensor(v) else 0) for v in values]

    def _note(self, attribute: Attribute, old: Any) -> None:
        history = self._histories.setdefault(attribute.name, _History(attribute))
        history.attribute = attribute
        if type(old) is int:
            direction = (attribute.value > old) - (attribute.value < old)
            if direction != history.direction or history.last_step + 1 != self._steps:
                history.changes = 0
            history.direction, history.last_step = direction, self._steps
        history.changes += 1

    def _is_due(self, history: _History) -> bool:
        attribute = history.attribute
        if history.is_harmless:
            return False
        if type(attribute.value) is not int:
            return history.changes >= _CHANGES << history.probes
        # A cache's length also counts up, while the samples get longer.
        return history.changes >= _COUNTS << history.probes and "len" not in attribute.key.lower()

    def _form(self, value: Any) -> object:
        """None for a value that is not watched."""
        if type(value) is tuple:
            forms = tuple(map(self._form, value))
            return forms if any(map(self._framework.is_tensor, value)) else None
        if self._framework.is_tensor(value):
            return tuple(value.shape) if self._framework.is_readable(value) else None
        if isinstance(value, np.ndarray):
            return value.shape
        return (
            float if isinstance(value, float | np.floating) else int if type(value) is int else None
        )

    def _content(self, value: Any) -> object:
        framework = self._framework
        if type(value) is tuple:
            return tuple(map(self._content, value))
        if isinstance(value, np.ndarray):
            return value.tobytes()
        return framework.bytes_of([value]) if framework.is_readable(value) else repr(value)

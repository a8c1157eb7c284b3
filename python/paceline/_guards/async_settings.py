"""Finds settings that a script changes only once in async mode, where each step is one worker's.

The other workers never see such a change, so a script must derive it from the step's number in
every step. Once it has changed something, these checks take the change away before its next steps,
and see whether it comes back.
"""

import math
import warnings
from typing import Any

from paceline._data.sources import EPOCH_PART
from paceline._engine.records import StepState
from paceline._errors import Refusal
from paceline._frameworks.base import Optimizer, Stateful
from paceline._ps.replica import PsReplica
from paceline._replica.replica import Replica

_REMEDY = "set it from step.number before the inner loop of every step, or use --mode sync"
# Which value each trial starts with: the one from before the change, or from after it. No script
# that sets its own follows this order by chance.
_TRIALS = (0, 1, 1, 0, 1, 0, 0, 1, 0, 0, 1, 1)
_WATCHED = {"requires_grad": "which parameters are frozen", "train_mode": "the train mode"}
_WATCHED[EPOCH_PART] = "the dataset's epoch"

_Key = tuple[int, int, str]  # An optimizer's number, a group's, and a setting's name.


class _Trials:
    """For a value that has no NaN. A script that never corrects it does not set it."""

    def __init__(self, what: str, part: Stateful) -> None:
        self._what, self._part = what, part
        self._values: list[Any] = []
        self._done = 0
        self._is_trusted = False

    def begin_step(self) -> None:
        if not self._values:
            self._values.append(self._part.get())
        elif len(self._values) == 2 and not self._is_trusted:
            self._part.set(self._values[_TRIALS[self._done]])

    def finish_step(self) -> None:
        if self._is_trusted:
            return
        value = self._part.get()
        if len(self._values) == 1:
            self._values += [value] * (value != self._values[0])
            return
        self._is_trusted = value != self._values[_TRIALS[self._done]]
        self._done += 1
        if self._done == len(_TRIALS) and not self._is_trusted:
            raise Refusal(
                f"the script has changed {self._what} once, but in async mode the other workers "
                f"never see that step; {_REMEDY}"
            )


def _is_nan(value: Any) -> bool:
    return any(map(_is_nan, value)) if isinstance(value, tuple) else value != value


class AsyncSettings:
    def __init__(self, replica: Replica, ps: PsReplica) -> None:
        self._replica, self._ps = replica, ps
        parts = replica.state.parts
        self._trials = [_Trials(what, parts[n]) for n, what in _WATCHED.items() if n in parts]
        # Each setting that the script has changed, with the first such step and its value before.
        self._changed: dict[_Key, tuple[int, Any]] = {}
        self._expected: dict[_Key, Any] = {}
        self._script_steps_scheduler: bool | None = None

    def begin_step(self, step: StepState) -> None:
        for each in self._trials:
            each.begin_step()
        for key, (first, value) in self._changed.items():
            if step.info.number >= first:
                self._set(key, (math.nan,) * len(value) if isinstance(value, tuple) else math.nan)
            elif not self._ps.schedule.has_schedulers:
                self._set(key, value)
        self._expected = self._settings()

    def before_update(self, step: StepState, optimizer: Optimizer) -> None:
        settings = self._settings()
        for key in self._changed:
            if self._replica.optimizers[key[0]] is optimizer and _is_nan(settings[key]):
                raise Refusal(
                    f"the script has changed the optimizer's {key[2]} once, or from its last "
                    f"value, but in async mode the other workers never see that; {_REMEDY}"
                )
        self._note_changes(step.info.number, settings, self._expected)
        self._expected = settings

    def finish_step(self, step: StepState, has_schedule_moved: bool) -> None:
        for each in self._trials:
            each.finish_step()
        self.restore()
        settings, number = self._settings(), step.info.number
        if self._ps.schedule.has_schedulers and has_schedule_moved:
            self._ps.schedule.move_to(number + 1)
            self._expected = self._settings()
        self._note_changes(number + 1, settings, self._expected)
        if self._ps.schedule.has_schedulers and step.is_pushed and not step.is_rejected:
            self._check_scheduler_is_stepped(has_schedule_moved)

    def restore(self) -> None:
        """A step without an update may end before the script has set its values."""
        settings = self._settings() if self._changed else {}
        for key, (_, value) in self._changed.items():
            if _is_nan(settings[key]):
                self._set(key, value)

    def _settings(self) -> dict[_Key, Any]:
        framework = self._replica.framework
        return {
            (number, index, name): value.item() if framework.is_tensor(value) else value
            for number, optimizer in enumerate(self._replica.optimizers)
            for index, group in enumerate(framework.hyperparameters(optimizer))
            for name, value in group.items()
            if framework.is_tensor(value) or isinstance(value, float | tuple) or type(value) is int
        }

    def _set(self, key: _Key, value: Any) -> None:
        optimizer, framework = self._replica.optimizers[key[0]], self._replica.framework
        old = framework.hyperparameters(optimizer)[key[1]][key[2]]
        if framework.is_tensor(old):
            old.fill_(value)
        else:
            framework.set_hyperparameter(optimizer, key[1], key[2], value)

    def _note_changes(
        self, number: int, settings: dict[_Key, Any], before: dict[_Key, Any]
    ) -> None:
        if settings != before:
            for key in settings.keys() & before.keys():
                if settings[key] != before[key]:
                    self._changed.setdefault(key, (number, before[key]))

    def _check_scheduler_is_stepped(self, has_moved: bool) -> None:
        """Async mode moves a scheduler in every step, so one for epochs would run out at once."""
        if all(position is None for position in self._replica.schedule_positions()):
            return
        if self._script_steps_scheduler is None and not has_moved:
            warnings.warn(
                "the script has not stepped its scheduler, but async mode moves that once for each "
                "step; give it a length in steps, and call scheduler.step() in each",
                stacklevel=1,
            )
        if self._script_steps_scheduler not in (None, has_moved):
            raise Refusal(
                "the script steps its scheduler in only some steps, but async mode moves that once "
                "for each; give it a length in steps, and call scheduler.step() in each"
            )
        self._script_steps_scheduler = has_moved

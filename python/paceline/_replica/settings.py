"""What a script has chosen before its job began: its classes, and its initial settings.

The coordinator refuses a start in which these differ. When it admits one all the same, for a longer
job or under --accept-changes, whatever differs wins over the checkpoint.
"""

import copy
import functools
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from paceline._binding.abi import Topic
from paceline._binding.handle import Handle
from paceline._frameworks.base import Framework, Model, Optimizer, Stateful
from paceline._replica.replay import Replay
from paceline._replica.state import State

PART = "(initial settings)"

# These choose how a framework computes, or hold a scheduler's progress. Versions differ in them.
_NO_SETTINGS = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
_NO_SETTINGS |= {"verbose", "optimizer", "last_epoch", "last_lr", "_last_lr", "_step_count", "best"}
_NO_SETTINGS |= {"_get_lr_called_within_step", "_is_initial", "_var_name", "mode_worse"}
_OF_SCHEDULE = re.compile(" of scheduler|^(class|lr|initial_lr) of optimizer")
_LONGEST_TEXT = 120
_NAMES_SHOWN = 3
# Groups beyond this many are described together, as with a rate for each parameter.
_MOST_GROUPS = 64


def _short(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT - 20]}... ({zlib.crc32(text.encode()):08x})"


def _names(names: list[str]) -> str:
    text = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        text += f" and {len(names) - _NAMES_SHOWN} more ({zlib.crc32(repr(names).encode()):08x})"
    return text


def _spell(value: Any, depth: int = 0) -> str:
    """Gives equal values the same text in every process, so it shows no address and no code."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool | str | None):
        return repr(value)
    if isinstance(value, int | float):
        # The last bits of a computed rate may differ between machines.
        return f"{value:.12g}"
    if callable(value) and not _has_settings(value):
        return "a function"
    if depth > 4:
        return "..."
    if isinstance(value, list | tuple):
        return f"[{', '.join(_spell(item, depth + 1) for item in value)}]"
    if isinstance(value, dict):
        pairs = ((key, item) for key, item in value.items() if _is_setting(key, item))
        return "{" + ", ".join(sorted(f"{k}: {_spell(v, depth + 1)}" for k, v in pairs)) + "}"
    inner = _spell(vars(value), depth + 1) if _has_settings(value) else ""
    return type(value).__name__ + inner


def _has_settings(value: Any) -> bool:
    return any(hasattr(value, name) for name in ("last_epoch", "clip_norm", "_coeff"))


def _is_setting(name: Any, value: Any) -> bool:
    """An option that a new version of a framework adds is off by default."""
    return name not in _NO_SETTINGS and value is not None and value is not False


def _numbered(kind: str, number: int, count: int) -> str:
    return kind if count == 1 else f"{kind} {number}"


class Settings:
    def __init__(
        self,
        handle: Handle,
        framework: Framework,
        optimizers: list[Optimizer],
        schedulers: dict[str, list[Any]],
    ) -> None:
        """`schedulers` has those that are outside the optimizers, by their part of the state."""
        self._handle, self._framework = handle, framework
        self._scheduler_parts = schedulers
        self._replay = Replay(framework, optimizers, schedulers)
        self._texts: dict[str, str] = {"steps": str(handle.length)}
        self._topics: dict[str, Topic] = {}
        self._restorers: dict[str, Callable[[], object]] = {}
        for number, optimizer in enumerate(optimizers):
            self._note_optimizer(_numbered("optimizer", number, len(optimizers)), optimizer)
        for number, scheduler in enumerate(self._replay.schedulers):
            self._note_scheduler(
                _numbered("scheduler", number, len(self._replay.schedulers)), scheduler
            )

    @property
    def part(self) -> Stateful:
        return Stateful(lambda: json.dumps(self._texts, sort_keys=True), lambda _: None)

    def note_modules(self, modules: Iterator[tuple[str, Model]]) -> None:
        names = defaultdict(list)
        for name, module in modules:
            kind = type(module).__name__
            rate = getattr(module, "p", None) if "Dropout" in kind else None
            names[kind if rate is None else f"{kind}({_spell(rate)})"].append(name or "the model")
        for kind, found in names.items():
            self.note(f"modules of class {kind}", _names(found))

    def note_names(self, what: str, names: list[str], restore: Callable[[], object]) -> None:
        self._restorers[what] = restore
        if names:
            self.note(what, _names(names))

    def note(self, name: str, text: str, topic: Topic = Topic.SETTING) -> None:
        self._texts[name], self._topics[name] = _short(text), topic

    def describe(self) -> None:
        """Tells the library, which compares the description with the job's."""
        rest = []
        for name, topic in self._topics.items():
            group = re.search(r"group (\d+)", name)
            if group and int(group[1]) >= _MOST_GROUPS:
                rest += [f"{name}: {self._texts[name]}"] * (topic == Topic.SETTING)
            else:
                self._handle.describe(topic, name, self._texts[name])
        if rest:
            self._handle.describe(
                Topic.SETTING, "further parameter groups", _short(", ".join(rest))
            )

    def _note_value(
        self, owner: str, name: str, value: Any, topic: Topic, assign: Callable[[Any], object]
    ) -> None:
        if name in _NO_SETTINGS:
            return
        first = value if _has_settings(value) or callable(value) else copy.copy(value)
        self._restorers[f"{name} of {owner}"] = lambda: assign(copy.copy(first))
        if _is_setting(name, value):
            self.note(f"{name} of {owner}", _spell(value), topic)

    def _note_optimizer(self, owner: str, optimizer: Optimizer) -> None:
        self.note(f"class of {owner}", type(optimizer).__name__)
        groups = self._framework.hyperparameters(optimizer)
        for number, group in enumerate(groups):
            where = owner if len(groups) == 1 else f"{owner}, group {number}"
            for name, value in group.items():
                # A scheduler has already made its first rate, which may depend on the length.
                topic = Topic.SCHEDULE if name == "lr" and "initial_lr" in group else Topic.SETTING
                assign = functools.partial(
                    self._framework.set_hyperparameter, optimizer, number, name
                )
                self._note_value(where, name, value, topic, assign)

    def _note_scheduler(self, owner: str, scheduler: Any) -> None:
        self.note(f"class of {owner}", type(scheduler).__name__)
        for name, value in getattr(scheduler, "__dict__", {}).items():
            topic = Topic.SETTING if name == "base_lr" else Topic.SCHEDULE
            self._note_value(owner, name, value, topic, functools.partial(setattr, scheduler, name))

    def load(self, state: State, values: dict[str, Any], kept: set[str]) -> bool:
        """Loads the incoming state, but for what the script has changed since the job began.

        Returns whether there is any such change.
        """
        if PART not in values:
            # The first release kept no settings, and let a script leave its scheduler out.
            state.load(values, kept | (self._scheduler_parts.keys() - values.keys()))
            return False
        theirs = json.loads(values[PART])
        changed = {n for n in {*theirs, *self._texts} if theirs.get(n) != self._texts.get(n)}
        steps = self._steps_to_replay(values, changed)
        if steps is not None:
            kept = kept | {"scheduler", *self._scheduler_parts}
        if any(name.startswith("class of optimizer") for name in changed):
            kept = kept | {"optimizer", "(inner optimizers)"}
        state.load(values, kept)
        for name in sorted(changed & self._restorers.keys()):
            self._restorers[name]()
        if steps is not None:
            self._replay.run(steps)
        return bool(changed)

    def _steps_to_replay(self, values: dict[str, Any], changed: set[str]) -> list[int] | None:
        """None means that the checkpoint's schedulers go on."""
        replay = self._replay
        steps = replay.steps_in(values)
        has_new_class = any(name.startswith("class of scheduler") for name in changed)
        if has_new_class and not replay.is_possible:
            return [0] * len(steps)
        has_changed = any(map(_OF_SCHEDULE.search, changed))
        has_changed |= "steps" in changed and replay.has_only_functions
        return steps if has_changed and replay.is_possible else None

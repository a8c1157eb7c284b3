"""Has each callback's report of a log line, an evaluation or a save happen once."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from paceline._adapters import rank
from paceline._adapters.habits import mentions, overrides
from paceline._adapters.packing import what_travels
from paceline._adapters.sharing import sharing
from paceline._adapters.training import Training
from paceline._trainer.reporters import is_reporter

# Every worker must act on these in the same step.
SHARED_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate")
FLAGS = (*SHARED_FLAGS, "should_log")
_REPORTING_EVENTS = ("on_log", "on_evaluate", "on_predict", "on_save", "on_train_end")
_SHOWN_ANYWAY = ("loss", "learning_rate", "epoch")


def _has_hook(callback: Any, event: str) -> bool:
    return getattr(type(callback), event, None) is not getattr(TrainerCallback, event)


def defer_flags(training: Training, control: Any, kept: dict[str, bool]) -> None:
    """Puts back the `kept` flags, and leaves any others that are raised to the next agreement."""
    training.deferred.update(e for e in SHARED_FLAGS if getattr(control, e) and not kept[e])
    vars(control).update(kept)


def _main_first(name: str, call: Callable[[], None], values: dict[str, Any], control: Any) -> Any:
    """The other workers then make the call with its values. All take its flags."""

    def on_main() -> list[Any]:
        given = what_travels(values)
        call()
        return [given, vars(control)]

    done = sharing.once(name, on_main)
    given, flags = done.value or ({}, {})
    if not done.has_run_here:
        values.update(given)
        with sharing.repeating():
            call()
    vars(control).update(flags)
    return given


def _groups(callbacks: list[Any], event: str) -> list[tuple[bool, list[Any]]]:
    """Each comes with whether the main worker goes first, as it always does in the first.

    A worker that dies in one group leaves only that to be repeated, so each of the script's
    callbacks that may do something for rank 0 has its own.
    """
    groups: list[tuple[bool, list[Any]]] = []
    for is_own, run in itertools.groupby(callbacks, lambda each: overrides(each, [event])):
        some = list(run)
        if not is_own:
            reports = any(is_reporter(each) and _has_hook(each, event) for each in some)
            groups.append((not groups or reports, some))
            continue
        groups += [(True, [])] * (not groups)
        for each in some:
            is_ranked = is_reporter(each) or mentions(each, [event], {*rank.NAMES, *FLAGS})
            groups.append((is_ranked, [each]))
    return groups


class Events:
    def __init__(self) -> None:
        self.training: Training | None = None

    def call(
        self, stock: Callable[..., Any], handler: Any, event: str, *arguments: Any, **more: Any
    ) -> Any:
        if event not in _REPORTING_EVENTS or not sharing.is_shared:
            return stock(handler, event, *arguments, **more)
        args, state, control = arguments
        values = more.get("logs", more.get("metrics")) or {}
        name = f"{event} {sorted(map(str, values))}"
        # An evaluation has merged the nodes anyway.
        is_plain_line = event == "on_log" and not any(str(e).endswith("_runtime") for e in values)
        if is_plain_line and self.training is not None and self.training.logs_alone:
            with self.training.logging_alone():
                self._show(values)
                before = {name: getattr(control, name) for name in SHARED_FLAGS}
                vars(control).update(vars(stock(handler, event, *arguments, **more)))
                defer_flags(self.training, control, before)
                return control
        line = state.log_history[-1] if event == "on_log" and state.log_history else {}

        def call(callbacks: list[Any]) -> None:
            some = copy.copy(handler)
            some.callbacks = callbacks
            vars(control).update(vars(stock(some, event, args, state, control, **more)))

        for number, (is_ranked, callbacks) in enumerate(_groups(handler.callbacks, event)):
            if not is_ranked:
                call(callbacks)
                continue
            given = _main_first(name, functools.partial(call, callbacks), values, control)
            if number == 0:
                line.update(given)
                if event == "on_log":
                    self._show(given)
        return control

    def _show(self, line: dict[str, Any]) -> None:
        if self.training is not None and sharing.is_main:
            self.training.show({k: v for k, v in line.items() if k not in _SHOWN_ANYWAY})

"""Steps a script's schedulers from their beginning to where those of a checkpoint are."""

import copy
import warnings
from typing import Any

from paceline._frameworks.base import Framework, Optimizer
from paceline._replica.state import as_list

# Schedulers write these. Some optimizers keep their own progress in a group's other entries.
_SCHEDULED = ("lr", "initial_lr", "momentum", "betas")


def _position(attributes: Any) -> int | None:
    """Takes a scheduler's attributes or its state. A chain is where its first member is."""
    if not isinstance(attributes, dict):
        return None
    if "last_epoch" in attributes or not attributes.get("_schedulers"):
        return attributes.get("last_epoch")
    first = attributes["_schedulers"][0]
    return _position(getattr(first, "__dict__", first))


class Replay:
    def __init__(
        self, framework: Framework, optimizers: list[Optimizer], parts: dict[str, list[Any]]
    ) -> None:
        """`parts` has the schedulers outside the optimizers, by their part of the state."""
        self._framework, self._optimizers = framework, optimizers
        outer = [each for part in parts.values() for each in part]
        # Each scheduler, with the part of the state that holds it and its number there.
        places = {id(s): (s, name, n) for name, part in parts.items() for n, s in enumerate(part)}
        for number, inner in enumerate(map(framework.inner_scheduler, optimizers)):
            if inner is not None:
                places[id(inner)] = inner, "optimizer", number
        self._places = list(places.values())
        self.schedulers = [scheduler for scheduler, _, _ in self._places]
        stateful = [*map(framework.settings_of, optimizers), *map(framework.stateful, outer)]
        self._initial = [(part, copy.deepcopy(part.get())) for part in stateful]
        self._first = [_position(getattr(each, "__dict__", None)) for each in self.schedulers]
        follows_a_metric = any(hasattr(each, "num_bad_epochs") for each in self.schedulers)
        self.is_possible = (
            bool(self.schedulers) and None not in self._first and not follows_a_metric
        )
        # Such a function may know the job's length, though no setting shows it.
        self.has_only_functions = all("Lambda" in type(each).__name__ for each in self.schedulers)

    def steps_in(self, values: dict[str, Any]) -> list[int]:
        """How often each scheduler has stepped in a state. One that it lacks never has."""
        steps = []
        for (_, name, number), first in zip(self._places, self._first, strict=True):
            saved: Any = next(iter(as_list(values.get(name))[number:]), {})
            position = _position(saved.get("learning_rate") if name == "optimizer" else saved)
            steps.append(0 if position is None or first is None else position - first)
        return steps

    def run(self, steps: list[int]) -> None:
        """Many schedulers work from their last rate, so they go step by step."""
        framework = self._framework
        loaded = list(map(framework.hyperparameters, self._optimizers))
        for part, value in self._initial:
            part.set(copy.deepcopy(value))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*lr_scheduler.step")
            if len(set(steps)) == 1:
                order = self.schedulers * steps[0]
            else:
                # They have not stepped together, as when a decay follows a warm-up.
                order = [
                    s for s, count in zip(self.schedulers, steps, strict=True) for _ in range(count)
                ]
            for scheduler in order:
                scheduler.step()
        for optimizer, groups in zip(self._optimizers, loaded, strict=True):
            for number, group in enumerate(groups):
                for name in group.keys() - _SCHEDULED:
                    framework.set_hyperparameter(optimizer, number, name, group[name])

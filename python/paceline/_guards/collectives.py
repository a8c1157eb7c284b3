"""Refuses collectives among a job's steps, where workers come, go and fall behind."""

from collections.abc import Callable

from paceline._engine.engine import Engine
from paceline._engine.records import Phase
from paceline._errors import Refusal
from paceline._process import collectives

# This guards a framework's operations, and returns the size of its default group, or 1.
GuardGroups = Callable[[], int]

_CAUSE = "which would hang once a worker dies or falls behind"
_REMOVAL = "If a library makes the call, remove init_process_group() or init_parallel_env()"


class JobCollectives:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        collectives.listen(self._on_collective)

    def _on_collective(self, name: str) -> None:
        step, in_map = self._engine.step, self._engine.in_map
        if step is not None and step.phase is Phase.PASSES:
            raise Refusal(
                f"the inner loop runs {name} on a process group, but workers have different "
                "numbers of micro-batches, and would wait for each other; compute the loss from "
                f"one micro-batch, and enlarge micro_batch if it needs more samples. {_REMOVAL}"
            )
        if step is not None or in_map:
            raise Refusal(
                f"{'job.map()' if in_map else 'a step'} runs {name} on a process group, "
                f"{_CAUSE}; use step.loss or job.log() for means, and the values of job.map() to "
                f"share others. {_REMOVAL}"
            )


class ExchangeCollectives:
    """A DataParallel's loop is the script's own, so only a further step shows a call is in it."""

    def __init__(self) -> None:
        self._has_begun = False
        self._called: str | None = None
        collectives.listen(self._on_collective)

    def _on_collective(self, name: str) -> None:
        if not self._has_begun:
            raise Refusal(
                f"the script runs {name} on a process group before its first step has ended, while "
                "other workers may wait for this one's weights; move it before DataParallel(), or "
                f"remove it. {_REMOVAL}"
            )
        self._called = name

    def before_exchange(self) -> None:
        self._has_begun = True
        if self._called is not None:
            raise Refusal(
                f"the script runs {self._called} on a process group between two steps, {_CAUSE}; "
                f"move it after the loop, or use a Job and its map(). {_REMOVAL}"
            )

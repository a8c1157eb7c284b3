"""Follows a script's updates and calls of zero_grad(), to see gradients that it drops unawares."""

import math
from dataclasses import dataclass

from paceline._binding import abi
from paceline._engine.records import Phase, StepState
from paceline._errors import Refusal
from paceline._frameworks.base import Optimizer
from paceline._replica.replica import Replica

# Leaving out an update skips a step. It is taken for accumulation only when that keeps happening:
# in this many steps, with no two updates in a row between them.
_FEWEST_DROPPED = 3
# The pattern must last for this many updates if its gaps are uneven, or most steps have had one.
_IRREGULAR_PATTERN, _LONG_PATTERN = 6, 16
_FEWEST_CLEARED_PASSES = 3


@dataclass
class _Record:
    """One optimizer's history."""

    steps: int = 0
    dropped: int = 0
    # These count the steps since its last update or zero_grad(), by whether another has stepped.
    waiting: int = 0
    waiting_beside_others: int = 0
    # These count since it last had two updates in a row.
    pattern_updates: int = 0
    pattern_dropped: int = 0


class Updates:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._records = {id(each): _Record() for each in replica.optimizers}
        self._last_step = replica.handle.query(abi.pace_job_total_steps) - 1
        self._cleared_in_pass: set[int] = set()
        # This is None once any pass has kept its gradients.
        self._cleared_passes: int | None = 0
        self._has_repeated = False
        self.begin_step()

    @property
    def has_stepped(self) -> bool:
        return bool(self._stepped)

    @property
    def are_done(self) -> bool:
        """Every optimizer has stepped, and none has ever done so twice in a step."""
        return len(self._done) == len(self._records) and not self._has_repeated

    def is_done(self, optimizer: Optimizer) -> bool:
        return id(optimizer) in self._done

    def after_step(self, optimizer: Optimizer) -> None:
        self._has_repeated |= id(optimizer) in self._done
        self._done.add(id(optimizer))

    def begin_step(self) -> None:
        self._done: set[int] = set()
        # These hold the ids of optimizers. The last has those whose finite gradients are gone.
        self._stepped: set[int] = set()
        self._cleared: set[int] = set()
        self._cleared_early: set[int] = set()
        self._has_passes = False

    def on_backward(self) -> None:
        self._cleared_in_pass.clear()

    def end_pass(self, has_weight: bool) -> None:
        self._has_passes = True
        if has_weight and self._cleared_passes is not None:
            is_cleared = self._cleared_in_pass == self._records.keys()
            self._cleared_passes = self._cleared_passes + 1 if is_cleared else None

    def on_zero_grad(self, step: StepState, optimizers: list[Optimizer]) -> None:
        keys = set(map(id, optimizers))
        self._cleared_in_pass |= keys
        for key in keys - self._stepped:
            self._records[key].waiting = self._records[key].waiting_beside_others = 0
        if step.phase is not Phase.UPDATE:
            return
        # Scripts often skip a step that is not finite in this way.
        if (early := keys - self._stepped - self._cleared) and self._is_finite(step):
            self._cleared_early |= early
        self._cleared |= keys

    def on_step(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._cleared_early:
            raise Refusal(
                "zero_grad() between the inner loop and optimizer.step() would drop the step's "
                "gradients; remove it, since Paceline clears them"
            )
        self._stepped.add(id(optimizer))

    def finish_step(self, step: StepState) -> None:
        if (self._cleared_passes or 0) >= _FEWEST_CLEARED_PASSES and math.isfinite(step.loss or 0):
            raise Refusal(
                "zero_grad() after batch.backward() drops each micro-batch's gradients, so nothing "
                "is trained; remove it, since Paceline clears them"
            )
        for optimizer in self._replica.optimizers:
            key, record = id(optimizer), self._records[id(optimizer)]
            # A step whose batches were all skipped says nothing about the script's updates.
            record.steps += math.isfinite(step.loss or 0)
            if key in self._stepped:
                self._note_update(step, record, clears=key in self._cleared)
            # A worker without passes cannot see whether the inner loop calls zero_grad().
            elif key not in self._cleared and self._has_passes and self._has_gradients(optimizer):
                if self._stepped:
                    record.waiting_beside_others += 1
                elif self._is_finite(step):
                    record.waiting += 1

    def _note_update(self, step: StepState, record: _Record, clears: bool) -> None:
        dropped = record.waiting
        # Optimizers that take turns never step together.
        if clears and len(self._stepped) > 1:
            dropped += record.waiting_beside_others
        record.waiting = record.waiting_beside_others = 0
        record.dropped += dropped
        record.pattern_dropped = record.pattern_dropped + dropped if dropped else 0
        record.pattern_updates = record.pattern_updates + 1 if dropped else 0
        is_regular = record.pattern_dropped == dropped * record.pattern_updates
        needed = (
            1 if step.info.number == self._last_step else 2 if is_regular else _IRREGULAR_PATTERN
        )
        if 2 * record.dropped < record.steps:
            needed = _LONG_PATTERN
        if record.pattern_dropped >= _FEWEST_DROPPED and record.pattern_updates >= needed:
            raise Refusal(
                "the script leaves out optimizer.step() in most steps, as to accumulate gradients, "
                "but each step's are dropped at its end; update in every step, with a larger "
                "batch_size and the same micro_batch. If those steps are meant to be skipped, call "
                "zero_grad() in them"
            )

    def _has_gradients(self, optimizer: Optimizer) -> bool:
        framework = self._replica.framework
        return any(
            framework.gradient_of(each) is not None for each in framework.optimized(optimizer)
        )

    def _is_finite(self, step: StepState) -> bool:
        """After one optimizer has stepped, the gradients are not worth reading."""
        if not math.isfinite(step.loss or 0):
            return False
        return self.has_stepped or self._replica.gradients.are_finite()

"""Hooks on a Job's model and optimizers, which raise where a script would train wrongly.

A script calls `optimizer.step()` itself, so these hooks also tell the engine of each update.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator

from paceline._engine.engine import Engine
from paceline._engine.records import Phase, StepState
from paceline._errors import Error
from paceline._frameworks.base import Optimizer
from paceline._frameworks.hooks import hook_method, weak_hook
from paceline._frameworks.optimizers import unsupported_in_async

_PLAIN_BACKWARD = (
    "a plain loss.backward() leaves its gradients on this worker alone; call batch.backward(loss) "
    "in the inner loop"
)


class Guards:
    """The hooks do nothing outside a step, or once this object has been dropped."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._replica = engine.replica
        self._is_async = engine.replica.handle.is_async
        self._in_batch_backward = False
        self._script_steps_scheduler: bool | None = None
        self.begin_step()
        self._install_hooks()

    def begin_step(self) -> None:
        # These hold the ids of the optimizers whose update the script has made, or left out.
        self._stepped: set[int] = set()
        self._skipped: set[int] = set()
        self._has_late_backward = False
        self._schedule_positions: list[object] = []

    def before_result(self) -> None:
        self._schedule_positions = self._replica.schedule_positions()

    def is_applied(self) -> bool:
        """A script that skips an update still steps its scheduler, so either one counts."""
        return self._phase() is Phase.UPDATE and (bool(self._stepped) or self._has_schedule_moved())

    @contextlib.contextmanager
    def allowing_backward(self) -> Iterator[None]:
        self._in_batch_backward = True
        try:
            yield
        finally:
            self._in_batch_backward = False

    def check_no_gradients(self) -> None:
        """The engine empties `.grad` in each pass, so any gradient there is unexpected."""
        if self._replica.gradients.clear():
            raise Error(_PLAIN_BACKWARD)

    def check_scheduler_is_given(self) -> None:
        replica = self._replica
        has_scheduler = any(map(replica.framework.has_outer_scheduler, replica.optimizers))
        if replica.knows_scheduler or not has_scheduler:
            return
        if self._is_async:
            raise unsupported_in_async(
                "a scheduler that Paceline was not given", "pass it as `scheduler`"
            )
        warnings.warn(
            "the optimizer has a scheduler that Paceline was not given, so that will start "
            "again in a restarted worker; make it first, and pass it as `scheduler`",
            stacklevel=3,
        )

    def check_scheduler_is_stepped(self, step: StepState) -> None:
        """Async mode moves a scheduler in every step, so one for epochs would run out at once."""
        if not step.is_pushed or step.is_rejected:
            return
        if all(position is None for position in self._replica.schedule_positions()):
            return
        has_moved = self._has_schedule_moved()
        if self._script_steps_scheduler is None and not has_moved:
            warnings.warn(
                "the script has not stepped its scheduler, but async mode moves that once for each "
                "step; give it a length in steps, and call scheduler.step() in each",
                stacklevel=1,
            )
        if self._script_steps_scheduler not in (None, has_moved):
            raise Error(
                "the script steps its scheduler in only some steps, but async mode moves that once "
                "for each; give it a length in steps, and call scheduler.step() in each"
            )
        self._script_steps_scheduler = has_moved

    def _phase(self) -> Phase | None:
        step = self._engine.step
        return None if step is None else step.phase

    def _has_schedule_moved(self) -> bool:
        return self._schedule_positions != self._replica.schedule_positions()

    def _install_hooks(self) -> None:
        replica, framework = self._replica, self._replica.framework
        for parameter in replica.gradients.parameters:
            framework.on_backward(parameter.tensor, weak_hook(self._on_backward))
        owners = [(each, [each]) for each in replica.optimizers]
        for owner, optimizers in (*owners, (replica.model, replica.optimizers)):
            for name in framework.zero_grad_names:
                hook_method(owner, name, weak_hook(self._on_zero_grad, optimizers))
        for each in replica.optimizers:
            before = weak_hook(self._before_optimizer_step, each)
            framework.around_step(each, before, weak_hook(self._after_optimizer_step))
        if replica.scaler is not None:
            hook_method(replica.scaler, "step", weak_hook(self._on_scaler_step))

    def _on_backward(self) -> None:
        """A backward pass after the last update is harmless, so only a further update raises."""
        if self._in_batch_backward:
            return
        phase = self._phase()
        self._has_late_backward |= phase is Phase.UPDATE
        is_early = phase in (Phase.BEFORE, Phase.PASSES)
        is_wrong = is_early or (phase is Phase.UPDATE and not self._stepped)
        if is_wrong and self._replica.framework.hooks_may_raise:
            raise Error(_PLAIN_BACKWARD)

    def _on_zero_grad(self, optimizers: list[Optimizer], *_: object) -> None:
        step = self._engine.step
        if step is None or step.phase is not Phase.UPDATE:
            return
        if set(map(id, optimizers)) <= self._stepped | self._skipped:
            return
        # Scripts often skip a step that is not finite in this way.
        if math.isfinite(step.loss or 0) and self._replica.gradients.are_finite():
            raise Error(
                "zero_grad() between the inner loop and optimizer.step() would drop the step's "
                "gradients; remove it, since Paceline clears them"
            )
        self._skipped.update(map(id, optimizers))

    def _on_scaler_step(self, optimizer: Optimizer, *_: object) -> None:
        """A scaler skips the optimizer's step on an overflow, which still applies the step."""
        if self._phase() is Phase.UPDATE:
            self._stepped.add(id(optimizer))

    def _before_optimizer_step(self, optimizer: Optimizer) -> None:
        if (phase := self._phase()) is None:
            return
        if phase in (Phase.BEFORE, Phase.PASSES):
            raise Error("optimizer.step() has no gradients yet; call it after the inner loop")
        self._check_no_late_backward()
        if phase is Phase.UPDATE:
            self._stepped.add(id(optimizer))
        self._engine.before_update(optimizer)

    def _after_optimizer_step(self) -> None:
        if self._engine.step is not None:
            # An optimizer's closure runs its backward pass inside the step.
            self._check_no_late_backward()
            self._engine.after_update()

    def _check_no_late_backward(self) -> None:
        if self._has_late_backward:
            raise Error(_PLAIN_BACKWARD)

"""All checks on a Job, called at the points of its two loops and from hooks on its objects.

A script calls `optimizer.step()` itself, so these hooks also tell the engine of each update.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator

from paceline._engine.engine import Engine
from paceline._engine.records import Phase, StepState
from paceline._errors import Refusal
from paceline._frameworks.base import Optimizer, Tensor
from paceline._frameworks.hooks import hook_method, weak_hook
from paceline._guards.async_settings import AsyncSettings
from paceline._guards.attributes import AttributeGuard
from paceline._guards.changes import Changes
from paceline._guards.collectives import JobCollectives
from paceline._guards.constants import Constants
from paceline._guards.kept_iterator import KeptIterator
from paceline._guards.leaves import Leaves
from paceline._guards.members import Members
from paceline._guards.mode_agreement import ModeAgreement
from paceline._guards.outsiders import Outsiders
from paceline._guards.updates import Updates
from paceline._guards.variables import Variables

_PLAIN_BACKWARD = (
    "a plain loss.backward() leaves its gradients on this worker alone; call batch.backward(loss) "
    "in the inner loop"
)
_MOST_MODES = 64
_RAISING_HOOKS = 2


class Guards:
    """The hooks do nothing outside a step, or once this object has been dropped."""

    def __init__(self, engine: Engine, has_one_slot: bool, of_data: list[object]) -> None:
        """`of_data` has the dataset and its sampler, and nothing for a stream."""
        replica = engine.replica
        self._engine = engine
        self._replica = replica
        self._has_one_slot = has_one_slot
        self._checked_modes: set[int] = set()
        self._check_layers(replica.modes.train_mode())
        self._collectives = JobCollectives(engine)
        self._members = Members(replica)
        self._changes = Changes(replica)
        self._leaves = Leaves(replica)
        self._attributes = AttributeGuard(replica)
        self._outsiders = Outsiders(replica)
        self._variables = Variables(replica, of_data)
        self._constants = Constants(engine)
        self._has_dataset = bool(of_data)
        self._updates = Updates(replica)
        self._unscaled = 0
        self._scaled: weakref.ref[Tensor] | None = None
        self._agreement = ModeAgreement(replica)
        self._async = AsyncSettings(replica, engine.ps) if engine.ps else None
        # It is not empty if a backward pass other than batch.backward() has reached a parameter.
        self._reached: deque[object] = deque(maxlen=1)
        self._has_checked_state = False
        self._schedule_positions: list[object] = []
        self.kept_iterator = KeptIterator(replica)
        self._scaled_optimizer: Optimizer = None
        self._install_hooks()
        engine.waiter.before_save = weak_hook(self._members.check_if_behind)

    # The points of the loops, in their order

    def begin_loop(self) -> None:
        self._members.check()
        self._replica.attributes.begin_loop()
        self._outsiders.begin_loop()

    def before_first_step(self) -> None:
        constants = self._variables.read_loop()
        self._engine.generators = self._variables.generators_to_seed
        if self._variables.writes_data:
            self._changes.read_every_step()
        # With a stream, each rank may have constants of its own.
        if self._has_dataset:
            self._constants.take(constants)

    def begin_step(self, step: StepState) -> None:
        self._reached.clear()
        self._updates.begin_step()
        self._leaves.begin_step()
        self._changes.begin_step()
        self._attributes.begin_step(step.info.number)
        if self._async is not None:
            self._async.begin_step(step)

    def begin_passes(self, step: StepState) -> None:
        self._reached.clear()
        if self._engine.has_kept_start or self._async is not None:
            self._check_no_gradients()
        self.kept_iterator.begin_passes()
        self._changes.begin_passes()
        self._outsiders.begin_passes()
        self._constants.begin_passes(step.info.accepts_changes)
        self._attributes.begin_passes()
        self._agreement.begin_passes(step.info.number)
        self._check_layers(self._replica.modes.in_last_passes)

    def before_backward(self, loss: Tensor, is_first: bool) -> None:
        if is_first:
            self._check_no_gradients()
            self._variables.before_backward()
        if self._scaled is not None and self._scaled() is loss:
            raise Refusal(
                "the loss has been through scaler.scale(), and batch.backward() would scale it "
                "again; give it the unscaled loss"
            )
        self._leaves.check(loss)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        self._check_no_stray_backward()
        self._members.in_batch_backward = True
        self._updates.on_backward()
        try:
            yield
        finally:
            self._members.in_batch_backward = False
            self._reached.clear()

    def end_pass(self, has_weight: bool) -> None:
        self._check_no_stray_backward()
        self._updates.end_pass(has_weight)
        self._attributes.end_pass()
        if has_weight:
            self._agreement.end_pass()
            self._constants.end_pass()
        else:
            self._check_no_gradients()

    def before_result(self) -> None:
        self._attributes.end_passes()
        self._outsiders.end_passes()
        self._changes.end_passes()
        self._schedule_positions = self._replica.schedule_positions()

    def abandon_passes(self) -> None:
        self._attributes.leave()
        self._outsiders.leave()

    def after_result(self) -> None:
        self._agreement.check()
        self._constants.check()
        self._changes.after_result()
        self.kept_iterator.after_result()

    def finish_step(self, step: StepState) -> None:
        if step.phase is not Phase.UPDATE:
            return
        self._members.check_if_due()
        self._variables.after_step()
        self._changes.check_outside_passes()
        self._updates.finish_step(step)
        if self._async is not None:
            self._async.finish_step(step, self._has_schedule_moved())
        if self._updates.has_stepped and not self._has_checked_state:
            # An optimizer makes its state in its first step, and the first save may be far off.
            self._has_checked_state = True
            try:
                self._replica.state.check()
            except TypeError as error:
                raise Refusal(str(error)) from None

    def end_loop(self) -> None:
        self._members.check_if_behind()

    def leave(self, applied: bool) -> None:
        if applied:
            self._variables.after_step()
        self.abandon_passes()
        if self._async is not None:
            self._async.leave()

    def is_applied(self) -> bool:
        """A script that skips an update still steps its scheduler, so either one counts."""
        if self._phase() is not Phase.UPDATE:
            return False
        return self._updates.has_stepped or self._has_schedule_moved()

    def _check_layers(self, train_mode: str) -> None:
        """Some layers are a problem only in train mode."""
        if hash(train_mode) in self._checked_modes:
            return
        if len(self._checked_modes) == _MOST_MODES:
            self._checked_modes.clear()
        self._checked_modes.add(hash(train_mode))
        for name, module in self._replica.named_modules():
            if problem := self._replica.framework.problem_with_layer(module, self._has_one_slot):
                raise Refusal(f"the module {name or 'that was given as the model'} {problem}")

    def _check_no_gradients(self) -> None:
        """A pass starts without gradients, so before its first backward any is unexpected."""
        if self._replica.gradients.clear():
            raise Refusal(f"{_PLAIN_BACKWARD}. To set .grad by hand, do it after that call")

    def _phase(self) -> Phase | None:
        step = self._engine.step
        return None if step is None else step.phase

    def _has_schedule_moved(self) -> bool:
        return self._schedule_positions != self._replica.schedule_positions()

    def _check_no_stray_backward(self) -> None:
        if self._reached and self._phase() in (Phase.PASSES, Phase.UPDATE):
            raise Refusal(_PLAIN_BACKWARD)

    # The hooks

    def _install_hooks(self) -> None:
        replica, framework = self._replica, self._replica.framework
        # A hook in Python is slow. A few raise at once, and the rest only leave a trace.
        parameters = [each.tensor for each in replica.gradients.parameters]
        for parameter in parameters[:: -1 - len(parameters) // _RAISING_HOOKS]:
            framework.on_backward(parameter, weak_hook(self._on_backward))
        for parameter in parameters:
            framework.note_backward(parameter, self._reached.append)
        owners = [(each, [each]) for each in replica.optimizers]
        for owner, optimizers in (*owners, (replica.model, replica.optimizers)):
            for name in framework.zero_grad_names:
                hook_method(owner, name, weak_hook(self._on_zero_grad, optimizers))
        for each in replica.optimizers:
            before = weak_hook(self._before_optimizer_step, each)
            framework.around_step(each, before, weak_hook(self._after_optimizer_step, each))
        weakref.finalize(self, framework.before_any_step(weak_hook(self._before_any_step)))
        if replica.scaler is not None:
            hook_method(
                replica.scaler,
                "step",
                weak_hook(self._on_scaler_step),
                weak_hook(self._after_scaler_step),
            )
            hook_method(
                replica.scaler, "scale", weak_hook(self._before_scale), weak_hook(self._after_scale)
            )
            hook_method(replica.scaler, "unscale_", weak_hook(self._on_unscale))

    def _on_backward(self) -> None:
        """A backward pass after the last update is harmless, so only a further update raises."""
        if self._members.in_batch_backward:
            return
        phase = self._phase()
        is_early = phase in (Phase.BEFORE, Phase.PASSES)
        is_wrong = is_early or (phase is Phase.UPDATE and not self._updates.has_stepped)
        if is_wrong and self._replica.framework.hooks_may_raise:
            raise Refusal(_PLAIN_BACKWARD)

    def _on_zero_grad(self, optimizers: list[Optimizer], *arguments: object) -> None:
        if (step := self._engine.step) is None:
            return
        framework = self._replica.framework
        self._updates.on_zero_grad(step, optimizers)
        tensors = (tensor for each in optimizers for tensor in framework.optimized(each))
        in_pass = step.phase is Phase.PASSES
        self._replica.zeroed.on_zero_grad(tensors, framework.leaves_zeros(arguments), in_pass)

    def _on_scaler_step(self, optimizer: Optimizer, *_: object) -> None:
        """A scaler skips the optimizer's step on an overflow, which still applies the step."""
        self._scaled_optimizer = optimizer
        if self._phase() is Phase.UPDATE:
            self._updates.on_step(optimizer)

    def _before_scale(self, loss: Tensor) -> None:
        self._unscaled = id(loss)

    def _after_scale(self, scaled: Tensor) -> None:
        """A scaler that is turned off returns the loss itself."""
        if id(scaled) != self._unscaled and self._replica.framework.is_tensor(scaled):
            self._scaled = weakref.ref(scaled)

    def _on_unscale(self, *_: object) -> None:
        if self._phase() is Phase.PASSES:
            raise Refusal(
                "scaler.unscale_() in the inner loop would unscale the gradients twice; unscale "
                "and clip them after that loop"
            )

    def _before_any_step(self, optimizer: Optimizer) -> None:
        if self._phase() in (Phase.BEFORE, Phase.PASSES, Phase.UPDATE):
            self._members.check_optimizer(optimizer)
            self._outsiders.on_step(optimizer)

    def _before_optimizer_step(self, optimizer: Optimizer) -> None:
        if (step := self._engine.step) is None:
            return
        if step.phase in (Phase.BEFORE, Phase.PASSES):
            raise Refusal("optimizer.step() has no gradients yet; call it after the inner loop")
        self._check_no_stray_backward()
        if step.phase is Phase.UPDATE:
            self._updates.on_step(optimizer)
            if not self._has_checked_state:
                self._members.check_caller_of_update()
            if self._async is not None:
                self._members.check()
                self._async.before_update(step, optimizer)
        self._engine.before_update(optimizer)

    def _after_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._engine.step is not None:
            # An optimizer's closure runs its backward pass inside the step.
            self._check_no_stray_backward()
            if self._async is not None:
                with self._changes.allowing_push(self._phase() is Phase.UPDATE):
                    self._engine.after_update()
            if self._phase() is Phase.UPDATE:
                self._after_local_update(self._engine.step, optimizer)
                self.kept_iterator.after_update()

    def _after_local_update(
        self, step: StepState, optimizer: Optimizer, has_stepped: bool = True
    ) -> None:
        if (merged := self._engine.waiter.merged) is None:
            return
        if has_stepped and not step.is_skipped:
            merged.check_updated(optimizer)
        merged.edits.note_weights()
        self._updates.after_step(optimizer)
        step.is_updated = True
        if self._updates.are_done:
            self._engine.merge_if_due(step)

    def _after_scaler_step(self, _: object) -> None:
        step, optimizer = self._engine.step, self._scaled_optimizer
        if step is not None and step.phase is Phase.UPDATE and not self._updates.is_done(optimizer):
            self._after_local_update(step, optimizer, has_stepped=False)

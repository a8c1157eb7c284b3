"""The DataParallel of both frameworks: the engine, for a script that computes its own batches."""

import contextlib
import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from paceline._api.batches import Batches, Loader
from paceline._binding.handle import Handle
from paceline._engine.engine import Engine
from paceline._engine.records import Phase, StepState
from paceline._errors import Error, Refusal, Stopped
from paceline._frameworks.base import Framework, GradientWrapper, Model, Optimizer, Stateful, Tensor
from paceline._frameworks.hooks import weak_hook
from paceline._frameworks.optimizers import unsupported_in_async
from paceline._guards.collectives import ExchangeCollectives, GuardGroups
from paceline._guards.last_update import LastUpdate
from paceline._process.environment import is_supervised
from paceline._process.exit import at_clean_exit, fail_job_on_refusal
from paceline._process.launchers import check_launcher
from paceline._replica.replica import Replica
from paceline._script.turns import lines_now

_NO_OPTIMIZER = (
    "it would need the optimizer's state to join or resume; give the optimizer to DataParallel, "
    "or start a new job with another --dir"
)


class GradientExchange:
    """Runs one step of the engine for each call of `apply_collective_grads()`."""

    def __init__(
        self,
        framework: Framework,
        guard_groups: GuardGroups,
        model: Model,
        optimizer: Optimizer | None,
        scheduler: Any,
        state: Mapping[str, Any] | None,
    ) -> None:
        check_launcher(guard_groups())
        self._collectives = ExchangeCollectives()
        is_async = Handle(stream=True).is_async
        handle = Handle(stream=True, every_rank=not is_async)
        fail_job_on_refusal(handle)
        if is_async:
            raise unsupported_in_async("DataParallel", "use a Job")
        self._replica = Replica(handle, framework, model, optimizer, scheduler, None, state)
        self._loss = math.nan
        self._has_stepped = self._closed = self._has_skipped = False
        # A fingerprint of the weights shows whether the script has changed them since.
        self._at_backward: list[bytes] | None = None
        self._last_update = LastUpdate(self._replica, lines_now()) if is_supervised() else None
        self._followed: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._install_hooks()
        if not self._replica.optimizers:
            self._replica.state.parts["stepped"] = Stateful(
                lambda: self._has_stepped, self._check_joinable
            )
        self._engine = Engine(self._replica)
        self._engine.handle_preemption(True)
        at_clean_exit(handle, self.close)
        # The first step begins at once, because that loads the job's initial weights.
        self.step_number = int(self._begin_step().info.number)
        self.batches = Batches(self._engine)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the wrapper is only a model."""
        return type(None), ()

    def _install_hooks(self) -> None:
        framework = self._replica.framework
        for parameter in self._replica.gradients.parameters:
            framework.on_backward(parameter.tensor, weak_hook(self._on_backward))
        for optimizer in self._replica.optimizers:
            withhold = weak_hook(self._withhold, optimizer)
            framework.around_step(optimizer, withhold, weak_hook(self.check_exchanged))
            self._follow(optimizer)
        # The script need not have given its optimizer.
        weakref.finalize(self, framework.before_any_step(weak_hook(self._follow)))

    def _follow(self, optimizer: Optimizer) -> None:
        if optimizer in self._followed:
            return
        self._followed.add(optimizer)
        framework, own = self._replica.framework, set(map(id, self._replica.weights.values()))
        if not own.isdisjoint(map(id, framework.optimized(optimizer))):
            framework.around_step(optimizer, lambda: None, weak_hook(self._on_update))

    def _withhold(self, optimizer: Optimizer) -> None:
        """After a skipped exchange the script sees zeros, and its optimizers no gradients."""
        framework = self._replica.framework
        for parameter in framework.optimized(optimizer) if self._has_skipped else ():
            framework.take_gradient(parameter)

    def _on_backward(self) -> None:
        if self._at_backward is None:
            self._at_backward = self._replica.gradients.fingerprint()

    def _on_update(self) -> None:
        """An update from this worker's own gradients is no part of the job."""
        if self._last_update is not None and self._at_backward is None:
            self._last_update.after_update()

    def before_forward(self) -> None:
        self.check_exchanged()
        trains = self._replica.model.training and self._replica.framework.records_gradients()
        if trains:
            self.batches.restore()
        if trains and self._last_update is not None:
            self._last_update.before_forward()

    def check_exchanged(self) -> None:
        if self._closed or self._at_backward is None:
            return
        if self._at_backward != self._replica.gradients.fingerprint():
            raise Refusal(
                "the weights were updated from this worker's own gradients; call "
                "apply_collective_grads() between backward() and optimizer.step()"
            )

    def _check_joinable(self, others_have_stepped: bool) -> None:
        """Without the optimizer's state, a worker can take only the job's initial state."""
        if others_have_stepped or self._has_stepped:
            self._replica.state.refuse(_NO_OPTIMIZER)

    def _begin_step(self) -> StepState:
        """Returns the step that awaits a contribution. The last one ends here, after its update."""
        engine = self._engine
        if engine.step is not None and engine.step.phase not in (Phase.BEFORE, Phase.PASSES):
            engine.finish_step()
        if (step := engine.step or engine.begin_step()) is None:
            self._closed = True
            raise Stopped("the job has ended")
        return step

    def note_loss(self, loss: Tensor) -> None:
        self._loss = loss.item() + (0 if math.isnan(self._loss) else self._loss)

    def exchange(self) -> bool:
        """The script's update follows each result, so one call takes exactly one."""
        if self._closed:
            raise Error("this worker has left the job; make no more steps after close()")
        self._collectives.before_exchange()
        engine = self._engine
        contribution = engine.take_contribution(self._loss, weight=1)
        self._loss = math.nan
        self._at_backward = None
        if self._last_update is not None:
            self._last_update.before_passes()
        self._has_skipped = self.batches.skips_exchange()
        if self._has_skipped:
            self._replica.gradients.set_zeros()
            return False
        self.batches.before_exchange()
        while True:
            step = self._begin_step()
            self.batches.check_position()
            engine.begin_passes()
            while engine.next_pass():
                engine.add(contribution)
            if engine.receive_result():
                break
        self.batches.after_exchange()
        self._has_stepped, self.step_number = True, step.info.number + 1
        return True

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._engine.handle_preemption(False)
        is_as_loaded = not self._replica.handle.is_forked and self.batches.close()
        # The script may have gone on to load its best weights, or to prune its model.
        if self._last_update is not None:
            self._engine.waiter.saved_instead = {} if is_as_loaded else self._last_update.parts()
            self._last_update.drop()
            self._last_update = None
        if self._replica.handle.is_forked:
            return
        try:
            self._engine.leave(applied=True)
        except (Error, Stopped):
            return
        # A forward pass since the last step must not change the buffers that are saved.
        with contextlib.suppress(Refusal):
            self._replica.buffers.take_changes()
        self._engine.depart()


class DataParallelMethods(GradientWrapper):
    """Each framework's DataParallel mixes this into its module class."""

    _exchange: GradientExchange | None = None

    @property
    def _wrapped(self) -> Model:
        raise NotImplementedError

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if self._exchange is not None:
            self._exchange.before_forward()
        return self._wrapped(*arguments, **keywords)

    def _joined(self) -> GradientExchange:
        if self._exchange is None:
            raise Error("this is a copy of a DataParallel, which only the original can train")
        return self._exchange

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Does nothing: gradients add up on this worker until apply_collective_grads()."""
        return contextlib.nullcontext()

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Notes the loss for `paceline status`, and returns it: the mean is taken later."""
        self._joined().note_loss(loss)
        return loss

    def apply_collective_grads(self) -> bool:
        """Makes each `.grad` the mean over the workers that have batches left.

        While `is_catching_up` it makes them zeros, and returns False. Step the optimizer either
        way.
        """
        return self._joined().exchange()

    def batches(self, loader: Iterable[Any]) -> Loader:
        """Returns this worker's loader in a form that goes on where it was after a restart."""
        return Loader(self._joined().batches, loader)

    @property
    def step_number(self) -> int:
        """How many steps the job has done, in all its starts."""
        return self._joined().step_number

    @property
    def batch_number(self) -> int:
        """The place in its epoch of the last batch that `batches()` has given, from 0."""
        return self._joined().batches.number

    @property
    def is_catching_up(self) -> bool:
        """True while a restarted script passes through epochs that it has done already."""
        return self._joined().batches.is_catching_up

    def close(self) -> None:
        """Leaves the job at once, as the script's exit would. The last to leave saves the state."""
        self._joined().close()

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self._wrapped.state_dict(*arguments, **keywords)

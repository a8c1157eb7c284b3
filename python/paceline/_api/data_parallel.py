"""What is behind both DataParallel wrappers: a stream whose script computes its batches itself."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from typing import Any

from paceline._binding import abi
from paceline._binding.handle import Handle
from paceline._errors import Error, Stopped
from paceline._frameworks.base import Framework, Model, Optimizer, Stateful, Tensor
from paceline._frameworks.hooks import weak_hook
from paceline._frameworks.optimizers import unsupported_in_async
from paceline._replica.replica import Replica

_NO_OPTIMIZER = (
    "it would need the optimizer's state to join or resume; give the optimizer to DataParallel, "
    "or start a new job with another --dir"
)


class Collective:
    def __init__(
        self,
        framework: Framework,
        model: Model,
        optimizer: Optimizer | None,
        scheduler: Any,
        state: Mapping[str, Any] | None,
    ) -> None:
        self._handle = Handle(stream=True)
        if self._handle.is_async:
            raise unsupported_in_async("DataParallel", "use a Job")
        self._replica = Replica(self._handle, framework, model, optimizer, scheduler, None, state)
        self._loss = math.nan
        self._has_stepped = self._closed = False
        self._loads = self._uncounted = 0
        # The weights at a backward pass that has not been exchanged, and after the last update.
        self._unsent: list[bytes] | None = None
        self._updated: list[bytes] | None = None
        self._watch()
        if not self._replica.optimizers:
            self._replica.state.parts["stepped"] = Stateful(lambda: self._has_stepped, self._admit)
        self._replica.on_load = self._load
        self._replica.buffers.snapshot()
        self._replica.handle_preemption(True)
        self._replica.at_clean_exit(self._close_at_exit)
        self._in_step = False
        self._begin_step()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the wrapper is only a model."""
        return type(None), ()

    def _watch(self) -> None:
        framework = self._replica.framework
        for parameter in self._replica.gradients.parameters:
            framework.on_backward(parameter.tensor, weak_hook(self._on_backward))
        for optimizer in self._replica.optimizers:
            framework.around_step(optimizer, lambda: None, weak_hook(self._on_update))

    def _on_backward(self) -> None:
        if self._unsent is None:
            self._unsent = self._replica.gradients.fingerprint()

    def _on_update(self) -> None:
        self.check_exchanged()
        self._updated = self._replica.gradients.fingerprint()

    def check_exchanged(self) -> None:
        if self._closed or self._unsent is None:
            return
        if self._unsent != self._replica.gradients.fingerprint():
            raise Error(
                "the weights were updated from this worker's own gradients; call "
                "apply_collective_grads() between backward() and optimizer.step()"
            )

    def _admit(self, others_have_stepped: bool) -> None:
        if others_have_stepped or self._has_stepped:
            self._replica.state.refuse(_NO_OPTIMIZER)

    def _load(self) -> None:
        self._replica.load()
        self._replica.buffers.snapshot()
        self._loads += 1

    def _begin_step(self) -> None:
        if not self._in_step and not self._replica.wait(abi.pace_next_step, abi.Step()):
            self._closed = True
            raise Stopped("the job has ended")
        self._in_step = True

    def note_loss(self, loss: Tensor) -> None:
        self._loss = loss.item() + (0 if math.isnan(self._loss) else self._loss)

    def exchange(self) -> bool:
        """The script's update follows each result, so one call takes exactly one."""
        if self._closed:
            raise Error("this worker has left the job; make no more steps after close()")
        replica, loads = self._replica, self._loads
        gradients, buffers = replica.gradients.take(), replica.buffers.take_changes()
        loss, self._loss = self._loss, math.nan
        self._unsent = self._updated = None
        while True:
            self._begin_step()
            while replica.wait(abi.pace_next_batch, abi.Batch()):
                # The gradients mean nothing on weights that have been loaded since.
                if self._loads == loads:
                    self._handle.call(abi.pace_backward, loss, 1)
                    replica.gradients.add(gradients)
                    replica.buffers.add(buffers)
            self._in_step = False
            if not (result := replica.result()).discarded:
                break
        replica.gradients.read_result()
        replica.buffers.read_result()
        replica.buffers.snapshot()
        if replica.optimizers:
            replica.report_learning_rate()
        self._has_stepped = True
        counted = result.counted and self._loads == loads
        if not counted:
            self._uncounted += 1
            warnings.warn(
                "this worker has fallen behind, and its batches do not count until it has caught "
                "up; apply_collective_grads() returns False for each",
                stacklevel=3,
            )
        return bool(counted)

    def _close_at_exit(self) -> None:
        """The script may have gone on to prune the weights, or to load its best ones."""
        replica = self._replica
        if self._closed:
            return
        is_unchanged = self._updated == replica.gradients.fingerprint()
        if is_unchanged or not replica.optimizers or not self._has_stepped:
            self.close()
        else:
            replica.refuse_to_save("has not ended on an update", "call close() after the last")

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._replica.handle_preemption(False)
        if self._uncounted:
            warnings.warn(
                f"{self._uncounted} of this worker's batches did not count; if it pauses on "
                "purpose, as to validate, give a --patience that is longer than the pause",
                stacklevel=1,
            )
        try:
            self._handle.call(abi.pace_job_leave, True)
        except (Error, Stopped):
            return
        self._replica.buffers.take_changes()
        self._replica.depart()


class DataParallelMethods:
    """Mixed into each framework's module class."""

    _collective: Collective | None

    @property
    def _wrapped(self) -> Model:
        raise NotImplementedError

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if self._collective is not None:
            self._collective.check_exchanged()
        return self._wrapped(*arguments, **keywords)

    def _joined(self) -> Collective:
        if self._collective is None:
            raise Error("this is a copy of a DataParallel, which only the original can train")
        return self._collective

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Does nothing: gradients add up on this worker until apply_collective_grads()."""
        return contextlib.nullcontext()

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Notes the loss for `paceline status`, and returns it: the mean is taken later."""
        self._joined().note_loss(loss)
        return loss

    def apply_collective_grads(self) -> bool:
        """Makes each `.grad` the mean over the workers that have contributed to this step.

        Returns False if this worker is catching up, so that its own batch is not among them. Step
        the optimizer either way.
        """
        return self._joined().exchange()

    def close(self) -> None:
        """Leaves the job at once, as the script's exit would. The last to leave saves the state."""
        self._joined().close()

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self._wrapped.state_dict(*arguments, **keywords)

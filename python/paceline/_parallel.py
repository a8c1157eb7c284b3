"""What is behind both DataParallel wrappers: a stream whose script computes its batches itself."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from paceline import _abi
from paceline._abi import lib
from paceline._errors import Error, Stopped
from paceline._framework import Framework, Holder, Model, Optimizer, Tensor
from paceline._handle import Handle
from paceline._replica import Replica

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
        self._replica = Replica(self._handle, framework, model, optimizer, scheduler, None, state)
        self._loss = math.nan
        self._has_stepped = self._closed = False
        self._loads = 0
        if not self._replica.optimizers:
            self._replica.state.holders["stepped"] = Holder(lambda: self._has_stepped, self._admit)
        self._replica.on_load = self._load
        self._replica.buffers.remember()
        self._replica.handle_preemption(True)
        self._replica.at_clean_exit(self.close)
        self._in_step = False
        self._begin_step()

    def _admit(self, others_have_stepped: bool) -> None:
        if others_have_stepped or self._has_stepped:
            self._replica.state.refuse(_NO_OPTIMIZER)

    def _load(self) -> None:
        self._replica.load()
        self._replica.buffers.remember()
        self._loads += 1

    def _begin_step(self) -> None:
        if not self._in_step and not self._replica.wait(lib.pace_next_step, _abi.Step()):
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
        gradients, buffers = replica.gradients.take(), replica.buffers.take()
        loss, self._loss = self._loss, math.nan
        while True:
            self._begin_step()
            while replica.wait(lib.pace_next_batch, _abi.Batch()):
                # The gradients mean nothing on weights that have been loaded since.
                if self._loads == loads:
                    self._handle.call(lib.pace_backward, loss, 1)
                    replica.gradients.add(gradients)
                    replica.buffers.add(buffers)
            self._in_step = False
            if not (result := replica.result()).discarded:
                break
        replica.gradients.give_result()
        replica.buffers.give_result()
        replica.buffers.remember()
        if replica.optimizers:
            replica.report_learning_rate()
        self._has_stepped = True
        counted = result.counted and self._loads == loads
        if not counted:
            warnings.warn(
                "this worker has fallen behind, and its batches do not count until it has caught "
                "up; apply_collective_grads() returns False for each",
                stacklevel=3,
            )
        return bool(counted)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._replica.handle_preemption(False)
        try:
            self._handle.call(lib.pace_job_leave, True)
        except (Error, Stopped):
            return
        self._replica.buffers.take()
        self._replica.depart()


class DataParallelMethods:
    """Mixed into each framework's module class."""

    _collective: Collective

    @property
    def _wrapped(self) -> Model:
        raise NotImplementedError

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self._wrapped(*arguments, **keywords)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Notes the loss for `paceline status`, and returns it: the mean is taken later."""
        self._collective.note_loss(loss)
        return loss

    def apply_collective_grads(self) -> bool:
        """Makes each `.grad` the mean over the workers that have contributed to this step.

        Returns False if this worker is catching up, so that its own batch is not among them. Step
        the optimizer either way.
        """
        return self._collective.exchange()

    def close(self) -> None:
        """Leaves the job at once, as the script's exit would. The last to leave saves the state."""
        self._collective.close()

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self._wrapped.state_dict(*arguments, **keywords)

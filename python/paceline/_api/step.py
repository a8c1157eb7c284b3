"""One step as the script sees it: the inner loop, its batches, and the rules around them."""

import contextlib
import copy
import math
import weakref
from collections import Counter
from collections.abc import Generator, Iterator
from enum import Enum, auto
from typing import Any

from paceline._binding import abi
from paceline._data import rng
from paceline._data.rng import Purpose
from paceline._data.sources import Source, count_samples
from paceline._errors import Error, Stopped
from paceline._frameworks.base import Optimizer, Stateful, Tensor
from paceline._ps.replica import PsReplica
from paceline._replica.replica import Replica

_PLAIN_BACKWARD = (
    "a plain loss.backward() leaves its gradients on this worker alone; call batch.backward(loss) "
    "in the inner loop"
)


class Phase(Enum):
    BEFORE = auto()
    INNER = auto()
    AFTER = auto()
    # In these two there is no result, and what the script does to the state is undone.
    DISCARDED = auto()  # A peer's fault. Another state is about to be loaded.
    ABANDONED = auto()  # The script has left the inner loop. The step comes again.
    CLOSED = auto()


class Batch:
    """One slot of a step."""

    data: Any
    """The collated samples, or the stream's next item."""

    indices: list[int] | None
    """Which samples they are. None in a stream."""

    def __init__(self, run: "StepRun", data: Any, indices: list[int] | None) -> None:
        self.data = data
        self.indices = indices
        self._run = run

    def backward(
        self, loss: Tensor, weight: float | Tensor | None = None, *, retain_graph: bool = False
    ) -> None:
        """Adds the gradients of a mean loss to the step.

        `weight` is what the loss is a mean over: by default the samples, and for a language model
        the tokens. Further calls add up, and the weight counts once.
        """
        self._run.backward(self, loss, weight, retain_graph)


class Step:
    """One update on one global batch. Iterating it gives this worker's slots."""

    number: int
    """From 0. It can jump, forwards or back."""

    epoch: int
    index: int
    """In the epoch."""

    ends_epoch: bool
    replaying: bool
    """The others have computed this step already."""

    def __init__(self, run: "StepRun", about: abi.Step) -> None:
        self.number = about.number
        self.epoch = about.epoch
        self.index = about.index
        self.ends_epoch = about.ends_epoch
        self.replaying = about.replaying
        self._run = run

    def __iter__(self) -> Iterator[Batch]:
        return self._run.batches()

    @property
    def discarded(self) -> bool:
        """After the inner loop: the step has no result, and what the script does is undone.

        In async mode it is known after `optimizer.step()`, and the step is computed again.
        """
        return self._run.is_void or self._run.is_rejected

    @property
    def staleness(self) -> int:
        """After `optimizer.step()`: the updates that came between its weights and its own."""
        return self._run.staleness

    @property
    def loss(self) -> float:
        """The weighted mean over the global batch. NaN if nothing was added."""
        if self._run.loss is None:
            raise Error("step.loss is not known yet; read it after the inner loop")
        return self._run.loss

    @property
    def lr(self) -> float:
        """The first parameter group's rate in this step."""
        return self._run.learning_rate()


class StepRun:
    def __init__(self, replica: Replica, source: Source, scaler: Any, about: abi.Step) -> None:
        self._about = about
        self.number: int = about.number
        self.seed: int = about.seed
        self.phase = Phase.BEFORE
        self.loss: float | None = None
        self.maps = self.staleness = 0
        self.is_rejected = self._is_updated = False
        self._replica = replica
        self._source = source
        self._scaler = scaler
        self._rate: float | None = None
        self._inner: weakref.ref[Generator[Batch, None, None]] | None = None
        self._batch: Batch | None = None
        self._weight: float | None = None
        self._in_backward = self._has_strays = self._is_spoilt = False
        self._slot = 0
        self._failures: Counter[int] = Counter()
        self._stepped: set[int] = set()
        self._excused: set[int] = set()
        self._written: set[int] = set()
        self._schedule_positions: list[object] = []
        self._undo: list[tuple[Stateful, Any]] = []
        replica.gradients.clear()
        if replica.served is not None:
            replica.served.begin_step(self.number)
        rng.seed_all(replica.framework, self.seed, Purpose.BEFORE)

    @property
    def is_void(self) -> bool:
        return self.phase in (Phase.DISCARDED, Phase.ABANDONED)

    def learning_rate(self) -> float:
        if self._rate is not None:
            return self._rate
        return self._replica.framework.learning_rate(self._replica.optimizers[0])

    def batches(self) -> Iterator[Batch]:
        if self.phase is Phase.INNER and self._inner and (inner := self._inner()):
            return inner
        if self.phase is not Phase.BEFORE:
            raise Error(
                "a step has only one inner loop; for several losses, call batch.backward() for "
                "each in that loop, or give them alternate steps"
            )
        inner = self._run_inner()
        self._inner = weakref.ref(inner)
        return inner

    def _run_inner(self) -> Generator[Batch, None, None]:
        replica, slot = self._replica, abi.Batch()
        self._refuse_strays()
        replica.buffers.snapshot()
        self.phase = Phase.INNER
        try:
            while replica.wait(abi.pace_next_batch, slot):
                self._batch = Batch(self, *self._source.fetch(self._about, slot))
                self._weight, self._slot = None, slot.slot
                rng.seed_all(replica.framework, slot.seed, Purpose.COMPUTE)
                yield self._batch
                self._batch = None
                self._refuse_strays()
                changed = replica.buffers.take_changes()
                if self._is_spoilt:
                    self._is_spoilt = False
                    replica.handle.call(abi.pace_batch_retract)
                elif self._weight:
                    replica.buffers.add(changed)
        except BaseException:
            # The script's own exception may be on its way, and must be the one that is shown.
            with contextlib.suppress(Error, Stopped):
                self._abandon()
            raise
        self._take_result()

    def _refuse_strays(self) -> None:
        if self._replica.gradients.clear():
            raise Error(_PLAIN_BACKWARD)

    def backward(self, batch: Batch, loss: Tensor, weight: Any, retain_graph: bool) -> None:
        replica = self._replica
        if batch is not self._batch:
            raise Error("this batch is over; call batch.backward() before the next one begins")
        if not replica.framework.is_tensor(loss) or math.prod(loss.shape) != 1:
            raise TypeError("the loss is not a tensor of one element; give the batch's mean loss")
        weight = self._choose_weight(batch, weight)
        self._refuse_strays()
        # A slot that keeps failing goes the way that adds nothing before the pass has ended.
        if weight > 0 and replica.gradients.are_eager and self._failures[self._slot] < 2:
            self._backward_eagerly(loss, weight, retain_graph)
        elif weight > 0:
            gradients = self._differentiate(loss, retain_graph)
            if not self._is_spoilt:
                replica.handle.call(abi.pace_backward, loss.item(), weight)
                replica.framework.share_stream(replica.handle)
                replica.gradients.add(gradients)
        self._weight = weight

    def _differentiate(self, loss: Tensor, retain_graph: bool) -> list[Tensor | None]:
        self._in_backward = True
        try:
            scaled = loss if self._scaler is None else self._scaler.scale(loss)
            scaled.backward(retain_graph=retain_graph)
        finally:
            self._in_backward = False
            gradients = self._replica.gradients.take()
        return gradients

    def _backward_eagerly(self, loss: Tensor, weight: float, retain_graph: bool) -> None:
        replica = self._replica
        replica.handle.call(abi.pace_backward, loss.item(), weight)
        try:
            with replica.gradients.adding_early():
                gradients = self._differentiate(loss, retain_graph)
            replica.gradients.add(gradients)
        except BaseException:
            # A script may catch that, and expects the pass to have added nothing.
            self._is_spoilt = True
            self._failures[self._slot] += 1
            raise

    def _choose_weight(self, batch: Batch, given: Any) -> float:
        if given is None and self._weight is not None:
            return self._weight
        if given is None:
            given = count_samples(batch.data) if batch.indices is None else len(batch.indices)
        weight = 1.0 if given is None else float(given)
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight is {weight}; give a count, which is 0 or more")
        if self._weight not in (None, weight):
            raise ValueError(
                f"this batch has the weight {self._weight}, and now {weight}; give each call the "
                "same, and scale the losses instead"
            )
        return weight

    def _take_result(self) -> None:
        replica = self._replica
        result = replica.result()
        self._source.acknowledge(result.counted)
        if result.discarded:
            self._void(Phase.DISCARDED)
            return
        replica.gradients.read_result()
        replica.buffers.read_result()
        self._end_inner(Phase.AFTER, result.loss)
        replica.last_loss = result.loss
        self._schedule_positions = replica.schedule_positions()
        self._rate = replica.report_learning_rate()

    def _end_inner(self, phase: Phase, loss: float) -> None:
        self.phase, self.loss, self._batch = phase, loss, None
        if self._scaler is not None:
            self._replica.framework.reset_scaler(self._scaler)
        rng.seed_all(self._replica.framework, self.seed, Purpose.AFTER)

    def _abandon(self) -> None:
        if self._replica.handle.is_forked:
            return
        self.phase = Phase.ABANDONED
        self._replica.handle.call(abi.pace_job_leave, False)
        self._replica.buffers.take_changes()
        self._void(Phase.ABANDONED)

    def _void(self, phase: Phase) -> None:
        """The rest of the body runs on zeros, which the optimizers never see."""
        replica = self._replica
        holders = [replica.framework.settings_of(each) for each in replica.optimizers]
        # A load follows a discarded step, and mends the rest.
        untouched = ["optimizer", *(("model", "parameters") if phase is Phase.DISCARDED else ())]
        holders += [each for name, each in replica.state.parts.items() if name not in untouched]
        self._undo = [(holder, copy.deepcopy(holder.get())) for holder in holders]
        # Many scripts exit on a NaN, and a peer's fault must not make them.
        self._end_inner(phase, replica.last_loss)
        replica.gradients.clear()
        replica.gradients.set_zeros()

    def _update(self) -> None:
        """In async mode: pushes what the optimizers were given, and waits for the servers."""
        replica, served = self._replica, self._replica.served
        if served is None or self._is_updated or self.phase is not Phase.AFTER:
            return
        self._is_updated = True
        served.drop_unwritten()
        replica.wait(abi.pace_update)
        result = replica.result()
        self.is_rejected, self.staleness = result.discarded, result.staleness
        self._source.acknowledge(result.counted)
        served.after_update(result.counted)

    def finish_update(self) -> None:
        served, positions = self._replica.served, self._replica.schedule_positions()
        counted = self._is_updated and not self.is_rejected
        if served is not None and counted and any(p is not None for p in positions):
            served.schedule.note_habit(positions != self._schedule_positions)
        self._update()

    def close(self) -> Phase:
        """Returns the phase that the step had come to."""
        if self._inner and (inner := self._inner()):
            inner.close()
        if self.is_void:
            self._replica.gradients.clear()
        while self._undo:
            holder, value = self._undo.pop()
            holder.set(value)
        phase, self.phase = self.phase, Phase.CLOSED
        return phase

    def leave(self) -> None:
        has_result = self.phase is Phase.AFTER
        # A script that skips an update still steps its schedule.
        applied = has_result and (
            bool(self._stepped) or self._schedule_positions != self._replica.schedule_positions()
        )
        if applied:
            self._update()
        self.close()
        if has_result and not applied:
            self._replica.buffers.take_changes()
        self._replica.handle.call(abi.pace_job_leave, applied)

    def _awaits(self, optimizer: Optimizer) -> bool:
        return self.phase is Phase.AFTER and id(optimizer) not in self._stepped | self._excused

    def on_plain_backward(self) -> None:
        """After the last update it is harmless, so it raises only if another follows."""
        self._has_strays |= self.phase is Phase.AFTER
        is_early = self.phase in (Phase.BEFORE, Phase.INNER) and not self._in_backward
        is_wrong = is_early or (self.phase is Phase.AFTER and not self._stepped)
        if is_wrong and self._replica.framework.hooks_may_raise:
            raise Error(_PLAIN_BACKWARD)

    def _refuse_late_strays(self) -> None:
        if self._has_strays:
            raise Error(_PLAIN_BACKWARD)

    def on_zero_grad(self, optimizers: list[Optimizer], *_: object) -> None:
        if not any(map(self._awaits, optimizers)):
            return
        # Scripts often skip a step that is not finite in this way.
        if math.isfinite(self.loss or 0) and self._replica.gradients.are_finite():
            raise Error(
                "zero_grad() between the inner loop and optimizer.step() would drop the step's "
                "gradients; remove it, since Paceline clears them"
            )
        self._excused.update(map(id, optimizers))

    def on_scaler_step(self, optimizer: Optimizer, *_: object) -> None:
        if self.phase is Phase.AFTER:
            self._stepped.add(id(optimizer))

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        replica = self._replica
        if self.phase in (Phase.BEFORE, Phase.INNER):
            raise Error("optimizer.step() has no gradients yet; call it after the inner loop")
        self._refuse_late_strays()
        if self.is_void:
            for parameter in replica.framework.optimized(optimizer):
                replica.framework.take_gradient(parameter)
        elif self.phase is Phase.AFTER:
            self._stepped.add(id(optimizer))
            if replica.served is not None:
                self._write(replica.served, optimizer)
            if optimizer is replica.optimizers[0]:
                self._rate = replica.report_learning_rate()

    def _write(self, served: PsReplica, optimizer: Optimizer) -> None:
        if id(optimizer) in self._written:
            raise Error("in async mode a step has one update; call optimizer.step() once in each")
        self._written.add(id(optimizer))
        served.write(optimizer)

    def after_optimizer_step(self) -> None:
        self._refuse_late_strays()
        if (served := self._replica.served) is not None:
            served.restore_gradients()
            if len(self._written) == len(self._replica.optimizers):
                self._update()

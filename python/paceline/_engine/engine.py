"""The protocol of a step. The caller owns the loop, and the engine never calls back into it:

    while step := engine.begin_step():
        engine.begin_passes()
        while batch := engine.next_pass():
            loss = loss_of(batch.data)
            with engine.backward(loss, weight):
                loss.backward()
        if not engine.receive_result():
            engine.begin_dry_run()
        engine.before_update(optimizer)
        optimizer.step()
        engine.after_update()
        engine.finish_step()

Each line may as well be in a callback of another framework's loop. The engine trusts its caller to
keep this order: protecting a script from its own mistakes is the work of `_api`.
"""

import contextlib
import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from paceline._binding import abi
from paceline._data import rng
from paceline._data.rng import Purpose
from paceline._data.sources import Source
from paceline._engine.records import Contribution, MicroBatch, Phase, StepState
from paceline._engine.rollback import Rollback
from paceline._engine.step_start import StepStart
from paceline._engine.waiter import Waiter
from paceline._errors import Error, Refusal, Stopped
from paceline._frameworks.base import Optimizer, Tensor
from paceline._process.environment import is_supervised
from paceline._process.preemption import PreemptionHandler
from paceline._ps.replica import PsReplica
from paceline._replica.early_send import EarlySender
from paceline._replica.replica import Replica
from paceline._replica.streams import Streams

_DOUBLE = ctypes.POINTER(ctypes.c_double)


@dataclass
class _Pass:
    sends_early: bool
    weight: float = 0
    has_failed: bool = False  # A backward pass has raised after adding some of its gradients.


class Engine:
    """Runs the steps of one replica. `ps` is that replica's side of async mode.

    Without a `source`, the caller brings its own batches and computes each pass ahead of its step.
    It then uses `take_contribution` and `add` in the place of `backward`, and the engine leaves its
    random generators alone.
    """

    def __init__(
        self, replica: Replica, source: Source | None = None, ps: PsReplica | None = None
    ) -> None:
        self.replica = replica
        self._start = StepStart(replica)
        self._source = source or Source()
        self.waiter = Waiter(replica, ps, self._start, self._source)
        self.step: StepState | None = None
        self.in_map = False
        self.generators: dict[str, Any] = {}
        """The caller's own random generators, by name. They are seeded with the global ones."""
        self._handle = replica.handle
        self._computes_ahead = source is None
        self.ps = ps
        self._rollback = Rollback(replica)
        self._preemption = PreemptionHandler(replica.handle) if is_supervised() else None
        self._batch = abi.Batch()
        self._pass: _Pass | None = None
        self._early = EarlySender(replica.handle, replica.framework, replica.gradients)
        self._streams = Streams(
            replica.framework, [each.tensor for each in replica.gradients.parameters]
        )
        self._last_loss = math.nan
        replica.gradients.results_last = not self._computes_ahead and ps is None
        if self._computes_ahead:
            replica.buffers.snapshot()
        replica.state.parts |= self._source.parts(replica.owners)
        if is_supervised():
            replica.settings.describe()
            self._source.describe()

    # The passes

    def begin_step(self) -> StepState | None:
        """Waits for the next step, and may load a state first. None means the job has ended."""
        while (step := self._begin_any_step()) and self._source.is_empty(step.info):
            self.begin_passes()
            self.next_pass()
            self.receive_result()
            self.finish_step()
        return step

    def _begin_any_step(self) -> StepState | None:
        info = abi.Step()
        self._start.drop()
        self.replica.modes.is_outside_loop = False
        self._source.prepare()
        while (
            has_step := self.waiter.wait(abi.pace_next_step, info)
        ) and self._source.gives_back():
            pass
        if not has_step:
            return None
        self._pass = None
        self._source.begin_step(info)
        if not self._computes_ahead:
            self.replica.gradients.clear()
            self.replica.gradients.release()
        if self.ps is not None:
            self.ps.begin_step(info.number)
        self._seed(info.seed, Purpose.BEFORE)
        self.step = StepState(info)
        return self.step

    def keep_step_start(self) -> None:
        """Lets the caller change the state between `begin_step` and `begin_passes`."""
        # Step 0 cannot end until the other workers have been given its state.
        if self.ps is None:
            self._start.keep(copies_all=self._current_step().info.number == 0)

    @property
    def has_kept_start(self) -> bool:
        return self._start.is_kept

    def begin_passes(self) -> None:
        """Every pass starts from the buffers as they are now."""
        step = self._current_step()
        self._start.begin_passes()
        if self.waiter.merged is not None:
            self.waiter.merged.edits.check()
        if not self._computes_ahead:
            self.replica.buffers.begin_passes()
        self.replica.modes.note_passes()
        self.replica.gradients.begin_passes()
        if self._early.in_table is not self.replica.gradients.in_table:
            self._early = EarlySender(self._handle, self.replica.framework, self.replica.gradients)
        step.phase = Phase.PASSES

    def next_pass(self) -> MicroBatch | None:
        """Ends the last pass, and begins the next. After the last it waits for the other workers.

        More passes come if a peer fails, and none while this worker is catching up.
        """
        step, batch = self._current_step(), self._batch
        self._end_pass()
        while self.waiter.wait(abi.pace_next_batch, batch):
            if self._computes_ahead:
                return MicroBatch(None, None)
            data, indices = self._source.fetch(step.info, batch)
            if indices is None or indices:
                self._pass = _Pass(batch.sends_early and self._early.is_useful)
                self._seed(batch.seed, Purpose.COMPUTE)
                return MicroBatch(data, indices)
        return None

    @property
    def slot(self) -> int:
        """The first of the open pass."""
        return int(self._batch.slot)

    @contextlib.contextmanager
    def backward(self, loss: Tensor, weight: float, is_last: bool = False) -> Iterator[None]:
        """Counts the backward pass that runs inside it. Its gradients stay in `.grad`, and what is
        there when the pass ends goes into the step.

        `loss` is an unscaled mean over `weight` items. A first backward pass that raises adds
        nothing. With `is_last` the caller promises to leave `.grad` alone until the pass ends, so
        that gradients can go as soon as they are there.
        """
        current, early = self._pass, self._early
        assert current is not None, "no pass is open"
        is_first = current.weight == 0
        moves = is_first and is_last and early.can_move and not current.has_failed
        moves = moves and self._streams.is_only_current
        watches = is_first and current.sends_early and not current.has_failed
        adds_early = moves or (watches and early.is_adding)
        current.sends_early |= moves
        if adds_early:
            self._weigh(loss, weight)
        try:
            with early.backward(moves) if moves or watches else self._streams.backward():
                yield
        except BaseException:
            current.has_failed |= adds_early
            current.sends_early &= not is_first
            if is_first:
                self.replica.gradients.clear()
            raise
        if not adds_early:
            self._weigh(loss, weight)
        current.weight = weight

    def _weigh(self, loss: Tensor, weight: float) -> None:
        """To read a loss that is on the GPU would make the host wait."""
        framework = self.replica.framework
        if framework.gpu is None or framework.gpu_of(loss) != framework.gpu:
            self._handle.call(abi.pace_backward, loss.item(), weight)
            return
        double = framework.to_double(loss)
        framework.share_stream(self._handle)
        self._handle.call(abi.pace_backward_on_gpu, ctypes.cast(double.data_ptr(), _DOUBLE), weight)

    def take_contribution(self, loss: float, weight: float) -> Contribution:
        """Moves a pass that was computed ahead out of the model, where a load would destroy it."""
        replica = self.replica
        gradients, buffers = replica.gradients.take(), replica.buffers.take_changes()
        return Contribution(loss, weight, gradients, buffers)

    def add(self, contribution: Contribution) -> None:
        """Adds a contribution to the open pass."""
        self._handle.call(abi.pace_backward, contribution.loss, contribution.weight)
        self.replica.gradients.add(contribution.gradients)
        self.replica.buffers.add(contribution.buffers)

    def receive_result(self) -> bool:
        """Puts the combined gradients and buffers into the model, or returns False for lack of any.

        After False the caller finishes the step, either at once or after `begin_dry_run`.
        """
        step, replica = self._current_step(), self.replica
        result = self._read_result(step)
        if result.discarded:
            step.phase = Phase.DISCARDED
            return False
        self._source.before_update(step.info)
        step.is_skipped = result.skipped
        if step.is_skipped:
            replica.gradients.set_zeros()
        else:
            replica.zeroed.after_result(replica.gradients.read_result())
            replica.buffers.read_result()
        if self.waiter.merged is not None:
            self.waiter.merged.edits.note_totals()
        if self._computes_ahead:
            replica.buffers.snapshot()
        step.phase, self._last_loss = Phase.UPDATE, result.loss
        self._prepare_update(step)
        if replica.optimizers:
            self._report_lr(step)
        return True

    def abandon_passes(self) -> None:
        """Gives this worker's micro-batches to the others. The step has no result here."""
        self._current_step().phase = Phase.ABANDONED
        try:
            self.replica.gradients.clear()
            self.replica.buffers.restore()
        finally:
            self._leave(False)

    def _end_pass(self) -> None:
        ended, self._pass = self._pass, None
        if ended is None:
            return
        replica = self.replica
        gradients = replica.gradients.take()
        changes = replica.buffers.take_changes(has_weight=ended.weight > 0)
        added = self._early.end_pass(gradients) if ended.sends_early and ended.weight else []
        replica.framework.share_stream(self._handle)
        self._streams.before_adding(gradients)
        counts = not ended.has_failed and added is not None
        replica.buffers.statistics.end_pass(adds=counts and ended.weight > 0)
        if added is None or not counts:
            self._handle.call(abi.pace_batch_retract)
            return
        if ended.weight:
            replica.gradients.add(gradients, added, replica.zeroed.in_passes)
        elif changes:
            self._handle.call(abi.pace_backward, 0, 0)
        replica.buffers.add(changes)
        self._source.end_pass(has_weight=ended.weight > 0)

    # The update

    def begin_dry_run(self) -> None:
        """Lets a caller that cannot skip its update run it in a step that has no result.

        The caller sees zero gradients, which the optimizers never get. It also sees the last loss,
        because many scripts exit on a NaN. `finish_step` undoes its changes to the state.
        """
        step = self._current_step()
        assert step.is_discarded, "the step has a result"
        # A load follows a discarded step, and replaces the weights anyway.
        self._rollback.save(with_weights=step.phase is Phase.ABANDONED)
        self._prepare_update(step)
        self.replica.gradients.clear()
        self.replica.gradients.set_zeros()

    def before_update(self, optimizer: Optimizer) -> None:
        """Withholds the gradients in a dry run, in a step that this node has skipped, and in async
        mode, where the servers apply them."""
        step, framework = self._current_step(), self.replica.framework
        if step.has_merged and not step.is_discarded:
            raise Refusal(
                "with --local-steps, job.map() and step.merged make the nodes merge, so they must "
                "come after the step's last optimizer.step(); move them there"
            )
        if self.waiter.merged is not None:
            self.waiter.merged.edits.report_edit()
        if step.is_discarded or step.is_skipped:
            for parameter in framework.optimized(optimizer):
                framework.take_gradient(parameter)
        elif step.phase is Phase.UPDATE:
            if self.ps is not None:
                self.ps.write(optimizer)
            if optimizer is self.replica.optimizers[0]:
                self._report_lr(step)

    def after_update(self) -> None:
        """In async mode, the call for the last optimizer brings the servers' newest weights."""
        if self.ps is not None:
            self.ps.restore_gradients()
            if self.ps.has_all_gradients:
                self._push(self._current_step())

    def merge(self) -> None:
        """With local steps: after the update, waits for the weights that all nodes share. The step
        may turn out to be discarded."""
        step = self.step
        if self.waiter.merged is None or step is None or step.phase is not Phase.UPDATE:
            return
        self.waiter.merged.edits.check()
        self.waiter.wait(abi.pace_merge)
        step.has_merged = step.info.merged = True
        if self._read_result(step).discarded:
            step.phase = Phase.DISCARDED

    def merge_if_due(self, step: StepState, is_asked: bool = False) -> bool:
        """So that the rest of the step sees the shared weights, at an epoch's end and wherever the
        script asks. Returns whether the step is one after which the nodes merge."""
        step.awaits_merge |= step.info.ends_epoch or (is_asked and step.info.merged)
        if step is self.step and step.awaits_merge and step.is_updated:
            self.merge()
        return bool(step.info.merged)

    def finish_step(self) -> None:
        """Ends the step as applied, even if no optimizer has stepped."""
        step = self._current_step()
        comes_again = step.phase is Phase.ABANDONED
        if self.waiter.merged is not None and step.phase is Phase.UPDATE:
            self.waiter.merged.edits.check()
            self.waiter.merged.edits.note_weights()
        self._push(step)
        self._close(step)
        if comes_again:
            self._start.restore()
        self._start.drop()
        self.step = None

    def _prepare_update(self, step: StepState) -> None:
        step.loss = self._last_loss
        if self.replica.scaler is not None:
            self.replica.framework.reset_scaler(self.replica.scaler)
        self._seed(step.info.seed, Purpose.AFTER)

    def _report_lr(self, step: StepState) -> None:
        step.lr = self.replica.learning_rate()
        self._handle.call(abi.pace_job_set_lr, step.lr)

    def _push(self, step: StepState) -> None:
        """Sends what the optimizers were given to the servers, once, and waits for their answer."""
        if self.ps is None or step.is_pushed or step.phase is not Phase.UPDATE:
            return
        step.is_pushed = True
        self.ps.drop_unwritten()
        self.waiter.wait(abi.pace_update)
        result = self._read_result(step)
        step.is_rejected, step.staleness = result.discarded, result.staleness
        self.ps.after_update(result.counted)

    def _close(self, step: StepState) -> None:
        if step.is_discarded:
            self.replica.gradients.clear()
        self._rollback.restore()
        step.phase = Phase.FINISHED

    # Leaving

    def leave(self, applied: bool, in_doubt: bool = False) -> None:
        """Leaves the loop, until the next `begin_step`. Unless `applied`, the step comes again."""
        step, self.step = self.step, None
        if self._handle.is_forked:
            return
        self.replica.modes.is_outside_loop = True
        if applied:
            self._start.drop()
        if step is not None:
            if applied:
                self._push(step)
            elif step.phase is Phase.UPDATE:
                self.replica.buffers.restore()
            self._close(step)
        self._leave(applied, in_doubt)

    def _leave(self, applied: bool, in_doubt: bool = False) -> None:
        """With local steps the worker first merges, which cannot be taken back."""
        if self.waiter.merged is None or not self._handle.has_started:
            self._handle.call(abi.pace_job_leave, applied)
            return
        # The script may have changed its model, or be half-way through an update.
        if self.waiter.saved_instead or (
            in_doubt and self.waiter.merged.edits.weights_have_changed()
        ):
            self._handle.call(abi.pace_job_withhold)
        self.waiter.wait(abi.pace_job_leave, applied)
        self.replica.buffers.snapshot()

    def secure(self, in_doubt: bool) -> None:
        """After `leave`, copies the state for a checkpoint, unless a worker in the loop has it.

        A state is `in_doubt` if its update may be half done. The copy then counts only if this
        process exits with status 0.
        """
        if not is_supervised() or self._handle.is_forked:
            return
        if in_doubt:
            self._handle.call(abi.pace_job_withhold)
        self.waiter.wait(abi.pace_job_secure)

    def depart(self, in_doubt: bool = False) -> None:
        """After `leave`, leaves for good. If the job has failed meanwhile, its launcher says so."""
        with contextlib.suppress(Error, Stopped):
            self.waiter.wait(abi.pace_job_secure if in_doubt else abi.pace_job_depart)

    def handle_preemption(self, wanted: bool) -> None:
        """While this is on, SIGTERM makes a later wait hand the state over and raise Stopped."""
        if self._preemption is not None:
            (self._preemption.arm if wanted else self._preemption.disarm)()

    def close_source(self) -> None:
        """Ends the loader processes, once the job has ended."""
        self._source.close()

    # Leading, logging and stopping, which must not rest on the values of a dry run

    @property
    def is_leader(self) -> bool:
        return bool(self._handle.query(abi.pace_job_is_leader)) and not self.in_discarded_step

    @property
    def in_discarded_step(self) -> bool:
        return self.step is not None and self.step.is_discarded

    def check_known(self, name: str, step: StepState) -> None:
        self._source.check_known(name, is_early=step.phase in (Phase.BEFORE, Phase.PASSES))

    def log(self, name: bytes, value: float) -> None:
        if not self.in_discarded_step:
            self._handle.call(abi.pace_job_log, name, value)

    def stop(self, resume: bool) -> None:
        """The request counts in an abandoned step, since the caller may have left it to stop."""
        if self.step is None or self.step.phase is not Phase.DISCARDED:
            self._handle.has_started = True
            self._handle.call(abi.pace_job_pause if resume else abi.pace_job_stop)

    # Helpers

    def _current_step(self) -> StepState:
        assert self.step is not None, "no step has begun"
        return self.step

    def _read_result(self, step: StepState) -> abi.Result:
        result = abi.Result()
        self._handle.call(abi.pace_step_result, result)
        step.counted, step.info.ends_epoch = result.counted, result.ends_epoch
        return result

    def _seed(self, seed: int, purpose: Purpose) -> None:
        if not self._computes_ahead:
            rng.seed_all(self.replica.framework, seed, purpose)
            rng.seed_each(self.generators, seed, purpose)

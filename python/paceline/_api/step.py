"""One step as the script sees it: `for batch in step`, on top of the engine's passes."""

import contextlib
import math
import sys
import weakref
from collections.abc import Generator, Iterator
from typing import Any

from paceline._data.sources import count_samples
from paceline._engine.engine import Engine
from paceline._engine.records import Phase, StepState
from paceline._errors import Error, Refusal, Stopped
from paceline._frameworks.base import Tensor
from paceline._guards.guards import Guards
from paceline._script.inner_body import Place, ends_turn, place_of


class Batch:
    """The samples of one pass."""

    data: Any
    """The collated samples, or the stream's next item."""

    indices: list[Any] | None
    """Which samples they are: in a sharded stream, each one's shard and its number there. None in
    a worker's own stream."""

    def __init__(self, loop: "InnerLoop", data: Any, indices: list[Any] | None) -> None:
        self.data = data
        self.indices = indices
        self._loop = loop

    def backward(
        self, loss: Tensor, weight: float | Tensor | None = None, *, retain_graph: bool = False
    ) -> None:
        """Runs the backward pass of a mean loss. What `.grad` holds when this turn of the inner
        loop ends goes into the step.

        `weight` is what the loss is a mean over: by default the samples, and for a language model
        the tokens. Further calls add up, and the weight counts once.
        """
        self._loop.backward(self, loss, weight, retain_graph, place_of(sys._getframe(1)))


class Step:
    """One update on one global batch. Iterating it gives this worker's batches."""

    number: int
    """From 0. It can jump, forwards or back."""

    index: int
    """In the epoch."""

    replaying: bool
    """The others have computed this step already."""

    def __init__(self, loop: "InnerLoop") -> None:
        info = loop.step.info
        self.number = info.number
        self.index = info.index
        self.replaying = info.replaying
        self._loop = loop
        self._state = loop.step

    def __iter__(self) -> Iterator[Batch]:
        return self._loop.batches()

    @property
    def epoch(self) -> int:
        self._loop.engine.check_known("epoch", self._state)
        return int(self._state.info.epoch)

    @property
    def ends_epoch(self) -> bool:
        """In a sharded stream, it is known once the inner loop has ended."""
        self._loop.engine.check_known("ends_epoch", self._state)
        return bool(self._state.info.ends_epoch)

    @property
    def merged(self) -> bool:
        """Every node holds the same weights after this step's update. With local steps, asking
        has the node wait for the merge, which would otherwise overlap the next steps."""
        return self._loop.engine.merge_if_due(self._state, is_asked=True)

    @property
    def discarded(self) -> bool:
        """After the inner loop: the step has no result, and what the script does is undone.

        In async mode it is known after `optimizer.step()`, and the step is computed again.
        """
        return self._state.is_discarded or self._state.is_rejected

    @property
    def staleness(self) -> int:
        """After `optimizer.step()`: the updates that came between its weights and its own."""
        return self._state.staleness

    @property
    def loss(self) -> float:
        """The weighted mean over the global batch, or with local steps over the node's part of it.
        NaN if nothing was added."""
        if self._state.loss is None:
            raise Error("step.loss is not known yet; read it after the inner loop")
        return self._state.loss

    @property
    def lr(self) -> float:
        """The first parameter group's rate in this step."""
        if self._state.lr is None:
            return self._loop.engine.replica.learning_rate()
        return self._state.lr


class InnerLoop:
    """Runs one step's passes as a generator, whose closing shows that the script has left it."""

    def __init__(self, engine: Engine, guards: Guards, step: StepState) -> None:
        self.engine = engine
        self.step = step
        self._guards = guards
        self._generator: weakref.ref[Generator[Batch, None, None]] | None = None
        self._batch: Batch | None = None
        self._weight: float | None = None
        self._asker: Place | None = None

    def batches(self) -> Iterator[Batch]:
        if self.step.phase is Phase.PASSES and self._generator and (running := self._generator()):
            return running
        if self.step.phase is not Phase.BEFORE:
            raise Refusal(
                "a step has only one inner loop; for several losses, call batch.backward() for "
                "each in that loop, or give them alternate steps"
            )
        generator = self._run()
        self._generator = weakref.ref(generator)
        return generator

    def close(self) -> None:
        if self._generator and (generator := self._generator()):
            generator.close()

    def backward(
        self, batch: Batch, loss: Tensor, weight: Any, retain_graph: bool, call: Place
    ) -> None:
        replica = self.engine.replica
        if batch is not self._batch:
            raise Error("this batch is over; call batch.backward() before the next one begins")
        if not replica.framework.is_tensor(loss) or math.prod(loss.shape) != 1:
            raise TypeError("the loss is not a tensor of one element; give the batch's mean loss")
        weight = self._choose_weight(batch, weight)
        self._guards.before_backward(loss, is_first=not self._weight)
        if weight > 0:
            is_last = self._asker is not None and ends_turn(self._asker, call)
            with self.engine.backward(loss, weight, is_last), self._guards.backward():
                scaled = loss if replica.scaler is None else replica.scaler.scale(loss)
                scaled.backward(retain_graph=retain_graph)
        self._weight = weight

    @contextlib.contextmanager
    def counting(self, loss: Tensor, weight: float, is_last: bool) -> Iterator[None]:
        """For a backward pass that another framework runs, and scales. The loss is read at the
        end, unless it `is_last`."""
        self._guards.before_backward(loss, is_first=not self._weight)
        with self.engine.backward(loss, weight, is_last), self._guards.backward():
            yield
        self._weight = weight

    def _run(self) -> Generator[Batch, None, None]:
        engine, guards = self.engine, self._guards
        engine.begin_passes()
        try:
            guards.begin_passes(self.step)
            while (micro_batch := engine.next_pass()) is not None:
                self._batch, self._weight = Batch(self, *micro_batch), None
                del micro_batch  # The script may drop the data to free its memory.
                self._asker = place_of(sys._getframe(1))
                yield self._batch
                self._batch = None
                guards.end_pass(has_weight=bool(self._weight))
        except BaseException:
            self._batch = None
            # The script's own exception may be on its way, and must be the one that is shown.
            with contextlib.suppress(Error, Stopped):
                # The garbage collector may close this generator after the outer one.
                if engine.step is self.step and not engine.replica.handle.is_forked:
                    guards.abandon_passes()
                    engine.abandon_passes()
                    engine.begin_dry_run()
            raise
        guards.before_result()
        if engine.receive_result():
            guards.after_result()
        else:
            engine.begin_dry_run()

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

"""A script's own loader under DataParallel, which a restarted worker takes up where it was.

The script runs from its top again. Each finished epoch gives it the batches of one step, so that
its variables are set. Then it gets those of the last step that has counted. None of these count,
and what the script does to the state meanwhile is undone.
"""

import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from paceline._data.own_marks import Anchor, OwnMark, Place, Trait
from paceline._data.own_stream import END, OwnStream
from paceline._engine.engine import Engine
from paceline._engine.rollback import Rollback
from paceline._errors import Error, Refusal
from paceline._process.environment import is_supervised
from paceline._script import counters

_COUNTER_REMEDY = "use the model's step_number and batch_number, which go on where they were"


class Loader:
    """Stands for the script's loader. Each loop over it is an epoch."""

    def __init__(self, batches: "Batches", loader: Iterable[Any]) -> None:
        self._batches, self._loader = batches, loader

    def __iter__(self) -> Iterator[Any]:
        return self._batches.epoch_of(self._loader)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class Batches:
    def __init__(self, engine: Engine) -> None:
        """Call it once the first step has begun."""
        assert engine.step is not None
        self._engine, self._replica = engine, engine.replica
        self._epochs = self._exchanges = 0
        self._trained: set[int] = set()  # The epochs that have had steps.
        self._position: int | None = None  # None unless the loop can be taken up again.
        self._resumed: OwnMark | None = None
        self._first: tuple[Place, Anchor] | None = None  # Of the batches of the next step.
        self._repeats = 0
        self._last_rate: tuple[int, float] | None = None
        self._watches_rate = False
        self.number = 0
        self._whole, self._settings = Rollback(self._replica), Rollback(self._replica)
        if engine.step.info.number > 0:
            self._whole.save(with_weights=True)
            self._settings.save(with_weights=False)

    @functools.cached_property
    def _stream(self) -> OwnStream:
        """It is made at the first epoch, for which the script may have set its seeds."""
        return OwnStream(self._replica.handle, self._replica.framework)

    @property
    def is_catching_up(self) -> bool:
        return self._resumed is not None

    def epoch_of(self, loader: Iterable[Any]) -> Iterator[Any]:
        if not self._replica.framework.records_gradients():
            # This loop only evaluates, and a restarted script may leave it out.
            yield from loader
            return
        stream, epoch, exchanges = self._stream, self._epochs, self._exchanges
        self._epochs += 1
        if epoch == 0:
            self._begin()
        is_done = self._resumed is not None and epoch < self._resumed.first.epoch
        self._open(loader, epoch)
        while not (is_done and self._exchanges > exchanges):
            if self._epochs != epoch + 1:
                raise Refusal(
                    "the script reads two loaders of batches() at once; pass only the one that it "
                    "trains on, and combine several before that"
                )
            if self._resumed is None:
                stream.check_ranks()
            place, batch = stream.place, stream.read()
            if batch is END:
                self.restore(keeps=True)
                return
            if self._first is None or self._repeats > 0:
                self._first, self._repeats = (place, stream.anchor), 0
            self.number = place.number
            self.restore()
            yield batch
        stream.pass_epoch()

    def _find_obstacle(self) -> str | None:
        if not self._replica.optimizers:
            return "DataParallel has no optimizer; give it one"
        if self._exchanges:
            return "steps have come before it; take all batches from batches()"
        obstacle = counters.obstacle_to_restart()
        return obstacle and f"{obstacle}; {_COUNTER_REMEDY}"

    def _begin(self) -> None:
        replica = self._replica
        if (obstacle := self._find_obstacle()) is not None:
            if is_supervised():
                warnings.warn(
                    f"this loop cannot be restarted or resumed, as {obstacle}", stacklevel=3
                )
            return
        has_scheduler = any(each is not None for each in replica.schedule_positions())
        is_known = has_scheduler or replica.schedulers or counters.follows_step_number()
        self._watches_rate = not is_known
        self._position = self._stream.position
        if self._position > 0:
            self._resumed = self._stream.take_mark()
        if self._watches_rate and Trait.OWN_SCHEDULE in self._stream.traits:
            self._stream.refuse(
                "its learning rate changes from step to step, and would begin again; give the "
                f"scheduler to DataParallel, or {_COUNTER_REMEDY}"
            )

    def _open(self, loader: Iterable[Any], epoch: int) -> None:
        mark, step = self._resumed, self._engine.step
        if mark is None or epoch != mark.first.epoch:
            self._stream.open(loader, epoch)
            return
        if len(self._trained) != mark.trained:
            self._refuse_loop()
        self._stream.seek(loader, mark.anchor, mark.first)
        self._first = None
        if self._stream.differs and not (step and step.info.accepts_changes):
            self._stream.refuse()

    def restore(self, keeps: bool = False) -> None:
        """Gives the script the job's state back, once it has caught up."""
        if self._resumed is None:
            self._whole.restore(keeps)

    def skips_exchange(self) -> bool:
        """Is called for each exchange, and tells whether its batches have counted already."""
        self._exchanges += 1
        self._repeats += 1
        self._trained.add(self._epochs - 1)
        if (mark := self._resumed) is None:
            return False
        # A scheduler may refuse to go far past its end.
        self._settings.restore(keeps=True)
        reached = (self._stream.place, self._repeats - 1)
        if reached == (mark.end, mark.repeats):
            self._resumed = None
            self._stream.seed_script(self._stream.position)
        elif reached > (mark.end, mark.repeats):
            self._refuse_loop()
        return True

    def before_exchange(self) -> None:
        """The job's state is one from this point of the script."""
        self._whole.restore()
        self._settings.restore()
        if self._position is None or self._first is None:
            return
        if self._watches_rate:
            rate = (self._epochs, self._replica.learning_rate())
            if self._last_rate and self._last_rate[0] == rate[0] and self._last_rate != rate:
                self._stream.traits |= Trait.OWN_SCHEDULE
            self._last_rate = rate
        trained = len(self._trained) - sum(
            each in self._trained for each in range(self._first[0].epoch, self._epochs)
        )
        self._stream.set_mark(*self._first, self._repeats - 1, trained)

    def check_position(self) -> None:
        if self._position is not None and self._position != self._stream.position:
            raise Error("this worker has loaded a state of another step than its loop is at")

    def after_exchange(self) -> None:
        if self._position is not None:
            self._position += 1
            self._stream.seed_script(self._position)

    def close(self) -> bool:
        """Returns whether the state is still the one that this worker has loaded."""
        if self._resumed is not None:
            self._refuse_loop()
        has_loaded = self._settings.has_saved and self._position is not None
        if has_loaded:
            self._whole.restore()
            self._settings.restore()
        return has_loaded

    def _refuse_loop(self) -> None:
        self._stream.refuse(
            "its loop has not come back to the step at which it was; let it take the same batches "
            f"for each step in every start, and {_COUNTER_REMEDY}"
        )

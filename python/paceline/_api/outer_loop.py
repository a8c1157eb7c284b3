"""`for step in job.steps()` on top of the engine, with every way in which a script can leave it."""

import contextlib
import time
import weakref
from collections.abc import Generator, Iterator

from paceline._api.break_detection import is_left_on_purpose
from paceline._api.step import InnerLoop, Step
from paceline._engine.engine import Engine
from paceline._engine.records import Phase
from paceline._errors import Error, Refusal, Stopped
from paceline._guards.guards import Guards
from paceline._process.environment import is_supervised
from paceline._process.exit import at_clean_exit, fail_job
from paceline._script.outer_body import may_act_before_inner_loop

# A worker that keeps leaving one inner loop stays away ever longer, so that others can finish it.
_FIRST_PAUSE_SECONDS = 0.05
_MOST_PAUSES = 8


class OuterLoop:
    """Runs the steps as a generator, whose closing shows that the script has left the loop."""

    def __init__(self, engine: Engine, guards: Guards) -> None:
        self._engine = engine
        self._guards = guards
        self._handle = engine.replica.handle
        self._generator: weakref.ref[Generator[Step, None, None]] | None = None
        self._inner: InnerLoop | None = None
        self._abandoned_step, self._abandoned_repeats = -1, 0
        self._digest_on_leaving: int | None = None
        self._has_failed_map = self._in_doubt = self._is_open_at_exit = False
        self.may_act_before_inner_loop = may_act_before_inner_loop
        at_clean_exit(self._handle, self._at_exit)

    def start(self) -> Generator[Step, None, None]:
        self.close()
        generator = self._run()
        self._generator = weakref.ref(generator)
        self._guards.kept_iterator.begin_loop(generator)
        return generator

    def close(self) -> None:
        if self._generator and (generator := self._generator()):
            generator.close()

    def on_failed_map(self) -> None:
        """The other workers still wait for the call, so this one must leave and give it up."""
        self._has_failed_map = self._engine.step is not None
        if not self._has_failed_map:
            with contextlib.suppress(Error, Stopped):
                self._engine.leave(applied=False)

    def _run(self) -> Generator[Step, None, None]:
        engine = self._engine
        self._digest_on_leaving, engine.waiter.saved_instead = None, {}
        engine.handle_preemption(True)
        try:
            self._guards.before_first_step()
            keeps_start = self.may_act_before_inner_loop()
            while step := engine.begin_step():
                self._guards.begin_step(step)
                if keeps_start:
                    engine.keep_step_start()
                self._inner = InnerLoop(engine, self._guards, step)
                yield Step(self._inner)
                self._finish_step(self._inner)
                self._inner = None
            self._guards.end_loop()
        except BaseException as reason:
            # The script's own exception may be on its way, and must be the one that is shown.
            with contextlib.suppress(Error, Stopped, TypeError):
                # After an exception the update may be half done, and only the exit status tells.
                self._in_doubt = not (isinstance(reason, GeneratorExit) and is_left_on_purpose())
                is_ours = self._is_open_at_exit or isinstance(reason, Error | Stopped)
                self._leave(by_script=not is_ours)
                if not self._in_doubt:
                    self._check_after_break()
                if not self._in_doubt or self._digest_on_leaving is not None:
                    engine.secure(self._in_doubt)
            raise
        finally:
            engine.handle_preemption(False)
        engine.close_source()

    def _check_after_break(self) -> None:
        """Python ignores an exception from a generator that a `break` has closed."""
        try:
            self._guards.end_loop()
        except Refusal as refusal:
            fail_job(self._handle, refusal)
            raise

    def _finish_step(self, inner: InnerLoop) -> None:
        if self._has_failed_map:
            raise Error("a call of job.map() has raised; catch the exception inside the function")
        self._guards.finish_step(inner.step)
        inner.close()
        number, phase = inner.step.info.number, inner.step.phase
        self._engine.finish_step()
        if phase is Phase.BEFORE:
            raise Refusal(
                f"step {number} has ended without its inner loop; run `for batch in step` in "
                "every step, and leave out optimizer.step() to skip one"
            )
        if phase is Phase.ABANDONED:
            self._back_off(number)

    def _back_off(self, number: int) -> None:
        repeats = self._abandoned_repeats + 1 if self._abandoned_step == number else 0
        self._abandoned_step, self._abandoned_repeats = number, repeats
        if repeats > _MOST_PAUSES:
            raise Error(
                f"the inner loop of step {number} is left each time, so the step never ends; "
                "use `continue` to skip a batch, or leave the outer loop too"
            )
        if repeats > 0 and is_supervised():
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (repeats - 1))

    def _leave(self, by_script: bool) -> None:
        inner, self._inner, self._has_failed_map = self._inner, None, False
        if (last_update := self._guards.kept_iterator.last_update) is not None:
            self._engine.waiter.saved_instead = last_update.parts()
            last_update.drop()
        applied = inner is None or self._guards.is_applied()
        try:
            if inner is not None:
                inner.close()
        finally:
            self._guards.leave(applied and inner is not None)
            self._engine.leave(applied, self._in_doubt)
        if by_script and is_supervised() and not self._handle.is_forked:
            # In async mode the servers have the state, whatever the script does to its copy.
            is_async = self._handle.is_async
            self._digest_on_leaving = None if is_async else self._engine.replica.digest()

    def _at_exit(self) -> None:
        """A state that the script has changed since it left is not that of any step."""
        if self._handle.is_async:
            self.close()
            self._engine.depart()
        elif self._inner is not None:
            # The script has kept the iterator, so its last step ends only here.
            self._is_open_at_exit = True
            self.close()
            with contextlib.suppress(Error, Stopped):
                self._engine.secure(in_doubt=True)
        elif self._digest_on_leaving is None:
            return
        elif self._digest_on_leaving == self._engine.replica.digest():
            self._engine.depart(self._in_doubt)


class Steps(Iterator[Step]):
    """Each `for` gets its own generator, so a `break` is noticed even if tqdm keeps this object."""

    def __init__(self, loop: OuterLoop) -> None:
        self._loop = loop
        self._kept: Generator[Step, None, None] | None = None

    def __iter__(self) -> Iterator[Step]:
        return self._kept or self._loop.start()

    def __next__(self) -> Step:
        self._kept = self._kept or self._loop.start()
        return next(self._kept)

"""The Job that both adapters offer."""

import contextlib
import math
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from paceline._api.break_detection import is_left_on_purpose
from paceline._api.step import Phase, Step, StepRun
from paceline._binding import abi
from paceline._binding.handle import Handle, checked_integer
from paceline._data import rng
from paceline._data.rng import Purpose
from paceline._data.sources import Collate, Samples, Source, Stream, is_stream
from paceline._engine.map import run_map
from paceline._errors import Error, Stopped
from paceline._frameworks.base import Framework, Model, Optimizer
from paceline._frameworks.hooks import hook_method, weak_hook
from paceline._frameworks.optimizers import OptimizerMapping, unsupported_in_async
from paceline._process.environment import is_supervised
from paceline._ps.replica import PsReplica
from paceline._replica.replica import Replica
from paceline._replica.state import as_list

Value = TypeVar("Value")

# A worker that keeps leaving one inner loop stays away ever longer, so that others can finish it.
_FIRST_PAUSE_SECONDS = 0.05
_MOST_PAUSES = 8
_LONGEST_METRIC_NAME = 100


def _count(name: str, value: int | None, bits: int = 64) -> int:
    return 0 if value is None else checked_integer(name, value, bits=bits)


def _metric(name: Any, value: Any) -> tuple[bytes, float]:
    """Checked here, since the library's first failure would be the job's last."""
    encoded = name.encode(errors="replace") if isinstance(name, str) else b""
    if not 0 < len(encoded) <= _LONGEST_METRIC_NAME or b"\0" in encoded:
        raise ValueError(
            f"{name!r} cannot be a metric's name; give text of 1 to {_LONGEST_METRIC_NAME} bytes"
        )
    try:
        number = value.item() if hasattr(value, "item") else value
        return encoded, math.ldexp(number, 0)
    except (TypeError, ValueError, RuntimeError, AssertionError):
        raise TypeError(
            f"the metric {name!r} is a {type(value).__name__}; give one number, or a tensor of one"
        ) from None


def _warn_of_lone_samples(replica: Replica, samples: int, batch_size: int, drop_last: bool) -> None:
    """BatchNorm raises on one sample, and an epoch's short last step may be hours away."""
    modules = replica.framework.modules(replica.model)
    if not any(type(each).__name__.lower() == "batchnorm1d" for each in modules):
        return
    first = abi.Batch()
    replica.handle.call(abi.pace_peek_batch, 0, 0, first)
    sizes = (min(samples, batch_size), 0 if drop_last else samples % batch_size)
    if first.count == 1 or any(size % first.count == 1 for size in sizes):
        warnings.warn(
            "some slots hold one sample, which BatchNorm cannot normalise; give another "
            "micro_batch, or drop_last=True",
            stacklevel=3,
        )


class _Steps(Iterator[Step]):
    """Each `for` gets its own generator, so a `break` is noticed even if tqdm keeps this."""

    def __init__(self, begin: Callable[[], Generator[Step, None, None]]) -> None:
        self._begin = begin
        self._kept: Generator[Step, None, None] | None = None

    def __iter__(self) -> Iterator[Step]:
        return self._kept or self._begin()

    def __next__(self) -> Step:
        self._kept = self._kept or self._begin()
        return next(self._kept)


class Job:
    """Trains a model together with the job's other workers, or alone under plain `python`.

    `data` is anything with `__len__` and `__getitem__`. `batch_size` counts the samples of a step
    over all workers, and `micro_batch` those of one forward pass. Give `epochs`, `steps` or both.
    Any other iterable is a stream of this worker's own batches.

    `optimizer` and `scheduler` may be lists. Their `state_dict()`s are saved and copied to joiners,
    with those of the model, the `scaler` and each object in `state`.
    """

    _framework_class: ClassVar[type[Framework]]
    _optimizer_mapping: ClassVar[OptimizerMapping]

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | list[Optimizer],
        scheduler: Any = None,
        *,
        data: Any,
        batch_size: int | None = None,
        micro_batch: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        collate: Collate | None = None,
        loaders: int = 0,
        scaler: Any = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        framework = self._framework_class()
        if optimizer is None or optimizer == []:
            raise TypeError("the job has no optimizer; give one, or a list of them")
        self._seed = checked_integer("seed", seed, least=0)
        passes, limit = _count("epochs", epochs), _count("steps", steps)
        self._source: Source
        if is_stream(data, framework):
            if batch_size or micro_batch or loaders:
                warnings.warn(
                    "batch_size, micro_batch and loaders have no effect on a stream, whose items "
                    "are whole batches; give data with __len__ and __getitem__ to use them",
                    stacklevel=2,
                )
            handle = Handle(stream=True, steps=limit, seed=self._seed)
            self._source = Stream(handle, framework, data, collate, passes or 1, self._seed)
        else:
            if batch_size is None:
                raise TypeError("batch_size is missing; give the samples of a step, on all workers")
            handle = Handle(
                samples=len(data),
                batch_size=_count("batch_size", batch_size, 32),
                micro_batch=_count("micro_batch", micro_batch, 32),
                epochs=passes,
                steps=limit,
                seed=self._seed,
                in_order=not shuffle,
                drop_last=drop_last,
            )
            loaders = checked_integer("loaders", loaders, least=0, bits=10)
            self._source = Samples(handle, framework, data, collate or framework.collate, loaders)
        self._handle = handle
        if state and handle.is_async:
            raise unsupported_in_async("state=", "keep all state in the model's buffers")
        self._replica = Replica(handle, framework, model, optimizer, scheduler, scaler, state)
        if handle.is_async:
            self._replica.served = PsReplica(
                self._replica, self._optimizer_mapping, as_list(scheduler), scaler
            )
        if isinstance(self._source, Samples):
            _warn_of_lone_samples(self._replica, len(data), batch_size or 0, drop_last)
        self._scaler = scaler
        self._run: StepRun | None = None
        self._loop: weakref.ref[Generator[Step, None, None]] | None = None
        self._digest_on_leaving: int | None = None
        self._abandoned = (-1, 0)
        self._in_map = self._map_failed = self._in_doubt = self._has_kept_loop = False
        self._watch()
        self._replica.at_clean_exit(self._depart)

    @property
    def name(self) -> str:
        """This worker's, as in "n0.1"."""
        return str(self._handle.query(abi.pace_job_name).decode())

    @property
    def leader(self) -> bool:
        """True on one worker at a time. It can move, so its work may be skipped or repeated."""
        is_void = self._run is not None and self._run.is_void
        return bool(self._handle.query(abi.pace_job_is_leader)) and not is_void

    @property
    def mode(self) -> str:
        """Either "sync" or "async", as `--mode` has set it."""
        return "async" if self._handle.is_async else "sync"

    @property
    def total_steps(self) -> int | None:
        """None for a stream without a limit."""
        return int(self._handle.query(abi.pace_job_total_steps)) or None

    @property
    def finished(self) -> bool:
        """After the loop: the job has done all its steps, and was not stopped earlier."""
        return bool(self._handle.query(abi.pace_job_is_finished))

    def steps(self) -> Iterator[Step]:
        """The steps that remain. After a `break`, calling it again catches up and rejoins."""
        self._close_loop()
        self._replica.check_schedulers()
        return _Steps(self._begin_loop)

    def stop(self) -> None:
        """Ends the job for everyone at one step, with a checkpoint. Keep looping until then."""
        # What the script has concluded from a discarded step means nothing.
        if self._run is None or self._run.phase is not Phase.DISCARDED:
            self._handle.call(abi.pace_job_stop)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Records numbers of the current step, for `paceline status` and the dashboard.

        As in `job.log(accuracy=0.9)` or `job.log({"val/accuracy": 0.9})`. The values that any
        workers give one name in one step are averaged.
        """
        if values is not None and not isinstance(values, Mapping):
            raise TypeError("job.log() takes names with values, as in job.log(accuracy=0.9)")
        metrics = [_metric(*each) for each in {**(values or {}), **named}.items()]
        if self._run is None or not self._run.is_void:
            for name, value in metrics:
                self._handle.call(abi.pace_job_log, name, value)

    def map(self, fn: Callable[[int], Value], n: int) -> list[Value]:
        """Runs `fn(0)` to `fn(n - 1)` spread over the workers, and gives each all the values.

        Every worker calls it at the same point, after the inner loop or outside `steps()`.
        """
        run, count = self._run, checked_integer("n", n, least=0, bits=32)
        if self._in_map or (run is not None and run.phase in (Phase.BEFORE, Phase.INNER)):
            raise Error(
                "job.map() cannot run before or inside the inner loop, or inside another map; "
                "call it after optimizer.step()"
            )
        seed = rng.derive(self._seed, Purpose.MAP)
        if run is not None:
            seed = rng.derive(run.seed, Purpose.MAP, run.maps)
            run.maps += 1
        self._in_map = True
        try:
            return run_map(self._replica, fn, count, seed, run is not None and run.is_void)
        except BaseException:
            self._map_failed = run is not None
            if run is None:
                with contextlib.suppress(Error, Stopped):
                    self._handle.call(abi.pace_job_leave, False)
            raise
        finally:
            self._in_map = False

    def _begin_loop(self) -> Generator[Step, None, None]:
        self._close_loop()
        loop = self._run_steps()
        self._loop = weakref.ref(loop)
        return loop

    def _run_steps(self) -> Generator[Step, None, None]:
        replica, about = self._replica, abi.Step()
        self._digest_on_leaving = None
        replica.handle_preemption(True)
        try:
            while True:
                self._source.prepare()
                if not replica.wait(abi.pace_next_step, about):
                    break
                self._run = StepRun(replica, self._source, self._scaler, about)
                yield Step(self._run, about)
                self._finish(self._run)
                self._run = None
        except BaseException as reason:
            # The script's own exception may be on its way, and must be the one that is shown.
            with contextlib.suppress(Error, Stopped, TypeError):
                self._leave(
                    by_script=not (self._has_kept_loop or isinstance(reason, Error | Stopped))
                )
                # After an exception the update may be half done, and only the exit status tells.
                self._in_doubt = not (isinstance(reason, GeneratorExit) and is_left_on_purpose())
                if not self._in_doubt or self._digest_on_leaving is not None:
                    replica.secure(withhold=self._in_doubt)
            raise
        finally:
            replica.handle_preemption(False)
        self._source.close()

    def _finish(self, run: StepRun) -> None:
        if self._map_failed:
            raise Error("a call of job.map() has raised; catch the exception inside the function")
        run.finish_update()
        phase = run.close()
        if phase is Phase.BEFORE:
            raise Error(
                f"step {run.number} has ended without its inner loop; run `for batch in step` in "
                "every step, and leave out optimizer.step() to skip one"
            )
        if phase is not Phase.ABANDONED:
            return
        times = self._abandoned[1] + 1 if self._abandoned[0] == run.number else 0
        self._abandoned = (run.number, times)
        if times > _MOST_PAUSES:
            raise Error(
                f"the inner loop of step {run.number} is left each time, so the step never ends; "
                "use `continue` to skip a batch, or leave the outer loop too"
            )
        if times > 0 and is_supervised():
            time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (times - 1))

    def _leave(self, by_script: bool) -> None:
        run, self._run, self._map_failed = self._run, None, False
        if self._handle.is_forked:
            return
        if run is None:
            self._handle.call(abi.pace_job_leave, True)
        else:
            run.leave()
        if by_script and is_supervised() and self._replica.served is None:
            self._digest_on_leaving = self._replica.state.digest()

    def _close_loop(self) -> None:
        if self._loop and (loop := self._loop()):
            loop.close()

    def _depart(self) -> None:
        """A state that the script has changed since it left is not that of any step."""
        if self._replica.served is not None:
            self._close_loop()
            self._replica.depart()
        elif self._run is not None:
            self._has_kept_loop = True
            self._close_loop()
            self._replica.refuse_to_save(
                "has kept the iterator of job.steps()", "`del` that after the `break`"
            )
        elif self._digest_on_leaving is None:
            return
        elif self._digest_on_leaving == self._replica.state.digest():
            self._replica.depart(in_doubt=self._in_doubt)

    def _watch(self) -> None:
        replica, framework = self._replica, self._replica.framework
        for parameter in replica.gradients.parameters:
            framework.on_backward(
                parameter.tensor, weak_hook(self._tell, StepRun.on_plain_backward)
            )
        owners = [(each, [each]) for each in replica.optimizers]
        for owner, optimizers in (*owners, (replica.model, replica.optimizers)):
            hook = weak_hook(self._tell, StepRun.on_zero_grad, optimizers)
            for name in framework.zero_grad_names:
                hook_method(owner, name, hook)
        for each in replica.optimizers:
            before = weak_hook(self._tell, StepRun.on_optimizer_step, each)
            framework.around_step(each, before, weak_hook(self._tell, StepRun.after_optimizer_step))
        if self._scaler is not None:
            hook_method(self._scaler, "step", weak_hook(self._tell, StepRun.on_scaler_step))

    def _tell(self, event: Callable[..., None], *arguments: Any) -> None:
        if self._run is not None:
            event(self._run, *arguments)

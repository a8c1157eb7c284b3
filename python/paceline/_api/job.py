"""The Job of both frameworks: the engine, with two `for` loops and guards against misuse."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from paceline._api.arguments import checked_metric, optional_count, warn_of_lone_samples
from paceline._api.data_arguments import DataArguments
from paceline._api.outer_loop import OuterLoop, Steps
from paceline._api.step import Step
from paceline._binding import abi
from paceline._binding.handle import Handle, checked_integer
from paceline._data.own_batches import OwnBatches, without_stream
from paceline._data.sharded import Sharded
from paceline._data.sharded_stream import ShardedStream
from paceline._data.sources import Collate, Samples, Source, is_stream
from paceline._engine.engine import Engine
from paceline._engine.map import run_map
from paceline._engine.records import Phase
from paceline._errors import Error
from paceline._frameworks.base import Framework, Model, Optimizer
from paceline._frameworks.optimizers import OptimizerMapping, unsupported_in_async
from paceline._guards.collectives import GuardGroups
from paceline._guards.guards import Guards
from paceline._process.exit import fail_job_on_refusal
from paceline._process.launchers import check_launcher
from paceline._ps.replica import PsReplica
from paceline._replica.replica import Replica

Value = TypeVar("Value")


class Job:
    """Trains a model together with the job's other workers, or alone under plain `python`.

    `data` is anything with `__len__` and `__getitem__`. `batch_size` counts the samples of a step
    over all workers, and `micro_batch` those of one forward pass. Without that, a worker makes one
    pass for its part of the step. Give `epochs`, `steps` or both.

    `data` may also be a ShardedStream, or an IterableDataset of Hugging Face with a `batch_size`.
    Any other iterable is a stream of this worker's own batches.

    A `sampler` or a `batch_sampler` gives the order over all workers, and the latter's batches are
    the passes. `data` may also be a DataLoader, whose batch size is that of a pass.

    `optimizer` and `scheduler` may be lists. Their `state_dict()`s are saved and copied to joiners,
    with those of the model, the `scaler` and each object in `state`.

    `buffers` says how the changes that forward passes make to a buffer combine, by its name or a
    pattern: "sum", "mean", "max" or "min". The framework's own layers need no entry.
    """

    _framework_class: ClassVar[type[Framework]]
    _optimizer_mapping: ClassVar[OptimizerMapping]
    _guard_groups: ClassVar[GuardGroups]
    # The adapters for other frameworks' loops set these.
    _first_start: Mapping[str, int] = {}
    _passes = 0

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
        sampler: Any = None,
        batch_sampler: Any = None,
        buffers: Mapping[str, str] | None = None,
    ) -> None:
        check_launcher(type(self)._guard_groups())
        framework = self._framework_class()
        if optimizer is None or optimizer == []:
            raise TypeError("the job has no optimizer; give one, or a list of them")
        self._seed = checked_integer("seed", seed, least=0)
        epoch_count, limit = optional_count("epochs", epochs), optional_count("steps", steps)
        given = DataArguments(
            data,
            optional_count("batch_size", batch_size, 32),
            optional_count("micro_batch", micro_batch, 32),
            shuffle,
            drop_last,
            collate,
            checked_integer("loaders", loaders, least=0, bits=10),
            sampler,
            batch_sampler,
            self._passes,
        )
        given.take_apart(framework)
        source: Source
        sizes = None
        of_data: list[object] = []
        collate = given.collate or framework.collate
        length = {"epochs": epoch_count, "steps": limit, "seed": self._seed, **self._first_start}
        if isinstance(given.data, ShardedStream):
            order = {"in_order": not given.shuffle, "drop_last": given.drop_last}
            handle = Handle(**given.sizes_of_stream(), **length, **order)
            source = Sharded(
                handle, framework, given.data, collate, given.loaders, self._seed, given.shuffle
            )
            of_data = [given.data]
        elif is_stream(given.data, framework, given.has_sampler):
            if batch_size or micro_batch or loaders:
                warnings.warn(
                    "batch_size, micro_batch and loaders have no effect on a stream, whose items "
                    "are whole batches; give data with __len__ and __getitem__ to use them",
                    stacklevel=2,
                )
            handle = Handle(stream=True, steps=limit, seed=self._seed)
            source = OwnBatches(
                handle, framework, data, given.collate, epoch_count or 1, self._seed
            )
            state = without_stream(state, data)
        else:
            slots = given.slots(framework, self._seed)
            sizes = given.sizes() if slots is None else slots.sizes
            handle = Handle(
                **sizes._asdict(),
                **length,
                in_order=slots is not None or not given.shuffle,
                drop_last=given.drop_last,
            )
            source = Samples(
                handle, framework, given.data, collate, given.loaders, self._seed, slots
            )
            of_data = [given.data, *([slots.order.sampler] if slots else [])]
        self._handle = handle
        fail_job_on_refusal(handle)
        if state and handle.is_async:
            raise unsupported_in_async("state=", "keep all state in the model's buffers")
        rules = {} if buffers is None else buffers
        replica = self._make_replica(
            handle, framework, model, optimizer, scheduler, scaler, state, rules
        )
        ps = PsReplica(replica, self._optimizer_mapping) if handle.is_async else None
        if sizes is not None:
            warn_of_lone_samples(replica, sizes, given.drop_last)
        has_one_slot = handle.query(abi.pace_job_slots) == 1
        self._engine = Engine(replica, source, ps)
        self._guards = Guards(self._engine, has_one_slot, of_data)
        self._loop = OuterLoop(self._engine, self._guards)

    def _make_replica(self, *arguments: Any) -> Replica:
        return Replica(*arguments)

    @property
    def name(self) -> str:
        """This worker's, as in "n0.1"."""
        return self._handle.name.decode()

    @property
    def leader(self) -> bool:
        """True on one worker at a time. It can move, so its work may be skipped or repeated."""
        return self._engine.is_leader

    @property
    def mode(self) -> str:
        """Either "sync" or "async", as `--mode` has set it."""
        return "async" if self._handle.is_async else "sync"

    @property
    def total_steps(self) -> int | None:
        """None for a stream without `steps`."""
        return int(self._handle.query(abi.pace_job_total_steps)) or None

    @property
    def finished(self) -> bool:
        """After the loop: the job has done all its steps, and was not stopped earlier."""
        return bool(self._handle.query(abi.pace_job_is_finished))

    def steps(self) -> Iterator[Step]:
        """The steps that remain. After a `break`, calling it again catches up and rejoins."""
        self._loop.close()
        self._guards.begin_loop()
        return Steps(self._loop)

    def stop(self, *, resume: bool = False) -> None:
        """Ends the job for everyone at one step, with a checkpoint. Keep looping until then.

        Started again, the job trains no further, unless `resume` has made this a pause.
        """
        self._engine.stop(resume)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Records numbers of the current step, for `paceline status` and the dashboard.

        As in `job.log(accuracy=0.9)` or `job.log({"val/accuracy": 0.9})`. The values that any
        workers give one name in one step are averaged.
        """
        if values is not None and not isinstance(values, Mapping):
            raise TypeError("job.log() takes names with values, as in job.log(accuracy=0.9)")
        metrics = [checked_metric(*each) for each in {**(values or {}), **named}.items()]
        for name, value in metrics:
            self._engine.log(name, value)

    def map(self, fn: Callable[[int], Value], n: int) -> list[Value]:
        """Runs `fn(0)` to `fn(n - 1)` spread over the workers, and gives each all the values.

        Every worker calls it at the same point, after the inner loop or outside `steps()`.
        """
        step, count = self._engine.step, checked_integer("n", n, least=0, bits=32)
        if self._engine.in_map or (step is not None and step.phase in (Phase.BEFORE, Phase.PASSES)):
            raise Error(
                "job.map() cannot run before or inside the inner loop, or inside another map; "
                "call it after optimizer.step()"
            )
        self._engine.in_map = True
        try:
            return run_map(self._engine, fn, count, self._seed)
        except BaseException:
            self._loop.on_failed_map()
            raise
        finally:
            self._engine.in_map = False

"""A Job for another framework's loop, whose callbacks and logs are a part of the state."""

import base64
import contextlib
import copy
import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from paceline._adapters.constants import Constants
from paceline._adapters.data import Data
from paceline._adapters.effects import Effects
from paceline._adapters.first_start import FirstStart
from paceline._adapters.holders import Holder, Holders
from paceline._adapters.metrics import MetricEffects, find_metrics, holder_of, refuse_late_metric
from paceline._adapters.packing import pack, unpack
from paceline._adapters.patching import refuse
from paceline._adapters.sharing import sharing
from paceline._adapters.unshared import watching_modules
from paceline._api.step import Batch, Step
from paceline._binding import abi
from paceline._binding.abi import Role
from paceline._data import rng
from paceline._data.rng import Purpose
from paceline._engine.map import preserving_modes_and_buffers
from paceline._engine.records import Phase
from paceline._errors import Stopped
from paceline._frameworks.base import Stateful
from paceline._process.environment import is_supervised
from paceline._replica.buffer_rules import LOCAL, matches
from paceline._replica.replica import Replica
from paceline._replica.state import MAY_DIFFER
from paceline.torch import Job

_LARGE_PART = "(large attributes)"
_MOST_METRIC_NAME_BYTES = 100


@dataclass
class Parts:
    """The framework's objects."""

    model: Any
    optimizer: Any
    schedulers: list[Any]
    scaler: Any
    holders: list[Holder]
    progress: Stateful
    """The loop's own counters, in which the workers may differ."""
    foreign: list[Any]
    """What callbacks may refer to, and must not save."""
    wrappers: list[Any]
    """These stand for the optimizer."""
    buffers: Mapping[str, str]
    constants: Constants
    state: dict[str, Stateful] = field(default_factory=dict)
    has_restored_holders: bool = False
    """They have values from the framework's own checkpoint, which a later worker may not read."""
    counters: Stateful | None = None
    """A list of numbers that the records of passes add to."""
    flags: Sequence[str] = ("should_stop",)
    """The names of what hooks may ask for."""


class Record(NamedTuple):
    """What one pass has done besides its gradients."""

    slot: int
    effects: Any
    notes: Any


def check_is_first_job(what: str) -> None:
    if sharing.has_job:
        refuse(
            f"the script calls {what} a second time, but a worker has one job; train once in each "
            "`paceline run`, and give each its own --dir"
        )


def check_mode() -> None:
    if os.environ.get("PACELINE_MODE") == "async" and is_supervised():
        refuse("Trainer and Lightning scripts need sync mode; leave out --mode async")


class Training(Job):
    def __init__(
        self, parts: Parts, data: Data, first: FirstStart, seed: int, **length: Any
    ) -> None:
        self._parts, self._data = parts, data
        self._first_start = {"first_workers": first.workers, "first_step": first.step}
        self._passes = data.passes
        metrics = self._find_metrics()
        self.evaluates_alone = False
        """An evaluation has shown that its batches cannot be divided."""
        holders = [*parts.holders, parts.constants.holder]
        holders += (holder_of(*each) for each in metrics.items())
        foreign = [parts.optimizer, parts.scaler, *parts.schedulers, *parts.wrappers]
        self._holders = Holders(holders, parts.model, filter(None, [*foreign, *parts.foreign]))
        patterns = [key for key, rule in parts.buffers.items() if rule == LOCAL]
        self._holders.local |= {
            (each.name, name)
            for each in holders
            for name in {*vars(each.owner), *patterns}
            if any(matches(name, pattern) for pattern in patterns)
        }
        buffers = [name for name, _ in parts.model.named_buffers()]
        of_attributes = [e for e in patterns if not any(matches(name, e) for name in buffers)]
        self._effects, self._metrics = (
            Effects(self._holders, data.passes > 1),
            MetricEffects(metrics),
        )
        self._holders.mark_start(parts.has_restored_holders)
        super().__init__(
            parts.model,
            parts.optimizer,
            parts.schedulers or None,
            seed=seed % 2**64,
            scaler=parts.scaler,
            buffers={k: r for k, r in parts.buffers.items() if k not in of_attributes},
            **data.arguments,
            **length,
        )
        self._loop.may_act_before_inner_loop = lambda: False
        self._step: Step | None = None
        self.deferred: set[str] = set()
        """With local steps, the flags that hooks have raised since the workers last agreed."""
        if (merged := self._engine.waiter.merged) is not None:
            merged.add_flags("(flags)", self.deferred, parts.flags)
            if parts.counters is not None:
                merged.add_counters("(counters)", parts.counters)
        sharing.begin(self._engine, self._seed)

    def _find_metrics(self) -> dict[str, Any]:
        parts = self._parts
        return find_metrics([("model", parts.model), *(each[:2] for each in parts.holders)])

    def late_metrics(self) -> dict[str, Any]:
        """Those that the script has made since the training began, and the job does not follow."""
        known = set(map(id, self.metrics.values()))
        return {name: each for name, each in self._find_metrics().items() if id(each) not in known}

    def _make_replica(self, *arguments: Any) -> Replica:
        unwatched = [each.owner for each in self._holders.all]
        replica = Replica(*(*arguments, unwatched))
        replica.owners += self._parts.wrappers
        replica.state.parts[MAY_DIFFER] = Stateful(self._get_progress, self._set_progress)
        large = Stateful(lambda: self._holders.read()[1], self._holders.load)
        replica.state.parts |= {_LARGE_PART: large, **self._parts.state}
        self._records = replica.handle.add_segment("(records)", Role.GATHERED, "uint8", ())
        return replica

    def _get_progress(self) -> str:
        own, small = sorted(map(list, self._holders.own)), self._holders.read()[0]
        values = [sharing.get(), self.evaluates_alone, own, small, self._parts.progress.get()]
        return base64.b64encode(pack("the loop's state", values)).decode()

    def _set_progress(self, text: str) -> None:
        main, self.evaluates_alone, own, small, progress = unpack(base64.b64decode(text))
        self._holders.own = set(map(tuple, own))
        self._holders.go_back_to_start()
        self._holders.load(small)
        self._parts.progress.set(progress)
        # This comes last, since it gives callbacks the run's folders in the place of their own.
        sharing.set(main)

    # A step

    def each_step(self) -> Iterator[Step]:
        try:
            for step in self.steps():
                self._step = step
                if step.number == 0:
                    self._parts.constants.mark_start(self._parts.optimizer)
                sharing.begin_step()
                yield step
        except BaseException:
            sharing.leave()
            raise
        sharing.begin_step()

    def before_passes(self) -> contextlib.AbstractContextManager[None]:
        """For hooks that change the state before this step's passes, where no map can run."""
        self._engine.keep_step_start()
        return sharing.alone()

    def stop_again(self, step: Step) -> bool:
        """For a step that comes after the training has ended, since the workers that stopped the
        job are gone. Returns False if the user wants it to go on."""
        if step._state.info.accepts_changes:
            return False
        self.run_passes(lambda *_: None)
        self.stop()
        return True

    def seed_hooks(self, number: int) -> None:
        """The hooks that begin a step draw alike, whenever and wherever they are called."""
        rng.seed_all(self._engine.replica.framework, self._seed, Purpose.BEFORE, number)

    def run_passes(self, function: Callable[[Batch, int], Any]) -> list[Record] | None:
        """`function` gets each of this worker's batches with its slot, and returns its notes.

        Returns the records of all workers' passes, or None if the step has been discarded.
        """
        assert self._step is not None
        late = self.late_metrics() if self._step.index == 0 else {}
        counts = {name: each._update_count for name, each in late.items()}
        for batch in self._step:
            if len(batch.indices or ()) < self._data.least_samples:
                continue
            with sharing.alone(), self._taking_effects(self._engine.slot) as effects:
                notes = function(batch, self._engine.slot)
            record = pack(
                "a batch's result",
                [self.leader and sharing.is_main, [self._engine.slot, effects, notes]],
            )
            self._handle.call(abi.pace_add_bytes, self._records, record, len(record))
        for name in (name for name in late if late[name]._update_count != counts[name]):
            refuse_late_metric(name)
        if self._step.discarded:
            return None
        records = list(self._read_records())
        sharing.awaits_update = self.has_local_steps
        if records and not self.has_local_steps and not any(by_main for by_main, _ in records):
            sharing.once("a new leader", lambda: None)
        return [Record(*record) for _, record in records]

    @property
    def has_local_steps(self) -> bool:
        """Then a step's records are only those of this node's passes."""
        return self._handle.has_local_steps

    @property
    def logs_alone(self) -> bool:
        """With local steps, log lines must not make the nodes merge. The leader writes its own."""
        return self.has_local_steps and self._engine.step is not None

    @contextlib.contextmanager
    def logging_alone(self) -> Iterator[None]:
        step = self._engine.step
        if step is not None and not (step.info.replaying or step.is_skipped):
            sharing.follow_leader(self.leader)
        with sharing.alone():
            yield

    @property
    def defers_decisions(self) -> bool:
        """To agree takes a merge, so with local steps it waits for the round's end."""
        step = self._engine.step
        return self.has_local_steps and step is not None and not step.info.merged

    def agree_on_flags(self, name: str, flags: dict[str, Any]) -> dict[str, Any]:
        """Returns the leader's, with those that any node has deferred."""
        if self.has_local_steps:
            self.deferred.update(each for each, value in flags.items() if value is True)
            self._engine.merge()
        raised = {each: True for each in self.deferred if each in flags}
        agreed: dict[str, Any] = sharing.agree(name, flags | raised)
        self.deferred.difference_update(each for each, value in agreed.items() if value)
        return agreed

    def after_update(self) -> None:
        sharing.awaits_update = False

    def _read_records(self) -> Iterator[Any]:
        slot, data, size = ctypes.c_uint32(), ctypes.c_void_p(), ctypes.c_size_t()
        while self._handle.call(abi.pace_read_bytes, self._records, slot, data, size) == abi.OK:
            yield unpack(ctypes.string_at(data, size.value))
            slot.value += 1

    @contextlib.contextmanager
    def counting(self, loss: Any, weight: float, is_last: bool = False) -> Iterator[None]:
        """Counts the backward passes inside it, and adds a mean loss over `weight` items.

        With `is_last`, nothing looks at the pass's gradients afterwards.
        """
        assert self._step is not None
        if weight > 0:
            with self._step._loop.counting(loss, weight, is_last):
                yield
            return
        with self._guards.backward():
            yield
        self._engine.replica.gradients.clear()

    @property
    def in_pass(self) -> bool:
        return self._engine.step is not None and self._engine.step.phase is Phase.PASSES

    def trains(self, model: Any) -> bool:
        return model is self._parts.model

    def check_is_done(self, is_done: bool) -> None:
        """After the loop. The rest of the script would take the model for the final one."""
        if not is_done:
            raise Stopped("the job was stopped before the training's end")
        sharing.end_training()

    def show(self, values: Mapping[str, Any]) -> None:
        """Gives `paceline status` and the dashboard those that are numbers."""
        for name, value in values.items():
            is_number = isinstance(value, int | float) or getattr(value, "shape", None) == ()
            if is_number and 0 < len(str(name).encode(errors="replace")) <= _MOST_METRIC_NAME_BYTES:
                self._engine.log(str(name).encode(errors="replace"), float(value))

    # Effects

    @contextlib.contextmanager
    def _taking_effects(self, slot: int | None) -> Iterator[list[Any]]:
        """Undoes what happens to the holders inside it. The list then has that, for `apply`."""
        effects: list[Any] = []
        of_metrics: dict[str, Any] = {}
        groups = self._parts.optimizer.param_groups
        before = [dict(each) for each in groups]
        self._effects.begin(slot)
        with self._metrics.taken(of_metrics):
            yield effects
        # A batch may set the rate, as for a warm-up.
        settings = [
            {name: each for name, each in now.items() if each is not old.get(name, each)}
            for old, now in zip(before, groups, strict=False)
        ]
        for old, now in zip(before, groups, strict=False):
            now.update(old)
        effects += [self._effects.end(), of_metrics, settings if any(settings) else []]

    @contextlib.contextmanager
    def evaluating(self, causes: list[str]) -> Iterator[list[Any]]:
        """The same for some batches of an evaluation. Adds what cannot be shared to `causes`."""
        with (
            self._taking_effects(None) as effects,
            watching_modules(self._parts.model, self._holders.all, causes),
        ):
            yield effects
        causes += self._effects.unshared

    def can_share(self, causes_of_calls: Iterable[list[str]]) -> bool:
        causes = [cause for each in causes_of_calls for cause in each]
        if causes and sharing.is_main:
            print(
                f"paceline: what the evaluation does to {causes[0]} cannot be put together from "
                "parts, so every worker now evaluates all the batches",
                file=sys.stderr,
            )
        self.evaluates_alone |= bool(causes)
        return not causes

    def apply(self, effects: list[Any]) -> None:
        for name in self._effects.apply(effects[0]):
            if sharing.is_main:
                print(
                    f"paceline: what the batches do to {name} cannot be put together from parts, "
                    "so each worker keeps its own, as the ranks of DDP do",
                    file=sys.stderr,
                )
        self._metrics.apply(effects[1])
        for group, settings in zip(self._parts.optimizer.param_groups, effects[2], strict=False):
            group.update(settings)

    @property
    def metrics(self) -> dict[str, Any]:
        return self._metrics.metrics

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """For hooks that this worker has missed, but whose changes to the state it has loaded. What
        they do outside the state lasts, such as opening a file or changing the dataset."""
        replica = self._engine.replica
        owners = [*replica.optimizers, *replica.schedulers]
        parts = [replica.framework.settings_of(each) for each in replica.optimizers]
        parts += [replica.framework.stateful(each) for each in replica.schedulers]
        parts += [*replica.modes.parts.values(), replica.attributes.part]
        values = [copy.deepcopy(each.get(), {id(e): e for e in owners}) for each in parts]
        contents = copy.deepcopy(self._holders.read())
        tensors = [
            *(each.tensor for each in replica.gradients.parameters),
            *replica.model.buffers(),
        ]
        copies = [each.detach().to("cpu", copy=True) for each in tensors]
        with sharing.repeating():
            yield
        with torch.no_grad(), replica.loading():
            for tensor, old in zip(tensors, copies, strict=True):
                if not torch.equal(tensor.cpu(), old):
                    tensor.copy_(old)
            for part, value in zip(parts, values, strict=True):
                part.set(value)
            for each in contents:
                self._holders.load(each)

    @contextlib.contextmanager
    def preserving_model(self) -> Iterator[None]:
        """Puts its modes, buffers and attributes back."""
        with preserving_modes_and_buffers(self._engine.replica):
            yield

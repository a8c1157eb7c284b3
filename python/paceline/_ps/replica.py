"""A replica in async mode, whose weights are the servers' and whose optimizers only push."""

import warnings
from typing import Any

from paceline._binding import abi, dtypes
from paceline._binding.abi import Role
from paceline._errors import Refusal
from paceline._frameworks.base import Optimizer, Tensor
from paceline._frameworks.optimizers import (
    OptimizerMapping,
    OptimizerState,
    ParameterGroup,
    count_moments,
    unsupported_in_async,
)
from paceline._ps.schedule import Schedule
from paceline._replica.bound import BoundTensor, bind_buffer, bind_tensor
from paceline._replica.replica import Replica


class PsReplica:
    def __init__(self, replica: Replica, mapping: OptimizerMapping) -> None:
        framework, optimizers = replica.framework, replica.optimizers
        self._replica = replica
        self._handle, self._framework, self._mapping = replica.handle, framework, mapping
        self._optimizers, self._gradients = optimizers, replica.gradients
        self._groups = [(each, group) for each in optimizers for group in mapping.groups(each)]
        inner = [s for s in map(framework.inner_scheduler, optimizers) if s is not None]
        moved = list({id(each): each for each in (*replica.schedulers, *inner)}.values())
        mapping.check(optimizers, moved, replica.scaler)
        outer = [framework.stateful(each) for each in moved if all(each is not s for s in inner)]
        self.schedule = Schedule(moved, [*map(framework.settings_of, optimizers), *outer])
        self._trained = {
            id(each.tensor): bind_tensor(replica, each.segment, each.tensor)
            for each in replica.gradients.parameters
        }
        self._bound = [*self._trained.values()]
        for each in replica.gradients.parameters:
            if each.form.dtype in dtypes.PARTS_OF_COMPLEX:
                raise unsupported_in_async(
                    f"the complex {each.name}", "keep its two parts as reals"
                )
        for place, combiner, _ in replica.buffers.combined:
            is_own = framework.rule_for(place.buffer) == combiner.rule
            if combiner.rule != "sum" and not (
                combiner.is_plain and (is_own or combiner.rule == "mean")
            ):
                what = f'the rule "{combiner.rule}" for the buffer {place.buffer.name}'
                raise unsupported_in_async(what, 'use "sum", or "mean" for floats')
            self._bound.append(bind_buffer(replica, combiner, place.find))
        self._bound += self._bind_constants(replica)
        self._optimized: list[tuple[Optimizer, ParameterGroup, BoundTensor]] = []
        for number, (optimizer, group) in enumerate(self._groups):
            self._send_settings(number)
            for bound in filter(None, map(self._trained.get, map(id, group.parameters))):
                if bound.group != abi.NO_GROUP:
                    raise ValueError("a parameter is in two optimizers; in async mode, give it one")
                bound.group = number
                bound.clear_moments(count_moments(group.settings()))
                self._optimized.append((optimizer, group, bound))
        self._dense = {id(p.tensor): p.name for p in self._gradients.parameters if not p.by_rows}
        self._written_optimizers: set[int] = set()
        self._written_segments: set[int] = set()
        self._withheld: list[tuple[Tensor, Tensor]] = []
        # A save or a load replaces the script's own settings, which are kept here meanwhile.
        self._settings_before_save: list[Any] | None = None
        self._settings_before_load: list[Any] | None = None
        self._has_moments = self._has_read_moments = False

    def _bind_constants(self, replica: Replica) -> list[BoundTensor]:
        """Binds the frozen weights, because a joiner's script may have drawn them differently."""
        framework, constants = self._framework, []
        bound = [each.find() for each in self._trained.values()]
        bound += [each.place.find() for each in replica.buffers.combined]
        seen = {each.data_ptr() for each in bound if 0 not in each.shape}
        fixed = {place.buffer.name: place.find() for place in replica.buffers.fixed}
        for name, tensor in (replica.state.parts["model"].get() | fixed).items():
            if not framework.is_tensor(tensor) or framework.problem_with(tensor):
                continue
            if 0 not in tensor.shape and tensor.data_ptr() not in seen:
                seen.add(tensor.data_ptr())
                form = framework.dtype_of(tensor), tuple(tensor.shape)
                constants.append(
                    bind_tensor(
                        replica, self._handle.add_segment(name, Role.CONSTANT, *form), tensor
                    )
                )
        return constants

    def _send_settings(self, number: int) -> None:
        settings = abi.Optimizer(**self._groups[number][1].settings())
        self._handle.call(abi.pace_optimizer_set, number, settings)

    def _read_moments(self) -> None:
        """Copies the optimizers' state, since this worker may be the one to seed the servers."""
        for optimizer, group, bound in self._optimized:
            bound.clear_moments(len(bound.moments))
            if (state := self._mapping.read_state(optimizer, bound.find(), group)) is not None:
                for moment, value in zip(bound.moments, state.moments, strict=False):
                    moment[...] = value
                bound.updates.value = state.updates
        self._has_moments = True

    def _release_moments(self) -> None:
        for _, _, bound in self._optimized:
            bound.clear_moments(len(bound.moments))
        for optimizer in self._optimizers:
            self._mapping.clear_state(optimizer)
        self._has_moments = False

    def bind(self) -> None:
        """Must precede each call of the library that may write the weights."""
        # The moments are read only now, since the script may load them after making the job.
        if not self._has_read_moments:
            self._has_read_moments = True
            self._read_moments()
        for bound in self._bound:
            bound.bind()

    def copy_back(self) -> None:
        """Must follow each such call, to bring what it wrote into the script's own tensors."""
        for bound in self._bound:
            bound.copy_back()
        if self._settings_before_save is not None:
            self.schedule.restore(self._settings_before_save)
            self._settings_before_save = None

    def prepare_save(self) -> None:
        """Makes the script's objects hold what they would after that many steps in sync mode."""
        self._settings_before_save = self.schedule.snapshot()
        self.schedule.move_to(self._handle.query(abi.pace_job_state_step))
        for optimizer in self._optimizers:
            self._mapping.clear_state(optimizer)
        for optimizer, group, bound in self._optimized:
            state = OptimizerState(bound.moments, bound.updates.value)
            self._mapping.write_state(optimizer, bound.find(), group, state)
        self._has_moments = True

    def load_state(self) -> None:
        self._settings_before_load = self._settings_before_load or self.schedule.snapshot()
        self._replica.load_state()
        self._read_moments()

    def begin_step(self, number: int) -> None:
        """Drops a loaded checkpoint's settings, because the other workers have never seen them."""
        if self._settings_before_load is not None:
            self.schedule.restore(self._settings_before_load)
            self._settings_before_load = None
        self.schedule.begin_step(number)
        self._written_optimizers.clear()
        self._written_segments.clear()

    @property
    def has_all_gradients(self) -> bool:
        return len(self._written_optimizers) == len(self._optimizers)

    def write(self, optimizer: Optimizer) -> None:
        """Takes the gradients out of `.grad`, so that the optimizer's own step does nothing."""
        if id(optimizer) in self._written_optimizers:
            raise Refusal("in async mode a step has one update; call optimizer.step() once in each")
        self._written_optimizers.add(id(optimizer))
        own = [each for owner, _, each in self._optimized if owner is optimizer]
        pairs = [(each.find(), self._framework.take_gradient(each.find())) for each in own]
        self._withheld = [pair for pair in pairs if pair[1] is not None]
        self._framework.share_stream(self._handle)
        for parameter, gradient in self._mapping.preprocess(optimizer, self._withheld):
            self._written_segments.add(self._trained[id(parameter)].segment)
            self._gradients.write(parameter, gradient)
            if self._framework.is_sparse(gradient) and id(parameter) in self._dense:
                warnings.warn(
                    f"{self._dense.pop(id(parameter))} has a sparse gradient, but async mode sends "
                    "and updates every row of it; keep it in an Embedding with sparse=True",
                    stacklevel=1,
                )
        for number, (owner, _) in enumerate(self._groups):
            if owner is optimizer:
                self._send_settings(number)

    def restore_gradients(self) -> None:
        while self._withheld:
            self._framework.set_gradient(*self._withheld.pop())

    def drop_unwritten(self) -> None:
        for bound in self._trained.values():
            if bound.segment not in self._written_segments:
                self._handle.call(abi.pace_write, bound.segment, None)

    def after_update(self, counted: bool) -> None:
        if counted and self._has_moments:
            self._release_moments()

"""Moves buffers into a pass's contribution, and out of a step's result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline._binding import abi, dtypes
from paceline._binding.handle import Handle
from paceline._frameworks.base import Buffer, Framework, Stateful, Tensor
from paceline._replica.buffer_rules import LOCAL, Combiner, choose_rules, is_combinable
from paceline._replica.places import Place
from paceline._replica.statistics import Statistics

# These are the segments that a forward pass has changed, with what it adds to them.
BufferChanges = list[tuple[int, bytes]]


class Combined(NamedTuple):
    place: Place
    combiner: Combiner
    copy: Tensor | None
    """None for one of the `statistics`."""


class Buffers:
    """Keeps a snapshot from the start of the step, since every pass must start from that.

    Without `rules`, as under DataParallel, every saved buffer is combined: floats by their mean,
    and integers by their maximum. A rule may also make one of the plain `attributes` local.
    """

    def __init__(
        self,
        handle: Handle,
        framework: Framework,
        buffers: list[Buffer],
        rules: Mapping[str, str] | None,
        attributes: list[str],
    ) -> None:
        self._handle = handle
        self._framework = framework
        self.combined: list[Combined] = []
        self.fixed: list[Place] = []
        """These have no rule, so no pass may change them."""
        self._unsaved: dict[str, tuple[Place, Tensor]] = {}
        self._follows_unsaved = rules is not None
        for buffer, chosen in zip(
            buffers, choose_rules(buffers, rules or {}, framework, attributes), strict=True
        ):
            tensor, place = getattr(buffer.owner, buffer.attribute), Place(framework, buffer)
            if tensor is None:
                self.fixed += [place] * (chosen != LOCAL)
                continue
            dtype, shape, rule = framework.dtype_of(tensor), tuple(tensor.shape), chosen
            is_dense = framework.decompose(tensor) is None and not framework.problem_with(tensor)
            if rule == LOCAL or not is_dense:
                continue
            if rules is None and buffer.is_saved and is_combinable(dtype):
                rule = rule or ("mean" if dtype in dtypes.FLOATS else "max")
            if not buffer.is_saved:
                first = tensor if place.is_large else framework.to_host(tensor).detach().clone()
                self._unsaved[buffer.name] = place, first
            if rule is None or 0 in shape:
                self.fixed.append(place)
            else:
                place.may_be_cache = False
                combiner = Combiner(handle, framework, buffer.name, rule, tensor)
                # DataParallel's passes come before the library has a step to add them to.
                stays = rules is not None and combiner.is_plain and self._can_stay(place)
                copy = None if stays else framework.empty(dtype, shape, framework.gpu_of(tensor))
                self.combined.append(Combined(place, combiner, copy))
        self._copied = [each for each in self.combined if each.copy is not None]
        staying = {e.combiner.segment: e.place for e in self.combined if e.copy is None}
        self.statistics = Statistics(handle, framework, staying)
        self._snapshot: list[bytes] = []

    def _can_stay(self, place: Place) -> bool:
        framework, tensor = self._framework, place.find()
        return (
            framework.rule_for(place.buffer) is not None
            and framework.gpu_of(tensor) == framework.gpu
            and place.has_table
        )

    def snapshot(self) -> None:
        """Of all but the `statistics`, which only `begin_passes` copies."""
        self.statistics.forget()
        if not self._copied:
            return
        for each in self._copied:
            self._framework.assign(each.copy, each.place.find())
        self._snapshot = self._framework.bytes_of([each.copy for each in self._copied])

    def begin_passes(self) -> None:
        self.snapshot()
        self.statistics.begin_passes()

    def restore(self) -> None:
        self.take_changes()
        self.statistics.restore()

    def take_changes(self, has_weight: bool = True) -> BufferChanges:
        """Restores the `snapshot`, and returns what differed from it."""
        if not self._copied:
            return []
        changes = []
        tensors = [each.place.find() for each in self._copied]
        values = self._framework.bytes_of(tensors)
        for (place, combiner, copy), tensor, value, before in zip(
            self._copied, tensors, values, self._snapshot, strict=True
        ):
            if value == before:
                continue
            # A BatchNorm's count stays with its statistics, which need a weight.
            if has_weight or self._framework.rule_for(place.buffer) is None:
                added = value if combiner.is_plain else combiner.encode(tensor, copy)
                changes.append((combiner.segment, added))
            self._framework.assign(tensor, copy)
        return changes

    def add(self, changes: BufferChanges) -> None:
        for segment, value in changes:
            self._handle.call(abi.pace_add, segment, value)

    def read_result(self) -> None:
        self.statistics.read_result()
        for place, combiner, copy in self._copied:
            # In async mode the servers add up, and the update brings their sum.
            if combiner.rule == "sum" and self._handle.is_async:
                continue
            if (value := combiner.read(copy)) is not None:
                self._framework.assign(place.find(), value)

    def places(self) -> list[Place]:
        fixed = (place for place in self.fixed if not place.is_large)
        return [*(each.place for each in self.combined), *fixed]

    def tables(self) -> list[tuple[dict[str, Any], str]]:
        """Returns the very dict that holds each buffer, with its key there."""
        places = [*(each.place for each in self.combined), *self.fixed]
        return [(place.table(), place.buffer.attribute) for place in places]

    def unsaved_state(self) -> Stateful | None:
        """Lets the buffers outside the state_dict() travel, since each worker has drawn its own.

        A cache differs from worker to worker, so its first value stands for it.
        """

        def get() -> dict[str, Tensor]:
            found = {
                name: place.find() if self._follows_unsaved else None
                for name, (place, _) in self._unsaved.items()
            }
            return {n: self._unsaved[n][1] if t is None else t for n, t in found.items()}

        def load(values: dict[str, Tensor]) -> None:
            framework = self._framework
            for name in self._unsaved.keys() & values.keys():
                (place, first), value = self._unsaved[name], values[name]
                self._unsaved[name] = place, first if place.is_large else framework.to_host(value)
                if (first.shape, first.dtype) != (value.shape, value.dtype):
                    place.is_cache = place.may_be_cache
                else:
                    place.put(value)

        return Stateful(get, load) if self._unsaved else None

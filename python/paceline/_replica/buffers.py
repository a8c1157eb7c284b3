"""Moves buffers into a slot's contribution, and out of a step's result."""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline._binding import abi, dtypes
from paceline._binding.handle import Handle
from paceline._errors import Refusal
from paceline._frameworks.base import Buffer, Framework, Stateful, Tensor
from paceline._replica.buffer_rules import LOCAL, Combiner, choose_rules, is_combinable

_LARGE_ELEMENTS = 2**20

# These are the segments that a forward pass has changed, with what it adds to them.
BufferChanges = list[tuple[int, bytes]]


class Place:
    """The place of one buffer, whose tensor a forward pass may replace."""

    def __init__(self, framework: Framework, buffer: Buffer) -> None:
        self._framework = framework
        self.buffer = buffer
        tensor = getattr(buffer.owner, buffer.attribute)
        self._form = None if tensor is None else (tensor.shape, tensor.dtype)
        self.may_be_cache = not buffer.is_saved
        self.is_attribute = buffer.attribute in vars(buffer.owner)
        self.is_large = self.is_attribute and math.prod(tensor.shape) > _LARGE_ELEMENTS
        """A plain attribute may hold a whole dataset, which is not worth a copy."""
        self.is_cache = self._is_computed = False

    def find(self) -> Tensor | None:
        """An unsaved buffer whose shape has changed is a cache. It is None from then on."""
        tensor = getattr(self.buffer.owner, self.buffer.attribute, None)
        tensor = tensor if self._framework.is_tensor(tensor) else None
        if tensor is None or (tensor.shape, tensor.dtype) != self._form:
            if not self.may_be_cache:
                raise Refusal(
                    f"the shape or type of the buffer {self.buffer.name} has changed since the "
                    "job was made; run one forward pass before that, or if it is a cache, "
                    "register it as not persistent"
                )
            self.is_cache = True
        if self.may_be_cache and tensor is not None and self._framework.requires_grad(tensor):
            # A forward pass has left a result here, as Paddle's weight_norm does.
            self.is_cache = self._is_computed = True
        return None if self.is_cache else tensor

    def table(self) -> dict[str, Any]:
        owner, key = self.buffer.owner, self.buffer.attribute
        parameters, buffers, _ = self._framework.members(owner)
        own = vars(owner) if self.is_attribute else parameters if key in parameters else buffers
        # A TorchScript module has no dicts.
        return own if isinstance(own, dict) else {key: getattr(owner, key)}

    def find_any(self) -> Tensor | None:
        """Also returns a cache."""
        tensor = self.find()
        if self.is_cache and not self._is_computed:
            tensor = getattr(self.buffer.owner, self.buffer.attribute, None)
            return tensor if self._framework.is_tensor(tensor) else None
        return tensor

    def put(self, value: Tensor) -> None:
        """Leaves a cache alone."""
        framework = self._framework
        if (tensor := self.find()) is None:
            return
        if tensor.is_contiguous() and (not self.is_attribute or framework.owns_memory(tensor)):
            framework.assign(tensor, value)
        elif operator.ne(*framework.bytes_of([tensor, value])):
            # Its elements may share their memory, as after expand(), or lie in a file.
            form = framework.dtype_of(tensor), tuple(tensor.shape), framework.gpu_of(tensor)
            framework.assign(own := framework.empty(*form), value)
            setattr(self.buffer.owner, self.buffer.attribute, own)


class Combined(NamedTuple):
    place: Place
    combiner: Combiner
    copy: Tensor


class Buffers:
    """Keeps a snapshot from the start of the step, since every slot must start from that.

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
                copy = framework.empty(dtype, shape, framework.gpu_of(tensor))
                self.combined.append(Combined(place, combiner, copy))
        self._snapshot: list[bytes] = []

    def snapshot(self) -> None:
        for each in self.combined:
            self._framework.assign(each.copy, each.place.find())
        self._snapshot = self._framework.bytes_of([each.copy for each in self.combined])

    def take_changes(self, has_weight: bool = True) -> BufferChanges:
        """Restores the snapshot, and returns what differed from it."""
        changes = []
        tensors = [each.place.find() for each in self.combined]
        values = self._framework.bytes_of(tensors)
        for (place, combiner, copy), tensor, value, before in zip(
            self.combined, tensors, values, self._snapshot, strict=True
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
        for place, combiner, copy in self.combined:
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

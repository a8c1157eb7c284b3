"""Keeps the state as it was when the step began, for a caller that changes it before the passes.

The library may ask for the state until the passes end, and whoever loads it runs the step from its
top. Settings and the objects in `state` are cheap to keep in every step. Tensors are not, so one is
copied only while it keeps changing.

In a step that changes another, the state is given as the passes found it, with one more part that
has the small objects as they were. Whoever loads that begins the step with those, and takes the
whole state again as its own passes begin.
"""

import math
import operator
from typing import Any

from paceline._frameworks.base import Tensor
from paceline._replica import attributes, copies, tree
from paceline._replica.replica import Replica

PART = "(start of the step)"

# A tensor is still copied for this many steps after its version has moved.
_COPIED_STEPS = 8
# Changes through `.data` show only in the values. Those of all tensors are sampled in ever fewer
# steps. In each, the first bytes are read of those on the host, and a sample of a few others.
_FIRST_BYTES = 64
_SAMPLED_ELEMENTS, _SAMPLED_TENSORS = 256, 8
_LARGE_ELEMENTS = 2**16


def _sample_of_array(array: Any) -> bytes:
    return bytes(array.flat[:: array.size // _SAMPLED_ELEMENTS | 1].tobytes())


class StepStart:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._framework = replica, replica.framework
        self._settings = [self._framework.settings_of(each) for each in replica.optimizers]
        self._weights = list(filter(self._framework.is_readable, replica.weights.values()))
        self._buffer_tables = replica.buffers.tables()
        self._steps = 0
        # By a tensor's place in `_tensors`, the last step in which it is copied.
        self._copied_until: dict[int, float] = {}
        # The script has replaced tensors, so until this step all the state's containers are kept.
        self._all_parts_until = 0
        self._copies_arrays = False
        self._addresses: list[int] = []
        self._views: list[memoryview | bytes] = []
        # A state with PART, from its load until the passes begin.
        self._loaded: dict[str, Any] | None = None
        self.drop()

    def drop(self) -> None:
        self._parts: dict[str, Any] | None = None
        self._old_settings: list[Any] = []
        self._tensors: list[Tensor] = []
        self._held: list[Any] = []
        self._marks: list[int] = []
        self._of_objects: list[Tensor] = []
        self._starts: list[bytes] = []
        self._arrays: list[tuple[Any, bytes]] = []
        self._copies: dict[int, Tensor] = {}
        self._samples: dict[int, Tensor] = {}
        self._spared: set[int] = set()  # The frozen tensors, which `_has_all` does not cover.
        self._has_all = self._is_compared = False
        self._is_whole = True

    def keep(self, copies_all: bool) -> None:
        self.drop()
        self._steps += 1
        replica, framework, found = self._replica, self._framework, []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self._old_settings = copies.mapped([e.get() for e in self._settings], framework, note)
        small = replica.state.values(replica.small_parts)
        self._parts = copies.mapped(small, framework, note, self._keep_array)
        if copies_all:
            self._parts = copies.copied(self._parts, framework, to_host=False)
            frozen = list(filter(framework.is_readable, replica.gradients.frozen()))
            self._parts |= copies.copied(self._large_parts(), framework, True, frozen)
            self._spared = set(map(id, frozen))
        elif self._steps <= self._all_parts_until:
            self._parts |= copies.mapped(self._large_parts(), framework, lambda each: each)
        self._has_all = copies_all
        self._held = self._read_tables()
        self._tensors = [*self._weights, *filter(framework.is_tensor, self._held), *found]
        self._marks, self._of_objects = self._read_marks(), found
        self._starts = self._read_starts()
        due = (n for n, last in self._copied_until.items() if self._steps <= last)
        self._copies = {n: self._tensors[n].detach().clone() for n in due if self._is_dense(n)}
        self._samples = {n: self._sample(n).detach().clone() for n in self._sampled(len(found))}

    @property
    def is_kept(self) -> bool:
        return self._parts is not None

    def _large_parts(self) -> dict[str, Any]:
        state = self._replica.state
        return state.values(state.parts.keys() - self._replica.small_parts)

    def _keep_array(self, array: Any) -> Any:
        """A large one is copied only once the caller has been seen to change one."""
        if self._copies_arrays or array.size <= _LARGE_ELEMENTS:
            return array.copy()
        self._arrays.append((array, _sample_of_array(array)))
        return array

    def _read_tables(self) -> list[Any]:
        """Returns the buffers, and what the optimizers hold for their parameters."""
        held = [table.get(key) for table, key in self._buffer_tables]
        for optimizer in self._replica.optimizers:
            for table in self._framework.state_tables(optimizer):
                held += table.values()
        return held

    def _read_marks(self) -> list[int]:
        """An assignment to `.data` changes a weight's address, and not its version."""
        marks = self._framework.versions_of(self._tensors)
        marks[: len(self._weights)] = map(
            operator.add, marks, [each.data_ptr() for each in self._weights]
        )
        return marks

    def _is_dense(self, number: int) -> bool:
        return number < len(self._tensors) and self._framework.is_readable(self._tensors[number])

    def _samples_all(self) -> bool:
        return self._steps.bit_count() == 1

    def _sampled(self, of_objects: int) -> list[int]:
        """The objects' tensors are the last."""
        everything = range(len(self._tensors))
        if self._samples_all():
            return list(filter(self._is_dense, everything))
        kinds = everything[: len(self._weights)], everything[len(everything) - of_objects :]
        few = (n for each in kinds for n in each[:: 1 + len(each) // _SAMPLED_TENSORS])
        few = (n for n in few if not self._framework.is_on_host(self._tensors[n]))
        return [n for n in few if self._is_dense(n) and self._tensors[n].is_contiguous()]

    def _view_of_start(self, tensor: Tensor | None) -> memoryview | bytes:
        framework = self._framework
        is_plain = framework.is_readable(tensor) and framework.is_on_host(tensor)
        is_flat = tensor is not None and is_plain and tensor.is_contiguous()
        return framework.memory_of(tensor)[:_FIRST_BYTES] if is_flat else b""

    def _read_starts(self) -> list[bytes]:
        """Making a view is slow, so those of the weights last as long as their addresses."""
        if (addresses := [each.data_ptr() for each in self._weights]) != self._addresses:
            self._addresses, self._views = addresses, list(map(self._view_of_start, self._weights))
        return list(map(bytes, (*self._views, *map(self._view_of_start, self._of_objects))))

    def _sample(self, number: int) -> Tensor:
        return self._framework.sample_of(self._tensors[number], _SAMPLED_ELEMENTS)

    def after_load(self, small_parts: dict[str, Any] | None) -> None:
        """Takes the loaded state's PART."""
        self.drop()
        self._loaded = None
        if small_parts is not None:
            values = self._replica.state.values() | {PART: small_parts}
            self._loaded = copies.copied(values, self._framework, to_host=False)
            self._set_parts(small_parts)

    def begin_passes(self) -> None:
        self._compare()
        if (loaded := self._loaded) is not None:
            self._loaded, self._is_whole, self._has_all = None, False, False
            self._set_parts(loaded)

    def _set_parts(self, values: dict[str, Any]) -> None:
        with self._replica.loading():
            for name, part in self._replica.state.parts.items():
                if name in values:
                    part.set(tree.restore_classes(values[name], part.get()))

    def _compare(self) -> None:
        """Finds what the caller has changed, before the passes change any buffer."""
        if self._parts is None or self._is_compared:
            return
        self._is_compared = True
        if (marks := self._read_marks()) != self._marks:
            moved = [n for n, mark in enumerate(marks) if mark != self._marks[n]]
            self._note_changes(moved, self._steps + _COPIED_STEPS)
            # Their values say nothing more.
            for number in moved:
                self._samples.pop(number, None)
        if any(_sample_of_array(array) != sample for array, sample in self._arrays):
            self._is_whole, self._copies_arrays = False, True
        held = self._read_tables()
        if len(held) != len(self._held) or any(map(operator.is_not, held, self._held)):
            self._is_whole &= self._steps <= self._all_parts_until
            self._all_parts_until = self._steps + _COPIED_STEPS
        if self._samples_all():
            self._compare_samples()

    def _compare_samples(self) -> None:
        samples, self._samples, read = self._samples, {}, self._framework.bytes_of
        now = read([self._sample(number) for number in samples])
        values = zip(samples, read(list(samples.values())), now, strict=True)
        changed = [number for number, old, new in values if old != new]
        self._note_changes(changed, math.inf)

    def _compare_starts(self) -> None:
        total, objects = len(self._tensors), len(self._of_objects)
        numbers = (*range(len(self._weights)), *range(total - objects, total))
        values = zip(numbers, self._starts, self._read_starts(), strict=True)
        changed = [number for number, old, new in values if old != new]
        self._note_changes(changed, self._steps + _COPIED_STEPS)

    def _note_changes(self, numbers: list[int], until: float) -> None:
        self._is_whole &= all(number in self._copies for number in numbers)
        self._has_all &= self._spared.isdisjoint(id(self._tensors[n]) for n in numbers)
        for number in numbers:
            self._copied_until[number] = max(until, self._copied_until.get(number, 0))

    def values(self, instead: dict[str, Any]) -> dict[str, Any]:
        """Returns the parts that stand for the present ones in a save, over those in `instead`."""
        state = self._replica.state
        if self._loaded is not None or self._parts is None:
            return self._loaded or instead
        self._compare()
        self._compare_samples()
        self._compare_starts()
        if not (self._is_whole or self._has_all):
            small = self._replica.small_parts - {"scheduler"}
            then = {name: value for name, value in self._parts.items() if name in small}
            return instead | {attributes.PART: self._replica.attributes.current(), PART: then}
        now = [each.get() for each in self._settings]
        self._set_settings(self._old_settings)
        try:
            values = state.values(state.parts.keys() - self._parts.keys() - instead.keys())
        finally:
            self._set_settings(now)
        pairs = [(self._tensors[number], copy) for number, copy in self._copies.items()]
        result: dict[str, Any] = copies.substituted(
            values | instead | self._parts, self._framework, pairs
        )
        return result

    def _set_settings(self, values: list[Any]) -> None:
        for settings, value in zip(self._settings, values, strict=True):
            settings.set(value)

    def restore(self) -> None:
        """Undoes the caller's changes, in a step that comes again."""
        if self._parts is None:
            return
        if PART in (values := self.values({})):
            self.after_load(values[PART])
            return
        for number, old in self._copies.items():
            self._framework.assign(self._tensors[number], old)
        self._set_settings(self._old_settings)
        self._set_parts(self._parts)

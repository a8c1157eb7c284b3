"""Finds a module that changes as the job trains, but that the job was not given.

That is mostly a teacher or an average of the weights. No checkpoint or joiner would have it.
"""

import gc
import sys
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from paceline._errors import Refusal
from paceline._frameworks.base import Buffer, Framework, Model, Optimizer, Tensor
from paceline._frameworks.hooks import weak_hook
from paceline._guards.members import holds
from paceline._replica.replica import Replica
from paceline._script import source

_SAMPLED_ELEMENTS = 256
# A search may read the whole heap, so each comes this many times later than the last.
_SEARCH_FACTOR = 16
_LONGEST_GAP = 128
# A module that no pass calls is taken for an average if it changes in so many steps in a row.
_STEPS_IN_A_ROW = 4
# After a change, the passes of so many steps show whether they call the module.
_HOOKED_STEPS = 8

_Sample = list[tuple[object, int]]


@dataclass
class _Outsider:
    parameters: _Sample = field(default_factory=list)
    buffers: _Sample = field(default_factory=list)
    is_scratch: bool = False  # The passes set its parameters, as for a copy that they adapt.
    changed_at: int = -2
    in_a_row: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.in_a_row > 0 and not self.is_scratch


def _has_changed(before: _Sample, now: _Sample) -> bool:
    """A cache changes its values only together with its shape."""
    return any(a[0] == b[0] and a[1] != b[1] for a, b in zip(before, now, strict=False))


def _subclasses(base: type) -> list[type]:
    return [base, *(each for child in type.__subclasses__(base) for each in _subclasses(child))]


def _refusal(module: Model, framework: Framework, how: str) -> Refusal:
    scopes = (s for frame in source.frames() for s in (source.locals_of(frame), frame.f_globals))
    tops = ((n, v) for scope in scopes for n, v in scope.items() if framework.is_module(v))
    found = (name for name, top in tops if any(each is module for each in framework.modules(top)))
    what = next((f"the module {name}" for name in found), f"a {type(module).__name__}")
    return Refusal(
        f"the script changes {what} {how}, but the job was not given that "
        "module, so it would start again in a restarted worker; make it before the job, change it "
        'alike on every worker, and pass the model that it is a part of as state={"name": module}'
    )


class Outsiders:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._framework = replica, replica.framework
        self._outsiders: weakref.WeakKeyDictionary[Model, _Outsider] = weakref.WeakKeyDictionary()
        self._steps = self._next_search = self._next_reading = self._hooked_until = 0
        self._in_passes = self._is_reading = False
        self._used: Model | None = None
        self._hooks: list[Any] = []
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._saved: set[int] | None = None
        self._modules: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()
        self._counts: list[int] = []

    def begin_loop(self) -> None:
        """What the script does between two loops, a restarted worker does too."""
        self._outsiders.clear()
        self._steps = self._next_search = self._next_reading = self._hooked_until = 0

    def begin_passes(self) -> None:
        if self._steps == self._next_search:
            self._next_search = max(1, self._steps) * _SEARCH_FACTOR
            self._search()
        self._is_reading = bool(self._outsiders) and self._steps >= self._next_reading
        if self._is_reading:
            gap = min(self._steps // 16, _LONGEST_GAP), min(3 * self._steps, len(self._outsiders))
            self._next_reading = self._steps + 1 + max(gap)
            self._read()
        self._in_passes = True
        if self._steps < self._hooked_until:
            changed = (module for module, each in self._outsiders.items() if each.is_suspect)
            self._hooks = [m.register_forward_pre_hook(weak_hook(self._on_call)) for m in changed]

    def end_passes(self) -> None:
        if self._is_reading:
            self._read()
        self.leave()
        self._steps += 1
        used, self._used = self._used, None
        if used is not None and not self._outsiders.get(used, _Outsider()).is_scratch:
            raise _refusal(used, self._framework, "that the inner loop uses")

    def leave(self) -> None:
        """A hook would keep the script from pickling its module."""
        self._in_passes = False
        while self._hooks:
            self._hooks.pop().remove()

    def on_step(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def _on_call(self, module: Model, *_: object) -> None:
        self._used = module

    def _count(self, classes: list[type]) -> list[int]:
        return [len(self._modules), *map(sys.getrefcount, classes)]

    def _all_modules(self) -> list[Model]:
        """An object refers to its class, so a new module shows in the counts of references."""
        classes = _subclasses(self._framework.module_class)
        if self._count(classes) != self._counts:
            kinds = set(map(id, classes))
            self._modules.update({id(e): e for e in gc.get_objects() if id(type(e)) in kinds})
            self._counts = self._count(classes)
        return list(self._modules.values())

    def _search(self) -> None:
        own = {id(module) for _, module in self._replica.named_modules()}
        for module in self._all_modules():
            if (
                id(module) not in own
                and isinstance(module, Hashable)
                and any(self._tensors_of(module))
            ):
                self._outsiders.setdefault(module, _Outsider())

    def _tensors_of(self, module: Model) -> tuple[list[Tensor], list[Tensor]]:
        """Leaves out a BatchNorm's statistics, which move only while they are not used."""
        framework = self._framework
        if not isinstance(vars(module).get("_parameters"), dict):
            return [], []
        parameters, buffers, _ = framework.members(module)

        def readable(tensors: dict[str, Any]) -> list[Tensor]:
            return [
                tensor
                for key, tensor in tensors.items()
                if framework.is_readable(tensor)
                and framework.rule_for(Buffer(key, module, key, True)) is None
            ]

        return readable(parameters), readable(buffers)

    def _sample(self, tensors: list[Tensor]) -> _Sample:
        samples = [self._framework.sample_of(each, _SAMPLED_ELEMENTS) for each in tensors]
        values = map(hash, self._framework.bytes_of(samples))
        return [((t.dtype, tuple(t.shape)), v) for t, v in zip(tensors, values, strict=True)]

    def _read(self) -> None:
        self._saved = None
        for module, outsider in list(self._outsiders.items()):
            parameters, buffers = map(self._sample, self._tensors_of(module))
            has_moved = _has_changed(outsider.parameters, parameters)
            outsider.is_scratch |= has_moved and self._in_passes
            has_moved = has_moved or _has_changed(outsider.buffers, buffers)
            outsider.parameters, outsider.buffers = parameters, buffers
            if has_moved and not outsider.is_scratch:
                self._note_change(module, outsider)

    def _note_change(self, module: Model, outsider: _Outsider) -> None:
        if outsider.in_a_row == 0 and self._is_saved(module):
            del self._outsiders[module]
            return
        if outsider.changed_at != self._steps:
            outsider.in_a_row = outsider.in_a_row * (outsider.changed_at + 1 == self._steps) + 1
        outsider.changed_at, self._next_reading = self._steps, self._steps + 1
        # Async mode has no state= to keep an average in.
        is_average = outsider.in_a_row >= _STEPS_IN_A_ROW and not self._replica.handle.is_async
        if is_average and not self._is_trained(module):
            raise _refusal(module, self._framework, "in every step")
        self._hooked_until = self._steps + _HOOKED_STEPS
        if self._in_passes:
            self._used = module

    def _is_trained(self, module: Model) -> bool:
        """A model that is trained beside the job, as to compare the two, is the script's affair."""
        framework, (parameters, _) = self._framework, self._tensors_of(module)
        optimized = {
            id(tensor) for each in self._optimizers for tensor in framework.optimized(each)
        }
        return any(id(p) in optimized or framework.gradient_of(p) is not None for p in parameters)

    def _is_saved(self, module: Model) -> bool:
        """An object in `state` may hold it, or it may share its tensors with the model."""
        replica = self._replica
        if holds(replica.owners, module):
            return True
        if self._saved is None:
            self._saved = replica.saved_addresses()
        saved = self._saved
        return all(t.data_ptr() in saved for tensors in self._tensors_of(module) for t in tensors)

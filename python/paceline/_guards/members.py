"""Finds parameters, buffers, optimizers and schedulers that the job was not given.

No checkpoint or joiner would have their state, and no sum their gradients.
"""

import gc
import itertools
import operator
import re
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from paceline._errors import Refusal
from paceline._frameworks.base import Optimizer
from paceline._frameworks.hooks import weak_hook
from paceline._process.environment import is_supervised
from paceline._replica.replica import Replica

_DEEPEST = 4
_MEMBERS_FOR_A_STEP, _LONGEST_GAP = 32, 16
# Each search for schedulers reads the whole heap, so after this many they come ever more rarely.
_PROMPT_SEARCHES = 16
# A scheduler that a script has written itself has only its name to go by.
_SCHEDULER_NAME = re.compile("Schedul|Noam|Warm[Uu]p|LR$")


def holds(owners: Iterable[Any], wanted: Any, depth: int = _DEEPEST) -> bool:
    """Tells whether a wrapper, such as Lookahead or SequentialLR, has the object inside it."""
    for owner in owners:
        attributes = getattr(owner, "__dict__", None)
        if owner is wanted:
            return True
        inner = attributes.values() if isinstance(attributes, dict) else owner
        is_open = isinstance(attributes, dict) or isinstance(owner, list | tuple)
        if depth > 0 and is_open and holds(inner, wanted, depth - 1):
            return True
    return False


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Members:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._framework = replica, replica.framework
        self._saved_objects = [o for o in replica.owners if not replica.framework.is_module(o)]
        self._names = self._named_members()
        self._optimized = self._optimizers_members()
        self._index_modules()
        self._reference_counts: set[tuple[int, ...]] = set()
        self._checks = self._steps = 0
        self._gap = min(1 + len(self._last_contents) // _MEMBERS_FOR_A_STEP, _LONGEST_GAP)
        # A `break` cannot raise, and a script that runs alone has no broker to tell instead.
        self._gap = self._gap if is_supervised() else 1
        self._is_behind = False
        # Each optimizer that the job was not given, with whether batch.backward() has reached it.
        self._others: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self.in_batch_backward = False

    def check_if_due(self) -> None:
        """Reading a large model takes time, and any finding is fatal. So it is enough to look now
        and then, and before anything is saved."""
        self._steps += 1
        self._is_behind = True
        if self._steps <= _LONGEST_GAP or self._steps % self._gap == 0:
            self.check()

    def check_if_behind(self) -> None:
        if self._is_behind:
            self.check()

    def check(self) -> None:
        self._is_behind = False
        if not _are_same(self._contents(), self._last_contents):
            self._check_model()
        if not _are_same(self._optimizers_members(), self._optimized):
            raise Refusal(
                "the optimizer's parameters or scheduler have changed since the job was made, and "
                "no checkpoint or joiner would follow; give it all of them from the start, and "
                "freeze those that are to be trained later"
            )
        if self._framework.has_outer_schedulers:
            self._check_schedulers()

    def _index_modules(self) -> None:
        """Walking a model takes too long for every step, but reading these dicts does not."""
        members = [self._framework.members(each) for _, each in self._replica.named_modules()]
        self._objects = [each.values() for own, _, inner in members for each in (own, inner)]
        self._buffers = [buffers.values() for _, buffers, _ in members]
        self._last_contents = self._contents()

    def _contents(self) -> list[Any]:
        """A forward pass may replace a buffer, so only its class counts, which may be None's."""
        chain = itertools.chain.from_iterable
        return [*chain(self._objects), *map(type, chain(self._buffers))]

    def _named_members(self) -> dict[str, Any]:
        saved = (each.name for each in self._replica.find_buffers() if each.is_saved)
        return dict.fromkeys(saved) | dict(self._replica.named_parameters())

    def _check_model(self) -> None:
        now, first = self._named_members(), self._names
        for name in (*now, *first):
            if name not in now or name not in first or now[name] is not first[name]:
                what = "added" if name not in first else "replaced" if name in now else "removed"
                raise Refusal(
                    f"{name} has been {what} since the job was made, and no checkpoint or joiner "
                    "would follow; give the model its final parameters and buffers before that, "
                    "and freeze those that are to be trained later"
                )
        self._index_modules()

    def _optimizers_members(self) -> list[Any]:
        framework, optimizers = self._framework, self._replica.optimizers
        parameters = itertools.chain.from_iterable(map(framework.optimized, optimizers))
        return [*parameters, *map(framework.inner_scheduler, optimizers)]

    def _check_schedulers(self) -> None:
        """A scheduler refers to its optimizer, so only a new count of references needs a search."""
        optimizers, seen = self._replica.optimizers, self._reference_counts
        counts = tuple(map(sys.getrefcount, optimizers))
        self._checks += 1
        if counts in seen or (len(seen) >= _PROMPT_SEARCHES and self._checks.bit_count() > 1):
            return
        seen.add(counts)
        if self._unknown_class() is None:
            return
        # It may be one that the script has dropped, as after a search for the best rate.
        gc.collect()
        if found := self._unknown_class():
            raise Refusal(
                f"the job was not given the optimizer's {found}, so that would start again in a "
                "restarted worker; make it first, and pass it as `scheduler`, or if it wraps the "
                "optimizer, in its place"
            )

    def _schedulers_and_wrappers(self) -> Iterator[Any]:
        referrers = gc.get_referrers(*self._replica.optimizers)
        # An object may keep its attributes in a dict, which is then the one that refers.
        dicts = [each for each in referrers if type(each) is dict]
        for found in (*referrers, *gc.get_referrers(*dicts)):
            kind = type(found)
            if (
                hasattr(kind, "step")
                and not self._is_trainer(found)
                and (
                    self._framework.is_optimizer(found)
                    or _SCHEDULER_NAME.search(kind.__name__)
                    or "last_epoch" in getattr(found, "__dict__", {})
                )
            ):
                yield found

    def _is_trainer(self, found: Any) -> bool:
        attributes = getattr(found, "__dict__", {}).values()
        return any(map(self._framework.is_module, (found, *attributes)))

    def _unknown_class(self) -> str | None:
        unknown = (e for e in self._schedulers_and_wrappers() if not holds(self._saved_objects, e))
        return next((type(each).__name__ for each in unknown), None)

    def check_caller_of_update(self) -> None:
        """A scaler refers to no optimizer, but it is the one that calls the optimizer's step()."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            owner = frame.f_locals.get("self") if "scaler" in frame.f_code.co_filename else None
            if self._framework.is_enabled_scaler(owner) and not holds(self._saved_objects, owner):
                raise Refusal(
                    "the job was not given the script's scaler, so a restarted worker would scale "
                    "differently; pass it as `scaler`, and give batch.backward() the unscaled loss"
                )

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Another optimizer may work on tensors of its own, as on an adversarial input."""
        replica, framework = self._replica, self._framework
        if any(optimizer is each for each in replica.optimizers):
            return
        if optimizer not in self._others:
            self._others[optimizer] = False
            trained = {id(each.tensor) for each in replica.gradients.parameters}
            is_saved = holds(self._saved_objects, optimizer)
            for parameter in framework.optimized(optimizer):
                if id(parameter) not in trained:
                    hook = weak_hook(self._on_other_backward, weakref.ref(optimizer))
                    framework.on_backward(parameter, hook)
                elif not is_saved:
                    self._others[optimizer] = True
        if self._others[optimizer]:
            raise Refusal(
                f"the job was not given this {type(optimizer).__name__}, so workers would not "
                "share its state or gradients; make every optimizer before the job, and give a list"
            )

    def _on_other_backward(self, reference: "weakref.ref[Optimizer]") -> None:
        if self.in_batch_backward and (optimizer := reference()) is not None:
            self._others[optimizer] = True

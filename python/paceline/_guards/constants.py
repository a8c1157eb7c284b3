"""Finds workers or starts that train with different constants, such as unseeded random features.

These are the values outside the job's state that reach the loss. Each worker adds the sums of their
projections, and the negatives, to a segment that takes the maximum, and the state keeps the sums
for later starts. A constant also goes into the job's description, which refuses sooner and names
it, unless a job.map() has closed that or the first pass may yet show it to be a hook's result.
"""

import ctypes
import dis
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paceline._binding import abi
from paceline._binding.abi import Role, Topic
from paceline._engine.engine import Engine
from paceline._engine.map import run_map
from paceline._errors import Refusal
from paceline._frameworks.base import Stateful
from paceline._guards.projection import MOST_PARTS, address_of, parts_of, project
from paceline._script.scope import Scope, Variable

PART = "(constants)"
# Machines that round differently stay within the tolerance.
_SCALE, _TOLERANCE, _DIGEST_SCALE = 1e6, 2000, 500
_NAMES_SHOWN, _MOST_DESCRIBED = 6, 64


class _Constant(NamedTuple):
    name: str
    read: Callable[[], Any]
    parts: list[Any]
    """Those that are not in the state."""
    projection: float
    may_be_filled: bool


class _Sums(NamedTuple):
    fixed: int = 0
    of_schedule: int = 0  # These constants may change with the job's length.


# The sums, their negatives, and 1 from a worker that has entered a second loop.
_Values = ctypes.c_int64 * 5


def _may_be_filled(variable: Variable, value: Any) -> bool:
    """A hook can put its result into a container, or into an attribute of its own object."""
    if isinstance(value, list | dict):
        return True
    if variable.label.isidentifier():
        return False
    kinds = type(variable.holder).__mro__
    methods = (m for kind in kinds for name, m in vars(kind).items() if name != "__init__")
    codes = (each.__code__ for each in methods if inspect.isfunction(each))
    stores = (e for code in codes for e in dis.get_instructions(code) if e.opname == "STORE_ATTR")
    return isinstance(variable.holder, list | dict) or any(e.argval == variable.key for e in stores)


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


def _has_graph(constant: _Constant) -> bool:
    return any(getattr(each, "grad_fn", None) for each in constant.parts)


def _differ(ones: Any, others: Any) -> bool:
    return any(abs(one - other) > _TOLERANCE for one, other in zip(ones, others, strict=False))


class Constants:
    def __init__(self, engine: Engine) -> None:
        replica = engine.replica
        self._engine, self._replica, self._handle = engine, replica, replica.handle
        self._segment = replica.handle.add_segment(PART, Role.MAXIMUM, "int64", (len(_Values()),))
        self._steps = replica.handle.length
        self._names: list[str] = []
        self._unsummed: list[_Constant] = []
        self._sums = _Sums()
        self._described: set[str] = set()
        self._loops = 0
        self._is_due = self._accepts_changes = False
        # The last step's sums, and then the job's length.
        self._saved: list[int] = []
        if not replica.handle.is_async:
            replica.state.parts[PART] = Stateful(lambda: self._saved, self._load)

    def _load(self, saved: list[int]) -> None:
        self._saved = saved

    def take(self, of_script: dict[Variable, Any]) -> None:
        self._loops += 1
        self._unsummed = sorted(self._find(of_script), key=lambda each: each.name)
        self._names = sorted({each.name for each in self._unsummed})
        is_async = self._handle.is_async
        if is_async:
            self._unsummed = [each for each in self._unsummed if not _has_graph(each)]
        # Two objects may have an attribute of one name.
        for name, group in itertools.groupby(self._unsummed, lambda each: each.name):
            alike = list(group)
            # No step of an async job has two workers, so there this is the best chance.
            is_fixed = is_async or not any(e.may_be_filled or _has_graph(e) for e in alike)
            if is_fixed and not self._handle.has_started and len(self._described) < _MOST_DESCRIBED:
                self._describe(name, alike)
        if is_async and self._unsummed and self._handle.has_started and self._loops == 1:
            self._sum_up()
            if _differ(self._sums, run_map(self._engine, lambda _: list(self._sums), 1, 0)[0]):
                raise self._refusal("the workers differ")

    def _find(self, of_script: dict[Variable, Any]) -> Iterator[_Constant]:
        """A module's list or dict of tensors is not in the state either."""
        replica, framework = self._replica, self._replica.framework
        fills = replica.attributes.may_fill_containers()
        found = [(n, _giving(v), fills) for n, v in replica.attributes.containers().items()]
        for each, value in of_script.items():
            read = _giving(value) if isinstance(each.holder, Scope) else each.read
            found.append((each.label, read, _may_be_filled(each, value)))
        parts = [list(parts_of(read(), framework)) for _, read, _ in found]
        saved = replica.saved_addresses() if any(parts) else set()
        for (name, read, may_be_filled), own in zip(found, parts, strict=True):
            if unsaved := [each for each in own if address_of(each) not in saved][:MOST_PARTS]:
                yield _Constant(name, read, unsaved, self._project(unsaved), may_be_filled)

    def _is_of_schedule(self, parts: list[Any]) -> bool:
        """A number may follow from the job's length, as may a table for its steps or epochs."""
        shape = tuple(getattr(parts[0], "shape", ()))
        if len(shape) != 1:
            return not shape
        return bool(shape[0] == self._steps + 1 or self._steps % max(shape[0], 1) == 0)

    def _project(self, parts: list[Any]) -> float:
        return sum(project(each, self._replica.framework) for each in parts)

    def _describe(self, name: str, alike: list[_Constant]) -> None:
        self._described.add(name)
        what = f"`{name}`, which is outside the state (seed it if it is random),"
        if len(alike) == 1 and isinstance(number := alike[0].parts[0], float):
            # More digits might differ between machines.
            text = f"{round(number, 6) + 0.0:.3g}"
        else:
            digest = round(sum(each.projection for each in alike) * _DIGEST_SCALE)
            what, text = f"a digest of {what}", str(digest)
        is_of_schedule = any(self._is_of_schedule(each.parts) for each in alike)
        self._handle.describe(Topic.SCHEDULE if is_of_schedule else Topic.SETTING, what, text)

    def _is_as_it_was(self, constant: _Constant) -> bool:
        now = set(map(id, parts_of(constant.read(), self._replica.framework)))
        is_there = now.issuperset(map(id, constant.parts))
        return is_there and self._project(constant.parts) == constant.projection

    def _sum_up(self) -> None:
        """One that the first pass has filled holds results, and no constants."""
        sums = [0.0, 0.0]
        for each in filter(self._is_as_it_was, self._unsummed):
            sums[self._is_of_schedule(each.parts)] += each.projection
        self._sums = _Sums(*(round(_SCALE * each) for each in sums))
        self._unsummed = []

    def _compare_with_state(self) -> None:
        """A script's later loops may well have other constants than its first."""
        if self._saved and self._loops == 1 and not self._accepts_changes:
            *sums, steps = self._saved
            if _differ(self._sums, sums if steps == self._steps else sums[:1]):
                raise self._refusal(
                    "this worker differs from those of the job's earlier steps",
                    ", and start a new job with another --dir. To go on with the other value, give "
                    "--accept-changes",
                )

    def _refusal(self, who: str, advice: str = "") -> Refusal:
        return Refusal(
            f"{who} in a value that the loss depends on and that is not in the job's state, among "
            f"{', '.join(self._names[:_NAMES_SHOWN])}; seed the generator before making it, or "
            f"make it a buffer or a submodule of the model{advice}"
        )

    def begin_passes(self, accepts_changes: bool) -> None:
        self._is_due, self._accepts_changes = bool(self._names), accepts_changes
        self._is_due &= not self._handle.is_async

    def end_pass(self) -> None:
        if not self._is_due:
            return
        self._is_due = False
        if self._unsummed:
            self._sum_up()
            self._compare_with_state()
        values = _Values(*self._sums, *(-each for each in self._sums), self._loops > 1)
        self._handle.call(abi.pace_add, self._segment, values)

    def check(self) -> None:
        """Every worker reads the result, whatever its own loop has, so that the states agree."""
        if self._handle.is_async:
            return
        values, touched = _Values(), ctypes.c_bool()
        self._handle.call(abi.pace_read, self._segment, values, touched)
        if not touched:
            return
        if self._names and _differ(values[:2], [-each for each in values[2:4]]):
            raise self._refusal("the workers differ")
        self._saved = [] if values[4] else [*values[:2], self._steps]

"""Finds workers or starts that train with different constants, such as unseeded random features.

These are the values outside the job's state that reach the loss. A projection of each goes into
the job's description. Some may prove to be results of the first pass, as a hook's are, and after a
job.map() the description is closed. Of those, each worker adds the sums of the projections, and
their negatives, to a segment that takes the maximum. The state keeps the sums for later starts.
"""

import ctypes
import dis
import inspect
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


class _Candidate(NamedTuple):
    value: Any
    parts: list[Any]
    unsaved: list[Any]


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


def _differ(ones: Any, others: Any) -> bool:
    return any(abs(one - other) > _TOLERANCE for one, other in zip(ones, others, strict=False))


class Constants:
    def __init__(self, engine: Engine) -> None:
        replica = engine.replica
        self._engine, self._replica, self._handle = engine, replica, replica.handle
        self._segment = replica.handle.add_segment(PART, Role.MAXIMUM, "int64", (len(_Values()),))
        self._steps = int(replica.handle.query(abi.pace_job_total_steps))
        self._names: list[str] = []
        self._candidates: dict[str, _Candidate] = {}
        self._sums = _Sums()
        self._described: set[str] = set()
        self._of_script: dict[str, Variable] = {}
        self._loops = 0
        self._is_due = self._accepts_changes = False
        # The last step's sums, and then the job's length.
        self._saved: list[int] = []
        if not replica.handle.is_async:
            replica.state.parts[PART] = Stateful(lambda: self._saved, self._load)

    def _load(self, saved: list[int]) -> None:
        self._saved = saved

    def take(self, of_script: dict[Variable, Any]) -> None:
        """A module's list or dict of tensors is not in the state either."""
        replica, self._candidates = self._replica, {}
        self._loops += 1
        values = replica.attributes.containers()
        fixed = set() if replica.attributes.may_fill_containers() else set(values)
        fixed |= {
            each.label for each, value in of_script.items() if not _may_be_filled(each, value)
        }
        values |= {each.label: value for each, value in of_script.items()}
        found = {name: list(parts_of(value, replica.framework)) for name, value in values.items()}
        saved = replica.saved_addresses() if any(found.values()) else set()
        for name, parts in sorted(found.items()):
            unsaved = [each for each in parts if address_of(each) not in saved][:MOST_PARTS]
            is_result = any(getattr(each, "grad_fn", None) for each in unsaved)
            if not unsaved or name in self._described or (is_result and self._handle.is_async):
                continue
            is_open = not self._handle.has_started and len(self._described) < _MOST_DESCRIBED
            # No step of an async job has two workers, so there this is the only chance.
            if is_open and not is_result and (name in fixed or self._handle.is_async):
                self._describe(name, unsaved)
            else:
                self._candidates[name] = _Candidate(values[name], parts, unsaved)
        self._of_script = {each.label: each for each in of_script if each.label in self._candidates}
        self._names = list(self._candidates)
        if self._handle.is_async and self._names:
            self._compare_in_map()

    def _is_of_schedule(self, parts: list[Any]) -> bool:
        """A number may follow from the job's length, as may a table for its steps or epochs."""
        shape = tuple(getattr(parts[0], "shape", ()))
        if len(shape) != 1:
            return not shape
        return bool(shape[0] == self._steps + 1 or self._steps % max(shape[0], 1) == 0)

    def _project(self, parts: list[Any]) -> float:
        return sum(project(each, self._replica.framework) for each in parts)

    def _describe(self, name: str, parts: list[Any]) -> None:
        self._described.add(name)
        what = f"`{name}`, which is outside the state (seed it if it is random),"
        if isinstance(parts[0], float):
            text = f"{parts[0]:.6g}"
        else:
            what, text = f"a digest of {what}", str(round(self._project(parts) * _DIGEST_SCALE))
        topic = Topic.SCHEDULE if self._is_of_schedule(parts) else Topic.SETTING
        self._handle.describe(topic, what, text)

    def _is_as_it_was(self, name: str, candidate: _Candidate) -> bool:
        variable = self._of_script.get(name)
        is_held = variable is not None and not isinstance(variable.holder, Scope)
        now = variable.read() if variable is not None and is_held else candidate.value
        parts = parts_of(now, self._replica.framework)
        return list(map(id, parts)) == list(map(id, candidate.parts))

    def _sum_candidates(self) -> None:
        """One that the first pass has filled holds results, and no constants."""
        sums = [0.0, 0.0]
        for name, each in self._candidates.items():
            if self._is_as_it_was(name, each):
                sums[self._is_of_schedule(each.unsaved)] += self._project(each.unsaved)
        self._sums = _Sums(*(round(_SCALE * each) for each in sums))
        self._candidates = {}

    def _compare_in_map(self) -> None:
        self._sum_candidates()
        if _differ(self._sums, run_map(self._engine, lambda _: list(self._sums), 1, 0)[0]):
            raise self._refusal("the workers differ")
        self._names = []

    def _compare_with_state(self) -> None:
        """A script's later loops may well have other constants than its first."""
        if self._saved and self._loops == 1 and not self._accepts_changes:
            *sums, steps = self._saved
            if _differ(self._sums, sums if steps == self._steps else sums[:1]):
                raise self._refusal(
                    "this worker differs from those of the job's earlier steps",
                    ". To go on with another value, give --accept-changes",
                )

    def _refusal(self, who: str, advice: str = "") -> Refusal:
        return Refusal(
            f"{who} in a value that the loss depends on and that is not in the job's state, among "
            f"{', '.join(self._names[:_NAMES_SHOWN])}; seed the generator before making it, or "
            f"make it a buffer or a submodule of the model{advice}"
        )

    def begin_passes(self, accepts_changes: bool) -> None:
        self._is_due, self._accepts_changes = bool(self._names), accepts_changes

    def end_pass(self) -> None:
        if not self._is_due:
            return
        self._is_due = False
        if self._candidates:
            self._sum_candidates()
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

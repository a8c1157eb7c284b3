"""Finds a variable of the script that carries a value from turn to turn into the training.

A counter such as `global_step` would start again in a restarted worker, and a hidden state would
pass between micro-batches that no plain loop has next to each other. The source names the suspects,
and one is refused once its value is seen to change.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from paceline._data.epochs import EPOCH_NAMES, wrapped_in
from paceline._data.generators import own_generators
from paceline._errors import Refusal
from paceline._frameworks.base import Stateful
from paceline._guards.members import holds
from paceline._replica.replica import Replica
from paceline._script import source
from paceline._script.dataflow import SEEDS, Flow, Roles, Source, StepObject, value_before
from paceline._script.scope import GENERATOR_STATE, Scope, Variable, bound

PART = "(changed variables)"
# A load that uses one of these may restore any attribute.
_GENERIC = {"__dict__", "vars", "setattr", "super"}


def _tell_members(replica: Replica) -> Callable[[Any], bool]:
    modules = [*replica.modules, *(module for _, module in replica.named_modules())]
    own = set(
        map(id, (*replica.optimizers, *replica.schedulers, *modules, *replica.weights.values()))
    )

    def is_member(value: Any) -> bool:
        """A compile wrapper stands for its module, and a load may replace a parameter group."""
        groups = (group for o in replica.optimizers for group in getattr(o, "param_groups", ()))
        is_module = replica.framework.is_module(value) and id(bound(value, "_orig_mod")) in own
        return id(value) in own or is_module or any(value is each for each in groups)

    return is_member


class Variables:
    def __init__(self, replica: Replica, of_data: list[object]) -> None:
        self._replica, self._of_data = replica, of_data
        self._is_of_job = _tell_members(replica)
        # Each comes with whether it passes between micro-batches.
        self._suspects: dict[Variable, bool] = {}
        self._first: dict[Variable, object] = {}
        # A start may end between a change and the next pass, so the state has the suspects that
        # have left their initial values.
        self._initial: dict[str, object] = {}
        self._changed: list[str] = []
        self._lost: list[str] = []
        replica.state.parts[PART] = Stateful(lambda: self._changed, self._load)
        self._is_async = replica.handle.is_async
        self.generators_to_seed: dict[str, Any] = {}
        self.writes_data = False
        """The source has a change through `.data` that might stay on this worker."""

    def _load(self, changed: list[str]) -> None:
        self._changed = self._lost = changed

    def read_loop(self) -> dict[Variable, Any]:
        """Call it while the loop asks for its first step. Returns the script's constants that reach
        the training."""
        self._suspects, self._first = {}, {}
        if (running := source.running_loop()) is None:
            self._find_generators({}, set())
            return {}
        loop, frame = running
        *counters, step = loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target]
        known = source.locals_of(frame) | {getattr(step, "id", ""): StepObject()}
        scope = Scope(frame.f_code, frame.f_globals, known)
        roles = Roles(self._is_of_job, self._is_of_data, self._is_generator)
        of_model, carried_by_model = self._follow_model(roles)
        of_data = frozenset(e for each in self._loading() for e in Flow(roles).follow_call(each))
        flow = Flow(roles._replace(read_in_forward=of_model, read_in_loading=of_data))
        is_counted = ast.unparse(loop.iter).startswith("enumerate(")
        names = [each for each in counters if is_counted and isinstance(each, ast.Name)]
        counts = [ast.AugAssign(each, ast.Add(), ast.Constant(1)) for each in names]
        flow.follow([*counts, *loop.body], scope)
        flow.between_passes |= carried_by_model - flow.assignments.keys()
        self.writes_data |= flow.writes_data if self._is_async else flow.writes_data_in_passes
        self._find_generators(
            frame.f_globals | known, {v.holder_id for v, seeds in flow.assignments.items() if seeds}
        )
        seeded = set(map(id, self.generators_to_seed.values()))
        for variable in sorted(flow.carried() | flow.between_passes, key=lambda each: each.label):
            if variable.holder_id not in seeded and not self._is_saved(variable):
                self._suspects[variable] = variable in flow.between_passes
                self._initial.setdefault(variable.label, self._content(variable.read()))
        scope.values = known
        read = {each.variable for each in flow.reaching | of_model if not each.is_condition}
        own = {each.key for each in flow.assignments if each.holder is scope}
        # A function inside the loop's own has that one's variables in its closure.
        read -= {e for e in read if isinstance(e.holder, Scope) and e.key in own}
        read -= flow.assignments.keys()
        constants = {each: value_before(each) for each in read if not self._is_saved(each)}
        scope.values = {}
        return constants

    def _follow_model(self, roles: Roles) -> tuple[frozenset[Source], set[Variable]]:
        """Returns what the forward passes read from outside, and what they carry there."""
        read: set[Source] = set()
        carried: set[Variable] = set()
        for module in {type(each): each for _, each in self._replica.named_modules()}.values():
            flow = Flow(roles._replace(is_of_job=lambda _: False))
            sources = flow.follow_call(bound(module, "forward"))
            read |= {each for each in sources if each.variable not in flow.assignments}
            carried |= {each.variable for each in sources} & flow.histories
            self.writes_data |= flow.writes_data
        return frozenset(read), {each for each in carried if each.key != GENERATOR_STATE}

    def _loading(self) -> Iterator[Any]:
        for each in (inner for data in self._of_data for inner in wrapped_in(data)):
            yield bound(each, "__getitem__")
            yield from filter(callable, getattr(each, "__dict__", {}).values())

    def _find_generators(self, variables: dict[str, Any], seeded: set[int]) -> None:
        """Leaves out those that the script seeds or saves, and those in a library's objects."""
        replica, framework = self._replica, self._replica.framework

        def enters(value: Any) -> bool:
            is_transform = callable(value) and not inspect.isroutine(value)
            return is_transform or source.is_of_script(value)

        others = [each for each in replica.owners if not framework.is_module(each)]
        modules = {f"module {name}": module for name, module in replica.named_modules()}
        others += modules.values() if replica.attributes.mentions(SEEDS) else []
        left = own_generators({str(n): each for n, each in enumerate(others)}, framework).values()
        skipped = {*map(id, left), *seeded}
        # A stream may draw from any of the script's generators.
        found = own_generators(modules | (variables if self._of_data else {}), framework, enters)
        self.generators_to_seed = {n: each for n, each in found.items() if id(each) not in skipped}

    def before_backward(self) -> None:
        for variable, in_passes in self._suspects.items():
            content = self._content(variable.read())
            is_lost = variable.label in self._lost and content == self._initial[variable.label]
            has_changed = content != self._first.setdefault(variable, content)
            if is_lost or (has_changed and content is not None):
                raise Refusal(self._advice(variable, in_passes))
        self._lost = []

    def after_step(self) -> None:
        for variable, in_passes in self._suspects.items():
            name = variable.label
            is_new = not in_passes and name not in self._changed
            if is_new and self._content(variable.read()) != self._initial[name]:
                self._changed = sorted([*self._changed, name])

    def _advice(self, variable: Variable, in_passes: bool) -> str:
        name = variable.label
        if variable.key == GENERATOR_STATE:
            when = "micro-batch" if in_passes else "step"
            return (
                f"the training draws from the random generator {name}, so each worker, and each "
                "restart, would repeat the same numbers; leave its seeding to the job, or seed it "
                f"from the global generators in every {when}"
            )
        if in_passes:
            return (
                f"the inner loop carries the variable {name} from one micro-batch to the next and "
                "into the training, but any worker may compute any of them; start a hidden state "
                "anew in each, count with step.number, and make an average a buffer of a module "
                "that the job is given"
            )
        keep = ", or give state= an object whose state_dict() and load_state_dict() cover it"
        return (
            f"the loop carries the variable {name} from step to step and into the training, but a "
            "restarted worker would start it again; derive it from step.number in every step"
        ) + ("" if self._is_async else keep)

    def _content(self, value: Any) -> object:
        """None for what is no number, tensor, iterator or random generator."""
        if (drawn := self._replica.framework.state_of_generator(value)) is not None:
            return drawn
        if isinstance(value, tuple | list):
            return [each for each in map(self._content, value) if each is not None] or None
        if self._replica.framework.is_readable(value):
            return self._replica.framework.bytes_of([value])
        if isinstance(value, Iterator):
            return operator.length_hint(value)
        if isinstance(value, np.ndarray | np.number):
            return value.tobytes()
        return repr(value) if isinstance(value, int | float) else None

    def _is_generator(self, value: Any) -> bool:
        return self._replica.framework.state_of_generator(value) is not None

    def _is_of_data(self, variable: Variable) -> bool:
        """It is an attribute of the dataset, its transform or its sampler, other than its epoch."""
        datasets = [inner for each in self._of_data for inner in wrapped_in(each)]
        parts = (part for each in datasets for part in getattr(each, "__dict__", {}).values())
        is_inside = any(variable.holder is each for each in (*datasets, *parts))
        return is_inside and variable.key not in EPOCH_NAMES

    def _is_saved(self, variable: Variable) -> bool:
        """It is in an object of the state, or such an object loads it."""
        replica, holder = self._replica, variable.holder
        if self._is_of_job(holder) or self._is_of_job(value_before(variable)):
            return True
        is_name = isinstance(holder, Scope) or variable.label == variable.key
        for owner in replica.owners:
            loads = (getattr(owner, name, None) for name in replica.framework.load_names)
            codes = [code for each in loads if (code := getattr(each, "__code__", None))]
            names = {name for code in codes for name in (*code.co_names, *code.co_freevars)}
            if holder is owner:
                return not codes or not names.isdisjoint({variable.key, *_GENERIC})
            if not is_name and holds([owner], holder, 2):
                return True
            if {*variable.label.split(".")} - {"self"} <= names:
                return True
        return False

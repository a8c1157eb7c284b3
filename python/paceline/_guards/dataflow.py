"""Which values from before a turn of a loop reach the training, by the source of the loop's body.

A variable is a name, or a chain of attributes such as `self.step`. Where the source leaves a doubt,
the analysis finds less and not more, since what it finds is refused.
"""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

_SETTINGS = {"lr", "weight_decay", "momentum", "betas"}
_SETS_RATE = re.compile("(set|adjust|update|anneal|decay).*(lr|rate)|warm_?up", re.IGNORECASE)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Source(NamedTuple):
    """A variable's value from before the turn."""

    variable: str
    is_condition: bool = False  # It only decides which statements run.


_Sources = frozenset[Source]
_Values = dict[str, _Sources]


def variable_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and (base := variable_of(node.value)):
        return f"{base}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def variables_in(node: ast.AST, context: type = ast.Load) -> Iterator[str]:
    """Leaves out those that belong to a comprehension or a function inside the node."""
    if isinstance(getattr(node, "ctx", None), context) and (name := variable_of(node)):
        yield name
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return
    own = {each.arg for each in node.args.args} if isinstance(node, ast.Lambda) else set()
    for each in node.generators if isinstance(node, _COMPREHENSIONS) else ():
        own.update(variables_in(each.target, ast.Store))
    for child in ast.iter_child_nodes(node):
        yield from (n for n in variables_in(child, context) if n.partition(".")[0] not in own)


def _is_event(test: ast.expr) -> bool:
    """Such a condition holds in only some steps, so a restarted worker may have missed them."""
    if isinstance(test, ast.BoolOp):
        combine = any if isinstance(test.op, ast.And) else all
        return combine(map(_is_event, test.values))
    if isinstance(test, ast.Compare):
        return isinstance(test.ops[0], ast.Eq | ast.In)
    if isinstance(test, ast.UnaryOp):
        return isinstance(test.operand, ast.BinOp) and isinstance(test.operand.op, ast.Mod)
    return isinstance(test, ast.Attribute) and test.attr == "ends_epoch"


class Flow:
    """`varying` names the loop's own variables. `passed_on` has those that a call on some line
    takes to the training. `belongs_to_job` tells whether a variable holds one of the job's objects.
    """

    def __init__(
        self,
        body: list[ast.stmt],
        varying: Iterable[str],
        passed_on: Iterable[tuple[int, str]],
        belongs_to_job: Callable[[str], bool],
    ) -> None:
        self._belongs_to_job, self._passed_on = belongs_to_job, set(passed_on)
        self._assigned = Counter(name for each in body for name in variables_in(each, ast.Store))
        loops = (e for statement in body for e in ast.walk(statement) if isinstance(e, ast.For))
        inner = {name for each in loops for name in variables_in(each.target, ast.Store)}
        self._varying = {*varying, *self._assigned} - inner
        self._under_test: dict[str, _Values] = {}
        self._from_itself: set[str] = set()
        self.reaching: set[Source] = set()
        self._run(body, {}, frozenset())

    def carried(self) -> set[str]:
        """Those whose value from the last turn reaches the training.

        A condition counts only if it rests on a counter. A script may well note the last epoch that
        it has seen, to tell when to set something again.
        """
        return {
            name
            for name, is_condition in self.reaching
            if name in self._assigned and (not is_condition or name in self._from_itself)
        }

    def _sources(self, node: ast.AST, values: _Values) -> _Sources:
        return _of_all(variables_in(node), values)

    def _run(self, body: list[ast.stmt], values: _Values, conditions: _Sources) -> None:
        for statement in body:
            if isinstance(statement, ast.If):
                self._branch(statement, values, conditions)
            elif isinstance(statement, ast.For | ast.While):
                self._repeat(statement, values, conditions)
            elif isinstance(statement, ast.With | ast.Try):
                for item in getattr(statement, "items", ()):
                    self._assign(item, frozenset(), values, conditions)
                for part in ("body", "orelse", "finalbody"):
                    self._run(getattr(statement, part, []), values, conditions)
            elif isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr):
                self._execute(statement, values, conditions)
            elif isinstance(statement, ast.Return):
                self._find_calls(statement, values, conditions)
            else:
                self._assign(statement, frozenset(), values, conditions)

    def _branch(self, branch: ast.If, values: _Values, conditions: _Sources) -> None:
        test = ast.dump(branch.test)
        self._assign(branch.test, frozenset(), values, conditions)
        conditions |= {Source(name, True) for name, _ in self._sources(branch.test, values)}
        taken, other = values | self._under_test.get(test, {}), dict(values)
        self._run(branch.body, taken, conditions)
        self._run(branch.orelse, other, conditions)
        varies = not self._varying.isdisjoint(variables_in(branch.test))
        is_event = varies and _is_event(branch.test)
        changes = [
            {n: s for n, s in each.items() if s is not values.get(n)} for each in (taken, other)
        ]
        self._under_test[test] = changes[0]
        for name in changes[0].keys() | changes[1].keys():
            # Any other condition is taken to go the same way from some step on, and several
            # assignments to cover every case.
            is_missed = is_event and self._assigned[name] == 1
            sides = [taken, other] if is_missed else [each for each in changes if name in each]
            values[name] = frozenset().union(*(_of_all([name], each) for each in sides))

    def _repeat(self, loop: ast.For | ast.While, values: _Values, conditions: _Sources) -> None:
        """The second turn shows what the first passes on."""
        for _ in range(2):
            if isinstance(loop, ast.For):
                self._assign(loop.target, self._sources(loop.iter, values), values, conditions)
            self._run(loop.body, values, conditions)

    def _execute(self, statement: ast.stmt, values: _Values, conditions: _Sources) -> None:
        for each in ast.walk(statement):
            if isinstance(each, ast.NamedExpr):
                self._assign(each, self._sources(each.value, values), values, conditions)
        self._find_calls(statement, values, conditions)
        value = getattr(statement, "value", None)
        sources = frozenset() if value is None else self._sources(value, values)
        if isinstance(statement, ast.AugAssign) and (name := variable_of(statement.target)):
            sources |= _of_all([name], values)
        if any(self._is_setting(each, values) for each in ast.walk(statement)):
            self.reaching |= sources | conditions
        self._assign(statement, sources, values, conditions)

    def _assign(self, node: ast.AST, sources: _Sources, values: _Values, when: _Sources) -> None:
        for name in variables_in(node, ast.Store):
            if Source(name) in sources:
                self._from_itself.add(name)
            values[name] = frozenset([*sources, *when])
            for inside in [each for each in self._assigned if each.startswith(f"{name}.")]:
                values[inside] = values[name]

    def _is_setting(self, node: ast.AST, values: _Values) -> bool:
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            return False
        if isinstance(node, ast.Subscript):
            sources = self._sources(node.value, values)
            is_group = any(name.endswith(".param_groups") for name, _ in sources)
            is_group = is_group or self._is_of_job(node.value)
            return is_group and getattr(node.slice, "value", None) in _SETTINGS
        return isinstance(node, ast.Attribute) and self._is_of_job(node.value)

    def _is_of_job(self, node: ast.AST) -> bool:
        return (name := variable_of(node)) is not None and self._belongs_to_job(name)

    def _find_calls(self, statement: ast.stmt, values: _Values, conditions: _Sources) -> None:
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        self.reaching |= _of_all((name for at, name in self._passed_on if at in lines), values)
        for call in ast.walk(statement):
            if isinstance(call, ast.Call) and self._trains(call):
                arguments = [*call.args, *(each.value for each in call.keywords)]
                self.reaching.update(conditions, *(self._sources(a, values) for a in arguments))

    def _trains(self, call: ast.Call) -> bool:
        name = (variable_of(call.func) or "").rpartition(".")[2]
        is_method = isinstance(call.func, ast.Attribute) and self._is_of_job(call.func.value)
        if name == "backward" or (is_method and name in ("step", "set_lr")):
            return True
        return bool(_SETS_RATE.search(name)) and any(map(self._is_of_job, call.args))


def _of_all(names: Iterable[str], values: _Values) -> _Sources:
    return frozenset().union(*(values.get(name, [Source(name)]) for name in names))

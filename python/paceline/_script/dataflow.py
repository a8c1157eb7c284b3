"""Which values from before a turn of a loop reach the training.

It follows the loop's body, and the script's own functions that it calls. Where the source leaves a
doubt it finds less and not more, since what it finds is refused.
"""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from paceline._script.conditions import is_passing
from paceline._script.scope import GENERATOR_STATE, UNKNOWN, Scope, Variable, bound
from paceline._script.source import definition_of

_SETTINGS = {"lr", "weight_decay", "momentum", "betas"}
_SETS_RATE = re.compile("(set|adjust|update|anneal|decay).*(lr|rate)|warm_?up", re.IGNORECASE)
_OVERWRITES = re.compile("(copy|fill|zero|normal|uniform|bernoulli|random)_|(load|set)_state_dict")
_IN_PLACE = re.compile("[a-z][a-z_]*[a-z]_")
SEEDS = {"seed", "manual_seed", "set_state", "setstate"}
# These iterators tell how many items they have left.
_SCHEDULES = tuple(type(iter(each)) for each in ([0], (0,), range(0), np.empty(0)))
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEEPEST_CALL, _MOST_STATEMENTS = 5, 3000


class Source(NamedTuple):
    """A variable's value from before the turn."""

    variable: Variable
    is_condition: bool = False  # It only decides which statements run.


_Sources = frozenset[Source]
_NONE: _Sources = frozenset()
# A change in place leaves a name with the object that it has.
_KEPT = object()


class StepObject:
    """Stands for the step."""


class _Context(NamedTuple):
    scope: Scope
    values: dict[Variable, _Sources]
    conditions: _Sources = _NONE
    # Each `return` adds the sources of its value, item by item for a tuple.
    returned: list[list[_Sources]] | None = None
    depth: int = 0
    # The variables of the loops inside the turn, other than the inner loop.
    indices: frozenset[str] = frozenset()


def _union(parts: Iterable[_Sources]) -> _Sources:
    return _NONE.union(*parts)


def _names_in(nodes: Iterable[ast.AST], use: type) -> set[str]:
    inner = (each for node in nodes for each in ast.walk(node))
    return {each.id for each in inner if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def _now(variable: Variable, values: dict[Variable, _Sources]) -> _Sources:
    return values.get(variable, frozenset([Source(variable)]))


def _key_of(test: ast.expr, context: _Context) -> str:
    return f"{id(context.scope)} {ast.dump(test)}"


def _leaves(body: list[ast.stmt]) -> bool:
    return bool(body) and isinstance(body[-1], ast.Continue | ast.Break | ast.Return | ast.Raise)


def _tensor_behind(node: ast.expr | None) -> ast.expr | None:
    """`x.data` and `x.resize_(2)` stand for `x`."""
    if isinstance(node, ast.Attribute) and node.attr == "data":
        return _tensor_behind(node.value)
    is_call = isinstance(node, ast.Call) and _IN_PLACE.fullmatch(getattr(node.func, "attr", ""))
    return _tensor_behind(getattr(getattr(node, "func", None), "value", None)) if is_call else node


def _owner_of_data(node: ast.AST) -> str | None:
    """The `x` of `x.data`, also in `x.data[0].mul_(2)`."""
    if isinstance(node, ast.Attribute) and node.attr == "data":
        return ast.unparse(node.value)
    if isinstance(node, ast.Call) and _IN_PLACE.fullmatch(getattr(node.func, "attr", "")):
        return _owner_of_data(node.func)
    return _owner_of_data(node.value) if isinstance(node, ast.Attribute | ast.Subscript) else None


def _writes_through_data(statement: ast.stmt, batch: str) -> bool:
    """As `weight.data.clamp_()` does. A batch's data and a gradient's do not count."""
    nodes = list(ast.walk(statement))
    written = [e for e in nodes if isinstance(getattr(e, "ctx", None), ast.Store)]
    for call in (each for each in nodes if isinstance(each, ast.Call)):
        name = getattr(call.func, "attr", "")
        if _IN_PLACE.fullmatch(name):
            written += [call.func, *call.args[: ".init." in f".{ast.unparse(call.func)}"]]
    owners = filter(None, map(_owner_of_data, written))
    return any(owner not in (batch, "self") and not owner.endswith(".grad") for owner in owners)


def _side_in_training(branch: ast.If) -> list[ast.stmt] | None:
    sides = {"self.training": branch.body, "not self.training": branch.orelse}
    return sides.get(ast.unparse(branch.test))


class Roles(NamedTuple):
    is_of_job: Callable[[Any], bool]
    """Tells the job's own objects, such as its model and its optimizers."""
    is_of_data: Callable[[Variable], bool]
    """Tells the variables that the inner loop reads as it loads a micro-batch."""
    is_generator: Callable[[Any], bool]
    """Tells the random generators that the script has made."""
    read_in_forward: _Sources = _NONE
    """What the model takes from the script's variables."""
    read_in_loading: _Sources = _NONE


class Flow:
    def __init__(self, roles: Roles) -> None:
        self._roles, self._is_of_job = roles, roles.is_of_job
        self._scopes: dict[int, Scope] = {}
        self._under_test: dict[str, dict[Variable, _Sources]] = {}
        self._statements = 0
        self.assignments: dict[Variable, set[int]] = defaultdict(set)
        self.histories: set[Variable] = set()
        """These are counted up, or follow the results of earlier steps."""
        self.reaching: set[Source] = set()
        self.between_passes: set[Variable] = set()
        self._batch = ""
        self.writes_data = self.writes_data_in_passes = False
        """A change through `.data` leaves no trace in a tensor's version."""

    def follow(self, body: list[ast.stmt], scope: Scope) -> None:
        """The first run finds what is assigned, on which the second one's decisions rest."""
        known, self._scope = dict(scope.values), scope
        for _ in range(2):
            self.reaching, self._under_test, self._statements = set(), {}, 0
            scope.values = dict(known)
            self._run(body, _Context(scope, {}))

    def follow_call(self, callee: Any) -> _Sources:
        """Returns the values outside the callee and its object on which its result rests."""
        code = self.follow_call.__code__
        context = _Context(Scope(code, {}, {}), {})
        if (function := self._own_function(callee, context)) is None:
            return _NONE
        sources = _union(self._enter(function, ast.Call(ast.Constant(0), [], []), [], context))
        return frozenset(e for e in sources if e.variable.label.partition(".")[0] != "self")

    def carried(self) -> set[Variable]:
        """Those whose value from the last turn reaches the training.

        A condition counts only if it rests on a history. A script may well note the last epoch that
        it has seen, to tell when to set something again.
        """
        return {
            variable
            for variable, is_condition in self.reaching
            if variable in self.assignments and (not is_condition or variable in self.histories)
        }

    # Statements

    def _run(self, body: list[ast.stmt], context: _Context) -> None:
        for statement in body:
            self._statements += 1
            if isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr):
                self.writes_data |= _writes_through_data(statement, self._batch)
            if isinstance(statement, ast.If) and (side := _side_in_training(statement)) is not None:
                self._run(side, context)
                if _leaves(side):
                    return
            elif isinstance(statement, ast.If):
                self._branch(statement, context)
            elif isinstance(statement, ast.Match):
                self._match(statement, context)
            elif isinstance(statement, ast.For | ast.While):
                self._repeat(statement, context)
            elif isinstance(statement, ast.With | ast.Try):
                for item in getattr(statement, "items", ()):
                    self._assign(item.optional_vars, [_NONE], context)
                for part in ("body", "orelse", "finalbody"):
                    self._run(getattr(statement, part, []), context)
            elif isinstance(statement, ast.AugAssign):
                both = (self._sources(e, context) for e in (statement.target, statement.value))
                self._assign(statement.target, [_union(both)], context)
            elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                held = context.scope.value(statement.value)
                items = self._items(statement.value, context)
                for target in (
                    [statement.target]
                    if isinstance(statement, ast.AnnAssign)
                    else statement.targets
                ):
                    self._assign(target, items, context, held)
            elif isinstance(statement, ast.Expr):
                self._sources(statement.value, context)
            elif isinstance(statement, ast.Return) and statement.value:
                items = self._items(statement.value, context)
                if context.returned is not None:
                    context.returned.append([each | context.conditions for each in items])

    def _branch(self, branch: ast.If, context: _Context) -> None:
        tested, values = self._sources(branch.test, context), context.values
        conditions = context.conditions | {Source(variable, True) for variable, _ in tested}
        test = _key_of(branch.test, context)
        if _names_in([branch.test], ast.Load) & context.indices:
            # As in `if index == 0`, where one side begins what the other goes on with.
            for name in _names_in(branch.body, ast.Store) & _names_in(branch.orelse, ast.Store):
                if variable := context.scope.variable(ast.Name(name)):
                    values.setdefault(variable, _NONE)
        sides = [values | self._under_test.get(test, {}), dict(values)]
        for side, body in zip(sides, (branch.body, branch.orelse), strict=True):
            self._run(body, context._replace(values=side, conditions=conditions))
        changes = [{v: s for v, s in each.items() if s is not values.get(v)} for each in sides]
        self._under_test[test] = changes[0]
        going_on = [not _leaves(branch.body), not _leaves(branch.orelse)]
        if going_on.count(True) == 1:
            stays = going_on.index(True)
            # What a function has assigned to others' variables outlives its `return`.
            returns = isinstance((branch.orelse, branch.body)[stays][-1], ast.Return)
            for variable in changes[0].keys() | changes[1].keys():
                if not returns or variable.holder is context.scope:
                    values[variable] = _now(variable, sides[stays])
                    changes = [{v: s for v, s in e.items() if v != variable} for e in changes]
        passes = is_passing(branch.test, lambda node: self._varies(node, context))
        for variable in changes[0].keys() | changes[1].keys():
            # Any other condition is taken to go the same way from some step on, and several
            # assignments to cover every case. One that tests its own variable only initializes it.
            is_alone = len(self.assignments[variable]) == 1
            is_missed = passes if is_alone else Source(variable) in tested
            chosen = sides if is_missed else [each for each in changes if variable in each]
            values[variable] = _union(_now(variable, each) for each in chosen)

    def _match(self, match: ast.Match, context: _Context) -> None:
        """Its cases are taken to cover everything."""
        subject, before = self._sources(match.subject, context), dict(context.values)
        conditions = context.conditions | {Source(variable, True) for variable, _ in subject}
        merged: dict[Variable, _Sources] = {}
        for case in match.cases:
            side = context._replace(values=dict(before), conditions=conditions)
            for each in ast.walk(case.pattern):
                if isinstance(each, ast.MatchAs | ast.MatchStar) and each.name:
                    self._assign(ast.Name(each.name), [subject], side)
            self._run(case.body, side)
            for variable, sources in side.values.items():
                if sources is not before.get(variable):
                    merged[variable] = merged.get(variable, _NONE) | sources
        context.values.update(merged)

    def _varies(self, node: ast.expr, context: _Context) -> bool:
        sources = self._sources(node, context._replace(values=dict(context.values)))
        return any(
            isinstance(variable.holder, StepObject) or variable in self.histories
            for variable, is_condition in sources
            if not is_condition
        )

    def _repeat(self, loop: ast.For | ast.While, context: _Context) -> None:
        """The second turn shows what the first passes on."""
        scope, body = context.scope, loop.body
        if isinstance(loop, ast.For):
            if any(isinstance(scope.value(each), StepObject) for each in _wrapped(loop.iter)):
                inner = Flow(self._roles)
                inner._batch = ast.unparse(getattr(loop.target, "elts", [loop.target])[-1])
                inner.follow([ast.Assign([loop.target], ast.Constant(0)), *body], scope)
                self.between_passes |= inner.carried()
                self.writes_data_in_passes |= inner.writes_data
                self._batch = inner._batch
                self._read_as_a_pass_does(context, inner)
            else:
                context = context._replace(
                    indices=context.indices | _names_in([loop.target], ast.Store)
                )
            body = [ast.Assign([loop.target], ast.Starred(loop.iter)), *body]
        self._run(body * 2, context)

    def _own_twin(self, variable: Variable) -> Variable:
        """A function that is defined beside the loop has the loop's variables in its closure."""
        is_shared = (
            isinstance(variable.holder, Scope) and variable.key in self._scope.code.co_cellvars
        )
        return (is_shared and self._scope.variable(variable.node)) or variable

    def _read_as_a_pass_does(self, context: _Context, inner: "Flow") -> None:
        """The inner loop may set a variable itself before it calls the model."""
        roles = self._roles
        of_model = (
            e for e in roles.read_in_forward if self._own_twin(e[0]) not in inner.assignments
        )
        of_data = map(Source, filter(roles.is_of_data, self.assignments))
        for read, is_condition in (*of_data, *roles.read_in_loading, *of_model):
            if (variable := self._own_twin(read)) in self.assignments:
                sources = _now(variable, context.values)
                self.reaching |= {
                    Source(e.variable, e.is_condition or is_condition) for e in sources
                }

    def _assign(
        self, target: ast.expr | None, items: list[_Sources], context: _Context, held: Any = UNKNOWN
    ) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for number, each in enumerate(target.elts):
                is_paired = len(items) == len(target.elts)
                self._assign(each, [items[number]] if is_paired else items, context)
            return
        if target is None:
            return
        sources, scope = _union(items), context.scope
        if self._is_setting(target, context):
            self.reaching |= sources | context.conditions
        if (variable := scope.variable(target)) is None:
            self._assign(getattr(target, "value", None), items, context, _KEPT)
            return
        if any(self._is_history(each, variable) for each in sources if not each.is_condition):
            self.histories.add(variable)
        self.assignments[variable].add(id(target))
        context.values[variable] = frozenset([*sources, *context.conditions])
        if isinstance(target, ast.Name) and held is not _KEPT:
            scope.values[target.id] = held

    def _is_history(self, source: Source, assigned: Variable) -> bool:
        variable = source.variable
        if isinstance(variable.holder, StepObject):
            return bool(variable.key == "loss")
        return variable == assigned or self._is_of_job(value_before(variable))

    def _is_setting(self, target: ast.expr, context: _Context) -> bool:
        if not isinstance(target, ast.Attribute | ast.Subscript):
            return False
        is_of_job = self._is_of_job(context.scope.value(target.value))
        if isinstance(target, ast.Attribute):
            return is_of_job
        sources = self._sources(target.value, context)
        is_group = is_of_job or any(each.variable.key == "param_groups" for each in sources)
        return is_group and getattr(target.slice, "value", None) in _SETTINGS

    # Expressions

    def _items(self, node: ast.expr, context: _Context) -> list[_Sources]:
        """The sources of each item of a tuple, or those of any other value."""
        if isinstance(node, ast.Tuple):
            return [self._sources(each, context) for each in node.elts]
        return (
            self._call(node, context)
            if isinstance(node, ast.Call)
            else [self._sources(node, context)]
        )

    def _sources(self, node: ast.AST, context: _Context) -> _Sources:
        if isinstance(node, ast.Call):
            return _union(self._call(node, context))
        if isinstance(node, ast.Lambda) or getattr(node, "attr", None) in ("device", "dtype"):
            return _NONE
        if isinstance(node, ast.IfExp):
            if_true = context.values | self._under_test.get(_key_of(node.test, context), {})
            rest = (self._sources(each, context) for each in (node.test, node.orelse))
            return self._sources(node.body, context._replace(values=if_true)) | _union(rest)
        if isinstance(node, ast.NamedExpr):
            self._assign(node.target, [self._sources(node.value, context)], context)
            return self._sources(node.target, context)
        if isinstance(node, _COMPREHENSIONS):
            targets = (e for each in node.generators for e in ast.walk(each.target))
            own = filter(None, map(context.scope.variable, targets))
            context = context._replace(values=context.values | dict.fromkeys(own, _NONE))
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.Dict):
            # The other items of a step's outputs are mostly for a log.
            pairs = zip(node.keys, node.values, strict=True)
            children = [v for k, v in pairs if getattr(k, "value", "") == "loss"] or children
        if (variable := context.scope.variable(node)) is None:
            return _union(self._sources(each, context) for each in children)
        base = context.scope.value(getattr(node, "value", node))
        held = context.scope.value(node)
        if isinstance(node, ast.Attribute) and isinstance(held, property):
            getter = self._own_function(MethodType(held.fget or id, base), context)
            if getter is not None:
                return _union(self._enter(getter, ast.Call(node.value, [], []), [], context))
        if isinstance(node, ast.Name) or isinstance(base, dict | list | StepObject):
            return _now(variable, context.values)
        return _now(variable, context.values) | _union(self._sources(e, context) for e in children)

    def _call(self, call: ast.Call, context: _Context) -> list[_Sources]:
        scope, name = context.scope, getattr(call.func, "attr", getattr(call.func, "id", ""))
        receiver = getattr(call.func, "value", None)
        nodes = _arguments(call)
        given = [self._sources(each, context) for each in nodes]
        if name == "set_epoch":
            # The job calls it too, also in a worker that has missed the epoch's first step.
            return [_NONE]
        is_method = receiver is not None and self._is_of_job(scope.value(receiver))
        if (function := self._own_function(scope.value(call.func), context)) and not is_method:
            return self._enter(function, call, given, context)
        for each in filter(None, (receiver, *nodes)):
            if self._roles.is_generator(scope.value(each)):
                given.append(self._use_generator(each, name in SEEDS, _union(given), context))
        sets_rate = _SETS_RATE.search(name) and any(self._is_of_job(scope.value(e)) for e in nodes)
        if name == "backward" or sets_rate or (is_method and name in ("step", "set_lr")):
            self.reaching |= _union(given) | context.conditions
        overwrites = _OVERWRITES.fullmatch(name)
        # A library's function fills its first argument, as in nn.init.normal_(x), or its `out`.
        outputs = [each.value for each in call.keywords if each.arg == "out"]
        if receiver is not None and inspect.ismodule(scope.value(receiver)):
            outputs, receiver = outputs + call.args[:1] * bool(_IN_PLACE.fullmatch(name)), None
        for output in outputs:
            inputs = [each for node, each in zip(nodes, given, strict=False) if node is not output]
            self._assign(_tensor_behind(output), inputs, context, _KEPT)
            given = inputs
        if receiver is not None and overwrites:
            self._assign(_tensor_behind(receiver), given, context, _KEPT)
        if name == "next" and nodes and isinstance(scope.value(nodes[0]), _SCHEDULES):
            self._assign(nodes[0], given, context, _KEPT)
        sources = _union(given) | self._sources(call.func, context)
        if receiver is not None and re.fullmatch("[a-z]+_", name) and not overwrites:
            self._assign(_tensor_behind(receiver), [sources], context, _KEPT)
        return [sources]

    def _use_generator(
        self, node: ast.expr, is_seeded: bool, given: _Sources, context: _Context
    ) -> _Sources:
        """Each draw rests on the last, until the generator is seeded again."""
        generator = context.scope.value(node)
        variable = Variable(id(generator), GENERATOR_STATE, generator, node)
        if is_seeded:
            self.assignments[variable].add(id(node))
            context.values[variable] = given | context.conditions
        else:
            self.assignments.setdefault(variable, set())
            self.histories.add(variable)
        return _now(variable, context.values)

    def _own_function(
        self, callee: Any, context: _Context
    ) -> tuple[FunctionType, list[Any]] | None:
        """Returns a function of the script's that the call runs, with its `self` if it has one."""
        is_in_reach = context.depth < _DEEPEST_CALL and self._statements < _MOST_STATEMENTS
        if not is_in_reach or callee is UNKNOWN or self._is_of_job(callee):
            return None
        for each in (callee, bound(callee, "forward"), bound(callee, "__call__")):
            if isinstance(each, FunctionType | MethodType):
                function = inspect.unwrap(getattr(each, "__func__", each))
                if isinstance(function, FunctionType) and definition_of(function.__code__):
                    return function, [each.__self__] if isinstance(each, MethodType) else []
        return None

    def _enter(
        self,
        callee: tuple[FunctionType, list[Any]],
        call: ast.Call,
        given: list[_Sources],
        context: _Context,
    ) -> list[_Sources]:
        function, first = callee
        definition = definition_of(function.__code__)
        assert definition is not None
        # Both runs must have the same variables.
        scope = self._scopes.setdefault(id(call.func), Scope.of_call(function))
        positional = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
        names = [*positional[len(first) :], *[None] * len(call.args)][: len(call.args)]
        names += [each.arg for each in call.keywords]
        nodes = _arguments(call)
        held = {n: context.scope.value(node) for n, node in zip(names, nodes, strict=True) if n}
        scope.values |= dict(zip(positional, first, strict=False)) | held
        sources = dict.fromkeys(function.__code__.co_varnames, _NONE)
        sources |= {name: each for name, each in zip(names, given, strict=True) if name}
        if first and positional:
            sources[positional[0]] = self._sources(call.func, context)
        for name, each in sources.items():
            context.values[Variable(id(scope), name, scope, ast.Name(name))] = each
        returned: list[list[_Sources]] = []
        self._run(
            definition.body,
            context._replace(scope=scope, returned=returned, depth=context.depth + 1),
        )
        if len(set(map(len, returned))) == 1:
            return [_union(each) for each in zip(*returned, strict=True)]
        return [_union(item for each in returned for item in each)]


def value_before(variable: Variable) -> Any:
    """The object that a variable is known to hold as the loop begins."""
    holder = variable.holder
    return (
        holder.values.get(variable.key, UNKNOWN) if isinstance(holder, Scope) else variable.read()
    )


def _wrapped(iterable: ast.expr) -> list[ast.expr]:
    """The expression, and what it wraps, as `enumerate` does."""
    inner = iterable.args[:1] if isinstance(iterable, ast.Call) else []
    return [iterable, *(each for node in inner for each in _wrapped(node))]

"""Where the values of attributes go in a class's methods, as far as their source shows it.

Attributes and methods go by their names, whichever object has them. A method of another object has
a dot before its name, and a local variable a dollar sign.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

GROWING_CALLS = {"append", "appendleft", "extend", "update", "add", "setdefault"}
ADDING_CALLS = {"add_", "sub_", "index_add_", "scatter_add_"}
EMPTYING_CALLS = {"pop", "popleft", "clear", "zero_", "fill_"}
_MERGING_CALLS = {"max": "max", "maximum": "max", "min": "min", "minimum": "min"}
_MERGING_CALLS |= dict.fromkeys(["cat", "concat", "concatenate", "append", "vstack"], "join")
_BACKWARD_CALLS = {"backward", "manual_backward"}

Graph = Mapping[str, set[str]]


def reach(graph: Graph, names: Iterable[str]) -> set[str]:
    found, new = set(), set(names)
    while new:
        found |= new
        new = {each for name in new for each in graph.get(name, ())} - found
    return found


def attribute_under(node: ast.AST) -> str:
    """As `a` in `self.a[key]` or in `self.a.get(key, 0)`."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("get", "setdefault"):
        return attribute_under(getattr(node.func, "value", node.func))
    if isinstance(node, ast.Subscript):
        return attribute_under(node.value)
    return node.attr if isinstance(node, ast.Attribute) else ""


def _terms(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        return _terms(node.left) + (_terms(node.right) if isinstance(node.op, ast.Add) else [])
    return [node]


def adds_to(value: ast.AST, name: str) -> bool:
    return isinstance(value, ast.BinOp) and name in map(attribute_under, _terms(value))


def merge_in(value: ast.AST, name: str) -> str | None:
    """ "max" or "min" of the attribute and something else, or a "join" of rows to it."""
    if isinstance(value, ast.IfExp):
        return merge_in(value.body, name) or merge_in(value.orelse, name)
    if not isinstance(value, ast.Call) or not value.args:
        return None
    merge = _MERGING_CALLS.get(getattr(value.func, "attr", getattr(value.func, "id", "")))
    operands = getattr(value.args[0], "elts", value.args)
    others = [*value.args[2 if operands is value.args else 1 :], *(k.value for k in value.keywords)]
    is_by_rows = all(getattr(each, "value", None) == 0 for each in others)
    found = [getattr(each, "attr", "") for each in operands[: 1 if merge == "join" else 2]]
    return merge if name in found and is_by_rows and len(operands) == 2 else None


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", "")


def _callee(call: ast.Attribute) -> str:
    owner = getattr(call.value, "func", call.value)
    return call.attr if getattr(owner, "id", "") in ("self", "super") else f".{call.attr}"


def _reads(node: ast.AST) -> set[str]:
    inner, own = list(ast.iter_child_nodes(node)), set()
    if isinstance(node, ast.Name):
        own = {f"${node.id}"}
    elif isinstance(node, ast.Attribute) and _root(node) == "self":
        own = {node.attr}
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        inner = [node.func.value, *node.args, *node.keywords]
        own = {_callee(node.func), ".__call__"} if _root(node.func) == "self" else set()
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name):
        inner = [node.value]
    elif isinstance(node, ast.Dict):
        # Lightning trains on this item alone.
        pairs = zip(node.keys, node.values, strict=True)
        inner = [each for key, each in pairs if getattr(key, "value", "") == "loss"] or inner
    return own.union(*map(_reads, inner))


def _asks_for_presence(test: ast.AST) -> bool:
    """Such a test only chooses between making a value and going on with it."""
    if isinstance(test, ast.UnaryOp):
        return _asks_for_presence(test.operand)
    if isinstance(test, ast.BoolOp):
        return all(map(_asks_for_presence, test.values))
    if isinstance(test, ast.Compare):
        return isinstance(test.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn)
    return getattr(getattr(test, "func", None), "id", "") == "hasattr"


class _Place(NamedTuple):
    tests: frozenset[str] = frozenset()
    """What the conditions around a statement read."""
    may_make: bool = False
    is_once: bool = True
    """It runs once in each call of the method while the model trains."""


def _placed(node: ast.AST, place: _Place) -> Iterator[tuple[ast.AST, _Place]]:
    yield node, place
    if isinstance(node, ast.If) and _asks_for_presence(node.test):
        place = place._replace(may_make=True, is_once=False)
    elif isinstance(node, ast.If | ast.While):
        is_once = place.is_once and getattr(node.test, "attr", "") == "training"
        place = place._replace(tests=place.tests | _reads(node.test), is_once=is_once)
    elif isinstance(node, ast.For | ast.ExceptHandler):
        place = place._replace(is_once=False)
    for each in ast.iter_child_nodes(node):
        yield from _placed(each, place)


def _begun_anew(method: ast.AST) -> set[str]:
    """The attributes that a method assigns before it uses them, like local variables."""
    seen: set[str] = set()
    fresh: set[str] = set()
    used: set[str] = set()
    for statement in getattr(method, "body", ()):
        is_assignment = isinstance(statement, ast.Assign)
        targets = getattr(statement, "targets", ()) if is_assignment else ()
        nodes = (each for each in ast.walk(statement) if all(each is not t for t in targets))
        names = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
        used |= names & fresh
        seen |= names
        fresh |= {each.attr for each in targets if isinstance(each, ast.Attribute)} - seen
    return used


class Method:
    def __init__(self, syntax: ast.AST, name: str) -> None:
        self.name, self.temporary = name, _begun_anew(syntax)
        self.calls: set[str] = set()
        self.sources: dict[str, set[str]] = defaultdict(set)
        """What goes into each attribute, and into the method's result."""
        self.operands: dict[str, set[str]] = defaultdict(set)
        """What it adds or appends to each, or assigns to it."""
        self.restarts: set[str] = set()
        """It gives these a value that has nothing of their last one."""
        self.grown: set[str] = set()
        """It adds or appends to these."""
        self.strides: dict[str, int] = {}
        """It adds this number to each, once in every call."""
        self.tested: set[str] = set()
        for node, place in _placed(syntax, _Place()):
            self.tested |= place.tests
            self._note(node, place)
        local = {key: each for key, each in self.sources.items() if key.startswith("$")}
        self.tested = reach(local, self.tested)
        self.sources = {k: reach(local, e) for k, e in self.sources.items() if k not in local}
        self.operands = {key: reach(local, each) for key, each in self.operands.items()}
        self.restarts -= self.temporary
        self.grown -= self.temporary
        self.reads_batch = any(getattr(each, "id", "") == "batch" for each in ast.walk(syntax))

    def _note(self, node: ast.AST, place: _Place) -> None:
        if isinstance(node, ast.Return) and node.value is not None:
            self.sources[self.name] |= _reads(node.value) | place.tests
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                for each in getattr(target, "elts", [target]):
                    self._note_assignment(each, node.value, place)
        elif isinstance(node, ast.AugAssign):
            self._note_change(node.target, _reads(node.value) | place.tests)
            is_step = isinstance(node.op, ast.Add) and place.is_once
            if is_step and type(stride := getattr(node.value, "value", None)) is int:
                self.strides[getattr(node.target, "attr", "")] = stride
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
            self._note_assignment(node.target, node.value, place)
        elif isinstance(node, ast.For):
            for each in ast.walk(node.target):
                self._note_sources(each, _reads(node.iter))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            self._note_call(node, node.func, place)

    def _note_sources(self, target: ast.AST, reads: set[str]) -> None:
        if name := attribute_under(target):
            self.sources[name] |= reads
        if _root(target) not in ("", "self"):
            self.sources[f"${_root(target)}"] |= reads

    def _note_change(self, target: ast.AST, reads: set[str]) -> None:
        self._note_sources(target, reads)
        self.operands[attribute_under(target)] |= reads
        self.grown.add(attribute_under(target))

    def _note_assignment(self, target: ast.AST, value: ast.AST, place: _Place) -> None:
        name, reads = attribute_under(target), _reads(value)
        if name and (adds_to(value, name) or merge_in(value, name)):
            uses = sum(getattr(each, "attr", "") == name for each in ast.walk(value))
            is_pure = uses == 1 or not adds_to(value, name)
            self._note_change(target, reads - ({name} if is_pure else set()) | place.tests)
            return
        is_whole = isinstance(target, ast.Attribute)
        self._note_sources(target, reads | place.tests)
        self.operands[name] |= reads | place.tests if is_whole else set()
        if not place.may_make and (is_whole or isinstance(value, ast.Constant)):
            self.restarts.add(name)

    def _note_call(self, call: ast.Call, function: ast.Attribute, place: _Place) -> None:
        self.calls.add(_callee(function))
        reads = set(place.tests).union(*map(_reads, [*call.args, *call.keywords]))
        if function.attr in _BACKWARD_CALLS:
            self.sources["backward"] |= reads | _reads(function.value)
        elif _root(function) in ("np", "numpy", "torch"):
            return
        elif function.attr in EMPTYING_CALLS:
            self.restarts.add(attribute_under(function.value))
        elif function.attr in GROWING_CALLS | ADDING_CALLS:
            self._note_change(function.value, reads)
        elif function.attr.endswith("_"):
            self._note_sources(function.value, reads)


_LOSS_HOOKS = {"training_step", "compute_loss", "forward", "backward", "_prepare_inputs"}
_LOSS_HOOKS |= {"on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"}
_EVALUATION_HOOKS = {"prediction_step", "validation_step", "test_step"}
_EVALUATION_HOOKS |= {f"on_{a}_batch_{b}" for a in ("validation", "test") for b in ("start", "end")}
_START = "on_train_batch_start"


class Flows:
    """Those of all the classes together. The methods of `helpers` are called from outside."""

    def __init__(self, methods: list[Method], helpers: list[Method]) -> None:
        calls: dict[str, set[str]] = defaultdict(set)
        self._sources: dict[str, set[str]] = defaultdict(set)
        self._operands: dict[str, set[str]] = defaultdict(set)
        for method in helpers:
            calls[f".{method.name}"] = {f"helper {method.name}"}
            calls[f"helper {method.name}"] |= {f".{each.lstrip('.')}" for each in method.calls}
            self._sources[f".{method.name}"] = {method.name}
        for method in methods:
            # A batch's call of log() is put off until the step's end.
            calls[method.name] |= method.calls - {"log"} | {".__call__"}
        for method in *methods, *helpers:
            for name, each in method.sources.items():
                self._sources[name] |= each
            for name, each in method.operands.items():
                self._operands[name] |= set() if name in method.temporary else each
        starts = {each.name for each in methods if each.name == _START and each.reads_batch}
        in_training = reach(calls, _LOSS_HOOKS | starts)
        in_batches = in_training | reach(calls, _EVALUATION_HOOKS)
        called = [each for each in methods if each.name in in_batches]
        tested = set[str]().union(*(each.tested for each in called))
        called += (each for each in helpers if f"helper {each.name}" in in_batches)
        self.in_loss = reach(self._sources, _LOSS_HOOKS)
        """The loss depends on these."""
        self.restarted = set[str]().union(*(each.restarts for each in called))
        self.restarted &= set[str]().union(*(each.grown for each in called))
        """Batches add to these, and a batch may begin them anew."""
        self.deciding = tested & {name for each in methods for name in each.strides}
        """These count calls, and a batch does one thing or another by them."""
        self.strides = {
            name: stride
            for each in methods
            for name, stride in each.strides.items()
            if each.name in in_training and name in tested - self.restarted
        }
        self._inputs: dict[str, set[str]] = {}

    def inputs_of(self, name: str) -> set[str]:
        """What the values depend on that are added or assigned to the attribute."""
        if name not in self._inputs:
            self._inputs[name] = reach(self._sources, self._operands.get(name, ()))
        return self._inputs[name]

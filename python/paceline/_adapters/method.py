"""Where the values of attributes go in one method, as far as its source shows it.

Attributes and methods go by their names, whichever object has them. A method of another object has
a dot before its name. What only decides whether a statement runs has a question mark.
"""

import ast
import copy
from collections import Counter, defaultdict
from typing import NamedTuple

GROWING_CALLS = {"append", "appendleft", "extend", "update", "add", "setdefault"}
ADDING_CALLS = {"add_", "sub_", "index_add_", "scatter_add_"}
EMPTYING_CALLS = {"pop", "popleft", "clear", "zero_", "fill_"}
_MERGING_CALLS = {"max": "max", "maximum": "max", "min": "min", "minimum": "min"}
_MERGING_CALLS |= dict.fromkeys(["cat", "concat", "concatenate", "append", "vstack"], "join")
_BACKWARD_CALLS = {"backward", "manual_backward"}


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


def _chain(node: ast.AST) -> list[str]:
    """As `a` and `b` in `self.a[key].b`."""
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return []
    return _chain(node.value) + ([node.attr] if isinstance(node, ast.Attribute) else [])


def _callee(call: ast.Attribute) -> str:
    owner = getattr(call.value, "func", call.value)
    return call.attr if getattr(owner, "id", "") in ("self", "super") else f".{call.attr}"


def _loss_in(node: ast.AST) -> list[ast.AST]:
    """Of a dict, Lightning trains on this item alone."""
    pairs = zip(getattr(node, "keys", ()), getattr(node, "values", ()), strict=False)
    return [each for key, each in pairs if getattr(key, "value", "") == "loss"]


def _is_last_item(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and ast.unparse(node.slice) == "-1"


def _asks_for_presence(test: ast.AST) -> bool:
    """Such a test only chooses between making a value and going on with it."""
    if isinstance(test, ast.UnaryOp):
        return _asks_for_presence(test.operand)
    if isinstance(test, ast.BoolOp):
        return all(map(_asks_for_presence, test.values))
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.In | ast.NotIn):
        return _root(test.left) != "self"
    if isinstance(test, ast.Compare):
        return isinstance(test.ops[0], ast.Is | ast.IsNot)
    return getattr(getattr(test, "func", None), "id", "") == "hasattr"


def resolve_aliases(method: ast.AST) -> None:
    """After `stats = self.stats`, it turns `stats[key]` into `self.stats[key]`."""
    nodes = list(ast.walk(method))
    stores = Counter(e.id for e in nodes if isinstance(e, ast.Name) and type(e.ctx) is ast.Store)
    aliases = {
        name: each.value
        for each in nodes
        if isinstance(each, ast.Assign) and _root(each.value) == "self"
        if stores[name := getattr(each.targets[0], "id", "")] == 1
    }
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript):
            node.value = copy.deepcopy(aliases.get(getattr(node.value, "id", ""))) or node.value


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


class _Place(NamedTuple):
    tests: frozenset[str] = frozenset()
    """What the conditions around a statement read."""
    may_make: bool = False
    is_once: bool = True
    """It runs once in each call of the method while the model trains."""
    is_certain: bool = True


class Method:
    def __init__(self, syntax: ast.AST, name: str) -> None:
        self.name, self.temporary = name, _begun_anew(syntax)
        self.calls: set[tuple[str, str]] = set()
        """Each has the attribute of `self` that it goes through, if any, and the method."""
        self.sources: dict[str, set[str]] = defaultdict(set)
        """What goes into each attribute, and into the method's result."""
        self.operands: dict[str, set[str]] = defaultdict(set)
        """What it adds or appends to each, or assigns to it."""
        self.grown: set[str] = set()
        """It adds or appends to these."""
        self.restarts: set[str] = set()
        """It gives these, or items of them, a value that is no sum."""
        self.strides: dict[str, int] = {}
        """It adds this number to each, once in every call."""
        self.tested: set[str] = set()
        self.deciders: dict[str, set[str]] = defaultdict(set)
        """What decides whether it assigns each, or calls one of its methods."""
        self.dividends: dict[str, set[str]] = defaultdict(set)
        """What it divides by each."""
        nodes = list(ast.walk(syntax))
        self.reads_batch = any(getattr(each, "id", "") == "batch" for each in nodes)
        results = {ast.dump(each) for each in nodes if isinstance(each, ast.Return)}
        self._has_one_result = len(results) == 1
        self._locals: dict[str, set[str]] = defaultdict(set)
        self._with_loss: set[str] = set()
        self._appended: dict[str, set[str]] = {}
        self._follow(syntax, _Place())
        self.restarts -= self.temporary
        self.grown -= self.temporary

    def _reads(self, node: ast.AST) -> set[str]:
        inner, own = _loss_in(node) or list(ast.iter_child_nodes(node)), set()
        if isinstance(node, ast.Name):
            own = self._locals[node.id]
        elif isinstance(node, ast.Attribute) and _root(node) == "self":
            own = self.sources[node.attr] if node.attr in self.temporary else {node.attr}
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            inner = [node.func.value, *node.args, *node.keywords]
            own = {_callee(node.func), ".__call__"} if _root(node.func) == "self" else set()
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "self":
            own = {"forward"}
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name):
            inner = [node.value]
        elif _is_last_item(node) and attribute_under(node) in self._appended:
            return set(self._appended[attribute_under(node)])
        return own.union(*map(self._reads, inner))

    def _follow(self, node: ast.AST, place: _Place) -> None:
        self._note(node, place)
        if isinstance(node, ast.If) and _asks_for_presence(node.test):
            place = _Place(place.tests, True, False, False)
        elif isinstance(node, ast.If | ast.While):
            self.tested |= (reads := {each.lstrip("?") for each in self._reads(node.test)})
            is_once = place.is_once and getattr(node.test, "attr", "") == "training"
            place = _Place(place.tests | {f"?{e}" for e in reads}, place.may_make, is_once, False)
        elif isinstance(node, ast.For | ast.ExceptHandler | ast.match_case):
            place = place._replace(is_once=False, is_certain=False)
        # A loop's second turn shows what one turn hands to the next.
        for _ in range(2 if isinstance(node, ast.For | ast.While) else 1):
            for each in ast.iter_child_nodes(node):
                self._follow(each, place)

    def _note(self, node: ast.AST, place: _Place) -> None:
        if isinstance(node, ast.Return) and node.value is not None:
            tests = () if self._has_one_result else place.tests
            self.sources[self.name] |= self._reads(node.value).union(tests)
        elif isinstance(node, ast.Assign):
            reads = self._reads(node.value)
            for target in node.targets:
                for each in getattr(target, "elts", [target]):
                    self._note_assignment(each, node.value, reads, place)
        elif isinstance(node, ast.AugAssign):
            self._note_change(node.target, self._reads(node.value) | place.tests)
            self._note_stride(node.target, node.op, node.value, place)
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
            self._note_assignment(node.target, node.value, self._reads(node.value), place)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            for name in self._reads(node.right):
                self.dividends[name] |= self._reads(node.left)
        elif isinstance(node, ast.For):
            names = (each.id for each in ast.walk(node.target) if isinstance(each, ast.Name))
            self._locals |= {name: self._reads(node.iter) for name in names}
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            self._note_call(node, node.func, place)

    def _note_stride(self, target: ast.AST, sign: ast.AST, step: ast.AST, place: _Place) -> None:
        is_whole = isinstance(target, ast.Attribute) and isinstance(sign, ast.Add)
        if is_whole and place.is_once and type(stride := getattr(step, "value", None)) is int:
            self.strides[attribute_under(target)] = stride

    def _note_sources(self, target: ast.AST, reads: set[str]) -> None:
        for name in {*_chain(target), attribute_under(target)} - {""}:
            self.sources[name] |= reads
        key, root = getattr(getattr(target, "slice", None), "value", "loss"), _root(target)
        if root not in ("", "self") and (root not in self._with_loss or key == "loss"):
            self._locals[root] = self._locals[root] | reads

    def _note_change(self, target: ast.AST, reads: set[str]) -> None:
        self._note_sources(target, reads)
        self.operands[attribute_under(target)] |= reads
        self.grown.add(attribute_under(target))

    def _note_assignment(
        self, target: ast.AST, value: ast.AST, reads: set[str], place: _Place
    ) -> None:
        name = attribute_under(target)
        if name and (adds_to(value, name) or merge_in(value, name)):
            uses = sum(getattr(each, "attr", "") == name for each in ast.walk(value))
            is_pure = uses == 1 or not adds_to(value, name)
            self._note_change(target, reads - ({name} if is_pure else set()) | place.tests)
            if isinstance(value, ast.BinOp):
                self._note_stride(target, value.op, value.right, place)
            return
        if isinstance(target, ast.Name):
            self._locals |= {target.id: set()} if place.is_certain else {}
            self._with_loss |= {target.id} if _loss_in(value) else set()
        self._note_sources(target, reads | place.tests)
        # TRL notes a running total so, beside the lists that it appends to.
        if not (isinstance(target, ast.Subscript) and isinstance(value, ast.List)):
            self.operands[name] |= reads | place.tests
            self.deciders[name] |= place.tests
            self.restarts |= set() if place.may_make else {name}

    def _note_call(self, call: ast.Call, function: ast.Attribute, place: _Place) -> None:
        through = _chain(function.value)[:1] if _root(function) == "self" else []
        self.calls.add(("".join(through), _callee(function)))
        self.deciders["".join(through)] |= place.tests
        reads = set(place.tests).union(*map(self._reads, [*call.args, *call.keywords]))
        if function.attr in _BACKWARD_CALLS:
            self.sources["backward"] |= reads | self._reads(function.value)
        elif _root(function) in ("np", "numpy", "torch"):
            return
        elif function.attr in EMPTYING_CALLS:
            self.restarts.add(attribute_under(function.value))
        elif function.attr in GROWING_CALLS | ADDING_CALLS:
            self._note_change(function.value, reads)
            if function.attr == "append":
                self._appended.setdefault(attribute_under(function.value), set()).update(reads)
        elif function.attr.endswith("_"):
            self._note_sources(function.value, reads)

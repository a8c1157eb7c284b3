"""What the code of a callback or a module shows of how it treats its attributes and arguments."""

import ast
import dis
import functools
import inspect
import math
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import numpy as np
import torch

from paceline._adapters.method import (
    ADDING_CALLS,
    EMPTYING_CALLS,
    GROWING_CALLS,
    Method,
    adds_to,
    attribute_under,
    merge_in,
    resolve_aliases,
)
from paceline._adapters.patching import is_from

FRAMEWORKS = {"builtins", "torch", "transformers", "lightning", "pytorch_lightning", "torchmetrics"}
FRAMEWORKS |= {"lightning_fabric", "abc", "typing"}

_CHANGING_CALLS = GROWING_CALLS | EMPTYING_CALLS
NAMES_IN_FORMULAS: dict[str, Any] = {"math": math, "np": np, "numpy": np, "torch": torch}
NAMES_IN_FORMULAS |= {each.__name__: each for each in (abs, float, int, len, max, min, round, sum)}
# A formula is computed again on every worker, so its calls must have no other effect.
_PURE_CALLS = {"mean", "median", "std", "var", "sum", "max", "min", "sqrt", "exp", "log", "item"}
_PURE_CALLS |= {"stack", "cat", "tensor", "array", "float", "values"}


@dataclass
class Writes:
    """Names of attributes, whichever object has them."""

    counted: set[str] = field(default_factory=set)
    """The code adds to these, or to their items."""
    changed: set[str] = field(default_factory=set)
    """It changes these in place."""
    collecting: set[str] = field(default_factory=set)
    """It appends to these or to their items, or makes them empty lists."""
    carried: set[str] = field(default_factory=set)
    """A method reads these and then assigns them, or multiplies them in place."""
    formulas: dict[str, list[CodeType]] = field(default_factory=dict)
    """How a method computes these from other attributes alone, as a mean from a sum."""
    merges: dict[str, str] = field(default_factory=dict)
    """It gives these their own "max" or "min" with something else, or "join"s rows to them."""
    methods: list[Method] = field(default_factory=list)

    def include(self, other: "Writes") -> None:
        self.counted |= other.counted
        self.changed |= other.changed
        self.collecting |= other.collecting
        self.carried |= other.carried
        self.merges |= other.merges
        self.methods += other.methods
        for name, codes in other.formulas.items():
            self.formulas[name] = [*self.formulas.get(name, ()), *codes]

    @property
    def gathering(self) -> set[str]:
        return self.counted | self.changed | self.carried


def _note(node: ast.AST, writes: Writes) -> None:
    if isinstance(node, ast.AugAssign):
        writes.changed.add(name := attribute_under(node.target))
        writes.counted |= {name} if isinstance(node.op, ast.Add | ast.Sub) else set()
    elif isinstance(node, ast.Assign):
        names = set(map(attribute_under, node.targets))
        writes.counted |= {name for name in names if adds_to(node.value, name)}
        writes.collecting |= names if getattr(node.value, "elts", None) == [] else set()
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        writes.changed.add(attribute_under(node))
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        name, method = attribute_under(node.func.value), node.func.attr
        writes.changed |= {name} if method in _CHANGING_CALLS or method.endswith("_") else set()
        writes.collecting |= {name} if method in GROWING_CALLS else set()
        writes.counted |= {name} if method in ADDING_CALLS else set()


def _carried_by(method: ast.AST) -> set[str]:
    lines: dict[type, dict[str, int]] = {ast.Load: {}, ast.Store: {}, ast.Del: {}}
    for node in ast.walk(method):
        if isinstance(node, ast.Attribute):
            first = lines[type(node.ctx)]
            first[node.attr] = min(node.lineno, first.get(node.attr, node.lineno))
    read = lines[ast.Load]
    return {name for name, line in lines[ast.Store].items() if read.get(name, line + 1) <= line}


def _scaled_by(method: ast.AST) -> Iterator[str]:
    """As a moving average is, which is no sum though it is added to."""
    for node in ast.walk(method):
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult):
            yield attribute_under(node.target)
        elif isinstance(node, ast.Attribute) and node.attr in ("mul_", "lerp_"):
            yield attribute_under(node.value)


def _note_assignments(method: ast.AST, writes: Writes) -> None:
    """`writes` has the rest of what the method does."""
    for node in ast.walk(method):
        if not isinstance(node, ast.Assign) or not isinstance(node.targets[0], ast.Attribute):
            continue
        name, parts = node.targets[0].attr, list(ast.walk(node.value))
        if merge := merge_in(node.value, name):
            writes.merges[name] = merge
        read = {each.attr for each in parts if isinstance(each, ast.Attribute)}
        called = (each.func for each in parts if isinstance(each, ast.Call))
        is_pure = all(
            isinstance(e, ast.Name) or getattr(e, "attr", 0) in _PURE_CALLS for e in called
        )
        names = {each.id for each in parts if isinstance(each, ast.Name)} - {"self"}
        is_derived = name not in read and read & writes.gathering
        if is_derived and is_pure and names <= NAMES_IN_FORMULAS.keys():
            code = compile(ast.Expression(node.value), "<formula>", "eval")
            writes.formulas.setdefault(name, []).append(code)


def syntax_of(function: Any) -> ast.AST | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None


def _own_methods(kind: type) -> Iterator[tuple[str, Any]]:
    """Those that no framework has defined, the subclass's first."""
    for each in kind.__mro__:
        for name, member in () if is_from(each, FRAMEWORKS) else vars(each).items():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            if inspect.isfunction(function):
                yield name, function


@functools.cache
def writes_of(kind: type) -> Writes:
    writes = Writes()
    for name, function in _own_methods(kind):
        if name != "__init__" and (method := syntax_of(function)) is not None:
            resolve_aliases(method)
            own, scaled = Writes(methods=[Method(method, name)]), set(_scaled_by(method))
            for node in ast.walk(method):
                _note(node, own)
            own.counted, own.carried = own.counted - scaled, _carried_by(method) | scaled
            for names in own.counted, own.changed, own.collecting, own.carried:
                names.difference_update(own.methods[0].temporary)
            _note_assignments(method, own)
            writes.include(own)
    return writes


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str))
    return {*code.co_names, *code.co_freevars, *texts}.union(*inner)


def overrides(owner: Any, hooks: Collection[str]) -> bool:
    return any(name in hooks for name, _ in _own_methods(type(owner)))


def mentions(owner: Any, hooks: Collection[str], names: Collection[str]) -> bool:
    """Tells whether one of the owner's own hooks has one of the names, or a method that it calls.

    A decorator counts too.
    """
    methods = list(_own_methods(type(owner)))
    found, size = set(hooks), 0
    while len(found) > size:
        size = len(found)
        for function in [function for name, function in methods if name in found]:
            for each in function, inspect.unwrap(function):
                found |= _names_in(each.__code__)
    return not found.isdisjoint(names)


def reads_argument(owner: Any, hook: str, position: int) -> bool:
    """`position` counts from the first argument after `self`."""
    for function in (inspect.unwrap(f) for name, f in _own_methods(type(owner)) if name == hook):
        code = function.__code__
        is_named = position + 1 < code.co_argcount
        if not is_named and not code.co_flags & inspect.CO_VARARGS:
            continue
        name = code.co_varnames[
            position + 1 if is_named else code.co_argcount + code.co_kwonlyargcount
        ]
        loads = (each.argval for each in dis.get_instructions(code) if "LOAD_FAST" in each.opname)
        # One instruction may load two variables.
        is_loaded = any(name in (each if isinstance(each, tuple) else [each]) for each in loads)
        if is_loaded or name in code.co_cellvars:
            return True
    return False

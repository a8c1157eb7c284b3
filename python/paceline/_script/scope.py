"""What the names in a function stand for, by the objects that exist now."""

import ast
import contextlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

from paceline._script import source

UNKNOWN = object()
# The key of a random generator's state, whose holder is the generator under any of its names.
GENERATOR_STATE = "(state)"


@dataclass(frozen=True)
class Variable:
    """A name, an attribute or an item. Two spellings of one attribute are equal."""

    holder_id: int
    key: Any
    holder: Any = field(compare=False)
    node: ast.AST = field(compare=False)

    @property
    def label(self) -> str:
        return ast.unparse(self.node)

    def read(self) -> Any:
        """A function's own variable has a value only while the function runs."""
        if self.key == GENERATOR_STATE:
            return self.holder
        if not isinstance(self.holder, Scope):
            return _look_up(self.holder, self.key)
        running = (each for each in source.frames() if each.f_code is self.holder.code)
        return next((source.locals_of(f).get(self.key, UNKNOWN) for f in running), UNKNOWN)


def _look_up(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, key, UNKNOWN)
    if isinstance(holder, list):
        return (
            holder[key] if isinstance(key, int) and -len(holder) <= key < len(holder) else UNKNOWN
        )
    value = inspect.getattr_static(holder, key, UNKNOWN)
    # The frameworks' modules keep their members in these.
    for name in ("_modules", "_sub_layers", "_buffers") if value is UNKNOWN else ():
        members = inspect.getattr_static(holder, name, None)
        if isinstance(members, dict) and key in members:
            return members[key]
    return value


def bound(holder: Any, name: str) -> Any:
    """Returns a method bound to its object, and any other attribute as it is."""
    value = _look_up(holder, name)
    is_method = isinstance(value, FunctionType) and value is _look_up(type(holder), name)
    return MethodType(value, holder) if is_method else value


class Scope:
    """One call of a function, or the top of a module."""

    def __init__(self, code: CodeType, names: dict[str, Any], values: Mapping[str, Any]) -> None:
        self.code, self._globals = code, names
        self._own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.values = dict(values)
        """The objects that its names are known to hold."""

    @staticmethod
    def of_call(function: FunctionType) -> "Scope":
        code, values = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                values[name] = cell.cell_contents
        return Scope(code, function.__globals__, values)

    def variable(self, node: ast.AST) -> Variable | None:
        holder: Any
        if isinstance(node, ast.Name):
            is_own = node.id in self._own and self.code.co_flags & inspect.CO_OPTIMIZED
            holder, key = self if is_own else self._globals, node.id
        elif isinstance(node, ast.Attribute):
            holder, key = self.value(node.value), node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            holder, key = self.value(node.value), node.slice.value
            holder = holder if isinstance(holder, dict | list) else UNKNOWN
        else:
            return None
        return None if holder is UNKNOWN else Variable(id(holder), key, holder, node)

    def value(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and node.id in self.values:
            return self.values[node.id]
        variable = self.variable(node)
        if variable is None or variable.holder is self:
            return UNKNOWN
        if isinstance(node, ast.Attribute):
            return bound(variable.holder, node.attr)
        return variable.read()

"""Finds a variable of the script that carries a value from turn to turn into the training.

A counter such as `global_step` would start again in a restarted worker, and a hidden state would
pass between micro-batches that no plain loop has next to each other. The source names the suspects,
and one is refused once its value is seen to change.
"""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from paceline._errors import Refusal
from paceline._guards.dataflow import Flow, variable_of, variables_in
from paceline._guards.members import holds
from paceline._replica.replica import Replica

_MISSING = object()


class LoopItems(NamedTuple):
    """The classes of what the two loops yield."""

    step: type
    batch: type


def _value_of(variable: str, frame: FrameType) -> Any:
    """It runs none of the script's code, as a property would."""
    name, *attributes = variable.split(".")
    value = frame.f_locals.get(name, frame.f_globals.get(name, _MISSING))
    for attribute in attributes:
        value = inspect.getattr_static(value, attribute, _MISSING)
    return value


def _enclosing(frame: FrameType) -> list[ast.For | ast.FunctionDef]:
    """The function and the loops that the frame is in, from the inside out."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):
        return []
    found: list[ast.For | ast.FunctionDef] = []
    for node in ast.walk(tree):
        is_block = isinstance(node, ast.For | ast.FunctionDef)
        if is_block and node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            found = [node] if isinstance(node, ast.FunctionDef) else [node, *found]
    return found


def _script_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("paceline."):
            yield frame
        frame = frame.f_back


class Variables:
    def __init__(self, replica: Replica, items: LoopItems) -> None:
        self._replica, self._items = replica, items
        self._suspects: dict[CodeType, dict[str, bool]] | None = None
        self._first: dict[tuple[CodeType, str], object] = {}

    def begin_loop(self) -> None:
        self._suspects = None
        self._first.clear()

    def before_backward(self) -> None:
        if self._suspects is None:
            self._suspects = self._find_suspects()
        for frame in _script_frames() if self._suspects else ():
            for name, in_passes in self._suspects.get(frame.f_code, {}).items():
                content = self._content(_value_of(name, frame))
                first = self._first.setdefault((frame.f_code, name), content)
                if content != first and content is not None:
                    raise Refusal(self._advice(name, in_passes))

    def _advice(self, name: str, in_passes: bool) -> str:
        if in_passes:
            return (
                f"the inner loop carries the variable {name} from one micro-batch to the next and "
                "into the training, but any worker may compute any of them; start a hidden state "
                "anew in each, and count with step.number or in a buffer"
            )
        keep = "" if self._replica.handle.is_async else ", or keep it in an object in state="
        return (
            f"the loop carries the variable {name} from step to step and into the training, but a "
            f"restarted worker would start it again; derive it from step.number in every step{keep}"
        )

    def _content(self, value: Any) -> object:
        """None for what is neither a number nor a tensor."""
        if isinstance(value, tuple | list):
            return [each for each in map(self._content, value) if each is not None] or None
        if self._replica.framework.is_readable(value):
            return self._replica.framework.bytes_of([value])
        return repr(value) if isinstance(value, int | float | np.number) else None

    def _find_suspects(self) -> dict[CodeType, dict[str, bool]]:
        """Each comes with whether it passes between micro-batches."""
        suspects, reaching, in_passes = {}, set(), True
        for frame in _script_frames():
            found: dict[str, bool] = {}
            passed_on = [
                (frame.f_lineno, n) for n, v in frame.f_locals.items() if id(v) in reaching
            ]
            for block in _enclosing(frame):
                items = self._items_of(block, frame)
                if isinstance(block, ast.For) and not items:
                    continue
                flow = Flow(block.body, items, passed_on, lambda n, f=frame: self._is_of_job(n, f))
                found = dict.fromkeys(self._carried(block, flow, frame), in_passes) | found
                if found:
                    suspects[frame.f_code] = found
                if self._items.step in items.values():
                    return suspects
                in_passes &= self._items.batch not in items.values()
                reaching = {id(_value_of(each.variable, frame)) for each in flow.reaching}
        # No loop over the steps was found, so these functions may not run once in each.
        return {}

    def _items_of(self, block: ast.For | ast.FunctionDef, frame: FrameType) -> dict[str, type]:
        names = variables_in(block.target, ast.Store) if isinstance(block, ast.For) else ()
        kinds = {name: type(_value_of(name, frame)) for name in names}
        return {name: kind for name, kind in kinds.items() if kind in self._items}

    def _carried(self, block: ast.For | ast.FunctionDef, flow: Flow, frame: FrameType) -> list[str]:
        names = flow.carried()
        if isinstance(block, ast.FunctionDef):
            own = (*frame.f_code.co_varnames, *frame.f_code.co_cellvars)
            names = {name for name in names if name not in own}
        else:
            targets = list(variables_in(block.target, ast.Store))
            names = {name for name in names if name.partition(".")[0] not in targets}
            is_counted = variable_of(getattr(block.iter, "func", block)) == "enumerate"
            if is_counted and any(each.variable == targets[0] for each in flow.reaching):
                names.add(targets[0])
        return sorted(name for name in names if not self._is_saved(name, frame))

    def _is_of_job(self, variable: str, frame: FrameType) -> bool:
        value, replica = _value_of(variable, frame), self._replica
        return any(
            value is each for each in (*replica.optimizers, *replica.schedulers, *replica.modules)
        )

    def _is_saved(self, variable: str, frame: FrameType) -> bool:
        """It is in an object of the state, or such an object loads it."""
        owners, names = self._replica.owners, variable.split(".")
        bases = (".".join(names[:end]) for end in range(1, len(names)))
        if any(holds(owners, _value_of(base, frame), 1) for base in bases):
            return True
        loads = (getattr(o, n, None) for o in owners for n in self._replica.framework.load_names)
        codes = [each.__code__ for each in loads if hasattr(each, "__code__")]
        wanted = set(names) - {"self"}
        return any(wanted <= {*code.co_names, *code.co_freevars} for code in codes)

"""Finds a variable of the script that carries a value from turn to turn into the training.

A counter such as `global_step` would start again in a restarted worker, and a hidden state would
pass between micro-batches that no plain loop has next to each other. The source names the suspects,
and one is refused once its value is seen to change.
"""

import ast
import functools
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from paceline._errors import Refusal
from paceline._guards.dataflow import Flow, variable_of, variables_in
from paceline._guards.frames import Block, Frame, script_frames
from paceline._guards.members import holds
from paceline._replica.replica import Replica

# For each function, its suspects, and whether each passes between micro-batches.
_Suspects = dict[CodeType, dict[str, bool]]


class LoopItems(NamedTuple):
    """The classes of what the two loops yield."""

    step: type
    batch: type


class Variables:
    def __init__(self, replica: Replica, items: LoopItems) -> None:
        self._replica, self._items = replica, items
        self._suspects: _Suspects | None = None
        self._first: dict[tuple[CodeType, str], object] = {}

    def begin_loop(self) -> None:
        self._suspects = None
        self._first.clear()

    def before_backward(self) -> None:
        if self._suspects is None:
            self._suspects = self._find_suspects()
        for frame in script_frames() if self._suspects else ():
            for name, in_passes in self._suspects.get(frame.code, {}).items():
                content = self._content(frame.value_of(name))
                first = self._first.setdefault((frame.code, name), content)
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

    def _find_suspects(self) -> _Suspects:
        """Goes out from the call of batch.backward() to the loop over the steps."""
        suspects: _Suspects = {}
        taken: list[Any] = []
        in_passes = True
        for frame in script_frames():
            passed_on = [(frame.line, name) for name in frame.arguments_that_hold(taken)]
            is_of_job, taken = functools.partial(self._is_of_job, frame), []
            for block in frame.blocks:
                items = self._items_of(block, frame)
                if isinstance(block, ast.For) and not items:
                    continue
                flow = Flow(block.body, items, passed_on, is_of_job)
                for name in self._carried(block, flow, frame):
                    suspects.setdefault(frame.code, {}).setdefault(name, in_passes)
                if self._items.step in items.values():
                    return suspects
                in_passes &= self._items.batch not in items.values()
                reaching = {each.variable for each in flow.reaching}
                taken = [frame.value_of(name) for name in frame.parameters if name in reaching]
        # No loop over the steps was found, so these functions may not run once in each.
        return {}

    def _items_of(self, block: Block, frame: Frame) -> dict[str, type]:
        names = variables_in(block.target, ast.Store) if isinstance(block, ast.For) else ()
        kinds = {name: type(frame.value_of(name)) for name in names}
        return {name: kind for name, kind in kinds.items() if kind in self._items}

    def _carried(self, block: Block, flow: Flow, frame: Frame) -> list[str]:
        names = flow.carried()
        if isinstance(block, ast.FunctionDef):
            names -= {*frame.code.co_varnames, *frame.code.co_cellvars}
        else:
            targets = list(variables_in(block.target, ast.Store))
            names = {name for name in names if name.partition(".")[0] not in targets}
            is_counted = variable_of(getattr(block.iter, "func", block)) == "enumerate"
            if is_counted and any(each.variable == targets[0] for each in flow.reaching):
                names.add(targets[0])
        return sorted(name for name in names if not self._is_saved(name, frame))

    def _is_of_job(self, frame: Frame, variable: str) -> bool:
        replica = self._replica
        groups = [group for o in replica.optimizers for group in getattr(o, "param_groups", ())]
        own = *replica.optimizers, *groups, *replica.schedulers, *replica.modules
        return id(frame.value_of(variable)) in map(id, own)

    def _is_saved(self, variable: str, frame: Frame) -> bool:
        """It is in an object of the state, or such an object loads it."""
        owners, names = self._replica.owners, variable.split(".")
        bases = (".".join(names[:end]) for end in range(1, len(names)))
        if any(holds(owners, frame.value_of(base), 1) for base in bases):
            return True
        loads = (getattr(o, n, None) for o in owners for n in self._replica.framework.load_names)
        codes = [code for each in loads if (code := getattr(each, "__code__", None))]
        return any({*names} - {"self"} <= {*code.co_names, *code.co_freevars} for code in codes)

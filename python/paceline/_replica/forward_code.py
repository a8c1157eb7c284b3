"""Which attributes the code of a model's forward pass mentions and assigns.

It goes by the code alone, so that every worker finds the same, whatever it has run so far.
"""

import contextlib
import dis
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_FILLS = ("append", "extend", "insert", "update", "setdefault")


def _code_of(function: Any, depth: int = 4) -> Iterator[CodeType]:
    """A decorator keeps the method, and its own helpers, in its closure."""
    if inspect.isfunction(function) and depth > 0:
        yield function.__code__
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                yield from _code_of(cell.cell_contents, depth - 1)


def _loads_other_object(instruction: dis.Instruction) -> bool:
    loaded = instruction.argval
    last = loaded[-1] if isinstance(loaded, tuple) else loaded
    return instruction.opname.startswith(("LOAD_", "BINARY_")) and last != "self"


class ForwardCode:
    def __init__(self, classes: Iterable[type]) -> None:
        """Follows each name that is a method of any of the classes."""
        self.mentioned: set[str] = set()
        self.fills_containers = False
        self._assigned_in: dict[str, set[type]] = defaultdict(set)
        methods: dict[str, list[tuple[type, Any]]] = defaultdict(list)
        for kind in classes:
            for name, value in vars(kind).items():
                methods[name].append((kind, value.fget if isinstance(value, property) else value))
        methods.pop("__init__", None)
        names = ["forward", "__call__"]
        while names:
            for kind, function in methods.pop(names.pop(), ()):
                for code in _code_of(function):
                    names += self._read(kind, code)

    def _read(self, kind: type, code: CodeType) -> list[str]:
        """Returns the names that the code uses."""
        for before, each in itertools.pairwise(dis.get_instructions(code)):
            self.fills_containers |= each.opname == "STORE_SUBSCR" or each.argval in _FILLS
            if each.opname == "STORE_ATTR":
                self._assigned_in[each.argval].add(object if _loads_other_object(before) else kind)
        self.mentioned.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        inner = (each for each in code.co_consts if isinstance(each, CodeType))
        return [*code.co_names, *(name for each in inner for name in self._read(kind, each))]

    def assigns(self, module: object, attribute: str) -> bool:
        return isinstance(module, tuple(self._assigned_in.get(attribute, ())))

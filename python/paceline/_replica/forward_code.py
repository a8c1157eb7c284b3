"""Which attribute names the code of a model's forward pass reads and assigns.

It goes by the code alone, so that every worker finds the same, whatever it has run so far.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple


class Names(NamedTuple):
    mentioned: set[str]
    assigned: set[str]


def _methods_of(classes: Iterable[type]) -> dict[str, list[CodeType]]:
    methods = defaultdict(list)
    for kind in classes:
        for name, value in vars(kind).items():
            function = value.fget if isinstance(value, property) else value
            if inspect.isfunction(function) and name != "__init__":
                unwrapped = inspect.unwrap(function)
                methods[name].append(getattr(unwrapped, "__code__", function.__code__))
    return methods


def names_in_forward(classes: Iterable[type]) -> Names:
    """Follows each name that is a method of any of the classes."""
    methods, names = _methods_of(classes), Names(set(), set())
    pending = [*methods.pop("forward", ()), *methods.pop("__call__", ())]
    while pending:
        code = pending.pop()
        instructions = dis.get_instructions(code)
        names.assigned.update(each.argval for each in instructions if each.opname == "STORE_ATTR")
        names.mentioned.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        pending += (each for each in code.co_consts if isinstance(each, CodeType))
        pending += (each for name in code.co_names for each in methods.pop(name, ()))
    return names

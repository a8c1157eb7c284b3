"""Replaces parts of another framework, after checking that they are where we expect them."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from paceline._binding.handle import Handle
from paceline._errors import Refusal
from paceline._process.environment import is_supervised
from paceline._process.exit import fail_job

ABSENT: Any = object()


def refuse(reason: str) -> NoReturn:
    """Fails the job at once, also before this worker has made its own."""
    refusal = Refusal(reason)
    if is_supervised():
        fail_job(Handle(stream=True), refusal)
    raise refusal


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Sets attributes for a while, past any __setattr__ of their owner."""
    table = vars(owner)
    before = {name: table.get(name, ABSENT) for name in values}
    table.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is ABSENT:
                table.pop(name, None)
            else:
                table[name] = value


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the method that it replaces, and then the arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(stock, *arguments, **keywords)

    setattr(owner, name, wrapped)


def is_from(kind: Any, packages: Iterable[str]) -> bool:
    return str(getattr(kind, "__module__", "")).partition(".")[0] in packages


@functools.cache
def assigned_by(kind: type) -> frozenset[str]:
    """The attributes that the class's own methods assign."""
    inner = ("fset", "fget", "func")
    members = (getattr(each, name, each) for each in vars(kind).values() for name in inner)
    functions = filter(inspect.isfunction, map(inspect.unwrap, filter(callable, members)))
    steps = (step for each in functions for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def check_names(package: str, version: str, names: Mapping[type, str]) -> None:
    """Each class has its names in a text. A method may have its first parameters in brackets."""
    for kind, text in names.items():
        for entry in text.split():
            name, _, parameters = entry.rstrip(")").partition("(")
            wanted = list(filter(None, parameters.split(",")))
            if not hasattr(kind, name):
                fits = any(name in assigned_by(each) for each in kind.__mro__)
            elif wanted:
                found = list(inspect.signature(getattr(kind, name)).parameters)
                fits = found[1 : len(wanted) + 1] == wanted
            else:
                fits = True
            if not fits:
                refuse(
                    f"{package} {version} has no {kind.__name__}.{entry}, which Paceline's adapter "
                    f"needs; install a version of {package} that this Paceline's manual names, or "
                    "a newer Paceline"
                )

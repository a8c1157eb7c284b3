"""Points a Trainer or Lightning script that runs without its adapter to that."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_TRAINER = "start it with `python -m paceline.transformers`"
_LIGHTNING = 'import paceline.lightning, and give its Trainer strategy="paceline"'
_LIGHTNING_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def _remedy(frame: FrameType | None) -> str | None:
    while frame is not None:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("paceline._trainer"):
            return None
        if (module, function) == ("transformers.trainer", "train"):
            return _TRAINER
        if module in _LIGHTNING_MODULES and function == "fit":
            name = getattr(frame.f_locals["self"].strategy, "strategy_name", "")
            return None if name == "paceline" else _LIGHTNING
        frame = frame.f_back
    return None


def watch(loader_class: Any) -> None:
    """Both frameworks read a DataLoader from inside their loops, on any number of workers."""
    stock: Callable[[Any], Any] = loader_class.__iter__
    is_said = False

    @functools.wraps(stock)
    def iterate(loader: Any) -> Any:
        nonlocal is_said
        if not is_said and (remedy := _remedy(inspect.currentframe())):
            is_said = True
            print(
                "paceline: this script runs without Paceline's adapter, so a fault sends all "
                f"workers back to its own last save; {remedy}",
                file=sys.stderr,
            )
        return stock(loader)

    loader_class.__iter__ = iterate

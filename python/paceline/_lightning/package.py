"""The package that the script uses. `lightning` and `pytorch_lightning` have separate classes."""

import importlib
import importlib.util
import sys
from typing import Any

_IS_OLD_NAME = importlib.util.find_spec("lightning") is None or (
    "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
)
NAME = "pytorch_lightning" if _IS_OLD_NAME else "lightning.pytorch"
TOP_NAMES = ("lightning", "pytorch_lightning", "lightning_fabric")

pl: Any = importlib.import_module(NAME)


def part(name: str) -> Any:
    return importlib.import_module(f"{NAME}.{name}")

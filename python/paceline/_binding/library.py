"""Loads libpaceline, and holds what the generated declarations in abi.py are built from."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, ClassVar

# A signal that another thread has taken does not end a wait, so waits are this short.
WAIT_MS = 200


def _load() -> ctypes.CDLL:
    package = os.path.dirname(os.path.dirname(__file__))
    try:
        return ctypes.CDLL(os.path.join(package, "_native", "libpaceline.so"))
    except OSError as error:
        raise ImportError(f"cannot load libpaceline: {error}; install Paceline with pip") from None


_library = _load()


def declare(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    function = getattr(_library, name)
    function.restype, function.argtypes = result, parameters
    declared: Callable[..., Any] = function
    return declared


class Struct(ctypes.Structure):
    """A public struct, which starts with the values of its _INIT macro."""

    _defaults_: ClassVar[tuple[tuple[str, Any], ...]] = ()

    def __init__(self, **fields: Any) -> None:
        for name, value in self._defaults_:
            fields.setdefault(name, value)
        super().__init__(size=ctypes.sizeof(self), **fields)


def uint64_array(numbers: tuple[int, ...]) -> "ctypes.Array[ctypes.c_uint64]":
    return (ctypes.c_uint64 * len(numbers))(*numbers)


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address) if size else b"").cast("B")

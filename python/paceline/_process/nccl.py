"""Finding the NCCL that pip has installed with a framework."""

import contextlib
import ctypes
import os
import sys

_NAME = "libnccl.so.2"


def _load(path: str, mode: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL(path, mode))
    return False


def preload_nccl() -> None:
    """Loads the framework's NCCL, because libpaceline uses whichever one is loaded.

    PyTorch loads its own at once, but Paddle only on first use, from a folder that the system does
    not search.
    """
    if _load(_NAME, os.RTLD_NOLOAD):
        return
    for folder in sys.path:
        if _load(os.path.join(folder, "nvidia/nccl/lib", _NAME), os.RTLD_LOCAL):
            return

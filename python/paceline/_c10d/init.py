"""`init_process_group` and `new_group` in a worker. `_process/collectives.py` says what for."""

import inspect
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlparse

from torch import distributed

from paceline._process import collectives

# These ask things of a real backend.
_BACKEND_ONLY = ("pg_options", "device_id")


def _named(function: Callable[..., Any], arguments: Any, keywords: Any) -> dict[str, Any]:
    return dict(inspect.signature(function).bind(*arguments, **keywords).arguments)


def _for_stand_in(given: dict[str, Any]) -> dict[str, Any]:
    """Our backend makes the stand-ins."""
    from paceline._c10d import backend

    backend.register()
    kept = {name: value for name, value in given.items() if name not in _BACKEND_ONLY}
    return kept | {"backend": backend.NAME}


def _number(name: str, given: dict[str, Any]) -> int:
    """PyTorch takes the rank and the size from an argument, the URL or the environment."""
    if given.get(name, -1) not in (-1, None):
        return int(given[name])
    in_url = parse_qs(urlparse(given.get("init_method") or "").query).get(name)
    return int(in_url[0] if in_url else os.environ.get(name.upper(), "-1"))


def _port(given: dict[str, Any]) -> str | None:
    url = urlparse(given.get("init_method") or "env://")
    if given.get("store") is not None:
        return None
    return os.environ.get("MASTER_PORT") if url.scheme == "env" else url.netloc.rpartition(":")[2]


def init_process_group(plain: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    given = _named(plain, arguments, keywords)
    rank, size = _number("rank", given), _number("world_size", given)
    if collectives.is_late(size):
        place = {"init_method": None, "rank": rank, "world_size": size}
        return plain(**_for_stand_in(given) | place | {"store": distributed.HashStore()})
    collectives.note_rendezvous(rank, size, _port(given))
    return plain(*arguments, **keywords)


def new_group(plain: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if distributed.is_initialized() and collectives.is_late(distributed.get_world_size()):
        return plain(**_for_stand_in(_named(plain, arguments, keywords)))
    return plain(*arguments, **keywords)

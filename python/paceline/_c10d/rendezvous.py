"""Hooks into the rendezvous of `init_process_group`, in a worker.

PyTorch's store takes any caller, and listens on every interface whatever address it is given. In a
job that has only one machine, it is kept on loopback. PyTorch calls `install` as a plugin when it
is imported, so this covers stock scripts too.
"""

import contextlib
import functools
import importlib
import ipaddress
import os
import socket
from typing import Any

import torch.distributed
import torch.utils.data


def _listen_on_loopback(host: str, port: int) -> socket.socket | None:
    """Returns None for another address, or if the port is taken, as by a shared store."""
    with contextlib.suppress(ValueError, OSError):
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        if address.is_loopback:
            return socket.create_server(
                (str(address), port), family=family, backlog=socket.SOMAXCONN
            )
    return None


def _open_store(
    host_name: str,
    port: int,
    world_size: int | None = None,
    is_master: bool = False,
    *more: Any,
    **keywords: Any,
) -> Any:
    if is_master and (listener := _listen_on_loopback(host_name, port)):
        port = listener.getsockname()[1]
        keywords["master_listen_fd"] = listener.detach()
    return torch.distributed.TCPStore(host_name, port, world_size, is_master, *more, **keywords)


def _redirect(name: str) -> None:
    """Sends a function's calls through `_c10d/init.py`, which loads the library only then."""
    plain = getattr(torch.distributed, name)

    @functools.wraps(plain)
    def redirected(*arguments: Any, **keywords: Any) -> Any:
        from paceline._c10d import init

        return getattr(init, name)(plain, *arguments, **keywords)

    for suffix in ("", ".distributed_c10d", ".device_mesh"):
        module = importlib.import_module(f"torch.distributed{suffix}")
        if getattr(module, name, None) is plain:
            setattr(module, name, redirected)


@functools.cache
def install() -> None:
    if not torch.distributed.is_available():
        return
    if os.environ.get("PACELINE_BROKER"):
        _redirect("init_process_group")
        _redirect("new_group")
        if os.environ.get("RANK") == "0":
            from paceline._process import hint

            hint.watch(torch.utils.data.DataLoader)
    if os.environ.get("PACELINE_ALL_LOCAL") == "1":
        # In torch.distributed, a function of the same name hides this module.
        vars(importlib.import_module("torch.distributed.rendezvous"))["TCPStore"] = _open_store

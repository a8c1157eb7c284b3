"""Starting one program on several workers, under Paceline and under each peer."""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from trial import Trial

HERE = Path(__file__).resolve().parent


class Layout(NamedTuple):
    nodes: int
    workers: int  # On each node.
    # What runs a command on each node's host. Without these, all are on loopback.
    hosts: Sequence[Sequence[object]] = ()

    @property
    def size(self) -> int:
        return self.nodes * self.workers


# As in hosts.py.
FIRST_HOST, INTERFACE = "10.77.0.1", "eth0"


def under_paceline(
    trial: Trial, options: Namespace, layout: Layout, program: Sequence[object], *flags: object
) -> None:
    """Tensors are not encrypted, as with every peer."""
    paceline, job = options.build / "paceline", ["--dir", trial.folder / "job", *flags]
    if not layout.hosts:
        sizes = ["--nodes", layout.nodes, "--workers-per-node", layout.workers]
        trial.start(paceline, "run", *job, *sizes, "--", *program)
        return
    address = f"{FIRST_HOST}:7400"
    job += ["--insecure", "--listen", address, "--min-nodes", layout.nodes]
    trial.start(*layout.hosts[0], paceline, "coord", *job)
    for number, host in enumerate(layout.hosts):
        place = ["--coord", address, "--name", f"n{number}", "--dir", trial.folder / f"n{number}"]
        node = [paceline, "node", "--insecure", *place, "--workers", layout.workers]
        trial.start(*host, *node, "--", *program)


def start_rank(trial: Trial, layout: Layout, program: Sequence[object], rank: int) -> None:
    host = layout.hosts[rank // layout.workers] if layout.hosts else ()
    variables = {"RANK": str(rank), "WORLD_SIZE": str(layout.size)}
    trial.start(*host, *program, GLOO_SOCKET_IFNAME=INTERFACE if host else "lo", **variables)


def unsupervised(trial: Trial, layout: Layout, program: Sequence[object]) -> None:
    for rank in range(layout.size):
        start_rank(trial, layout, program, rank)


def under_torchrun(
    trial: Trial, options: Namespace, layout: Layout, program: Sequence[object]
) -> None:
    flags = ["--nproc-per-node", layout.size, "--max-restarts", 1000, "--monitor-interval", 0.01]
    flags += ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--rdzv-id", "bench"]
    flags += ["--rdzv-endpoint", trial.folder / "rendezvous", "--local-addr", "127.0.0.1"]
    flags += ["--log-dir", trial.folder / "logs", "--no-python"]
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    trial.start(options.python.with_name("torchrun"), *flags, *program, **variables)


def start_lighthouse(trial: Trial, options: Namespace) -> None:
    """With the default heartbeat time-out and tick, a death would cost torchft far more."""
    trial.variables |= {"PYTHONPATH": str(options.peers / "torchft"), "RUST_LOG": "error"}
    server = "LighthouseServer('127.0.0.1:0', 1, 100, quorum_tick_ms=10, heartbeat_timeout_ms=1000)"
    script = f"import signal; from torchft.coordination import *; server = {server}\n"
    script += "print('lighthouse at', server.address(), flush=True); signal.pause()"
    trial.services.append(trial.start(options.python, "-c", script))
    found = trial.wait_for(lambda: re.search(r"lighthouse at (\S+)\n", trial.output()), "it ran")
    trial.variables["TORCHFT_LIGHTHOUSE"] = found[1]

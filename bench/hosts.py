"""Two hosts and the link between them. Each is a network namespace that one process holds."""

import contextlib
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from launchers import INTERFACE, Layout


def _keep(stack: contextlib.ExitStack, *words: object) -> "subprocess.Popen[bytes]":
    process = stack.enter_context(subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE))
    stack.callback(process.kill)
    return process


def _new_host(stack: contextlib.ExitStack) -> str:
    pid = _keep(stack, "unshare", "--net", "sleep", "inf").pid
    while Path(f"/proc/{pid}/comm").read_text() != "sleep\n":
        time.sleep(0.01)
    return str(pid)


def _set_up(pids: Sequence[str], more: str = "") -> Layout:
    hosts = [["nsenter", "--target", pid, "--net"] for pid in pids]
    for number, host in enumerate(hosts, 1):
        script = f"""
            ip link set lo up
            ip address add 10.77.0.{number}/24 dev {INTERFACE}
            ip link set {INTERFACE} up
            {more}"""
        subprocess.run([*host, "sh", "-ec", script], check=True)
    return Layout(2, 1, hosts)


@contextlib.contextmanager
def near_hosts(bits_per_second: int) -> Iterator[Layout]:
    with contextlib.ExitStack() as stack:
        pids = [_new_host(stack), _new_host(stack)]
        one, other = ([INTERFACE, "netns", pid] for pid in pids)
        subprocess.run(["ip", "link", "add", *one, "type", "veth", "peer", *other], check=True)
        shape = f"tbf rate {bits_per_second} burst 512kb latency 20ms"
        yield _set_up(pids, f"tc qdisc add dev {INTERFACE} root {shape}")


@contextlib.contextmanager
def far_hosts(
    build: Path, round_trip_ms: float, bits_per_second: float, of_a_flow: float = float("inf")
) -> Iterator[Layout]:
    with contextlib.ExitStack() as stack:
        pids, devices = [_new_host(stack), _new_host(stack)], ["far0", "far1"]
        line = _keep(
            stack, build / "delay-line", *devices, round_trip_ms / 2, bits_per_second, of_a_flow
        )
        if line.stdout is None or not line.stdout.readline():
            raise SystemExit("the delay line needs /dev/net/tun")
        for device, pid in zip(devices, pids, strict=True):
            subprocess.run(
                ["ip", "link", "set", device, "netns", pid, "name", INTERFACE], check=True
            )
        yield _set_up(pids)

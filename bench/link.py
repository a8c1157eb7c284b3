"""Times a sum of 16 MiB and the steps of a large model, between two hosts on a 1 Gbit/s link."""

import contextlib
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import steps
import sums
from command import parse_options
from launchers import INTERFACE, Layout
from trainers import Ddp, Paceline, Workload
from trial import Trial

SIZE, BITS_PER_SECOND = 16 * sums.MIB, 10**9
SHAPE = f"tbf rate {BITS_PER_SECOND} burst 512kb latency 20ms"
BFLOAT16 = ["--wire", "bfloat16"]
# 21.7 million parameters. Each worker has one micro-batch, as under DDP.
LARGE = Workload("2560 2560 2560 2560", steps=14, batch_size=512, slots=2, lowest_accuracy=0.5)


@contextlib.contextmanager
def two_hosts() -> Iterator[Layout]:
    """Network namespaces, each of which lasts as long as one process."""
    with contextlib.ExitStack() as stack:
        pids = []
        for _ in range(2):
            process = stack.enter_context(subprocess.Popen(["unshare", "--net", "sleep", "inf"]))
            stack.callback(process.kill)
            pids.append(str(process.pid))
            while Path(f"/proc/{process.pid}/comm").read_text() != "sleep\n":
                time.sleep(0.01)
        ends = [[INTERFACE, "netns", pid] for pid in pids]
        subprocess.run(
            ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True
        )
        hosts = [["nsenter", "--target", pid, "--net"] for pid in pids]
        for number, host in enumerate(hosts, 1):
            script = f"""
                ip link set lo up
                ip address add 10.77.0.{number}/24 dev {INTERFACE}
                ip link set {INTERFACE} up
                tc qdisc add dev {INTERFACE} root {SHAPE}"""
            subprocess.run([*host, "sh", "-ec", script], check=True)
        yield Layout(2, 1, hosts)


def rounded(trial: Trial, options: Namespace, layout: Layout) -> None:
    trial.variables["SUM_TOLERANCE"] = str(2**-7)
    sums.own_buffers(trial, options, layout, *BFLOAT16)


def main() -> None:
    options = parse_options("link", __doc__, runs=3)
    options.sizes = [SIZE]
    with two_hosts() as layout:
        print(f"The bytes of the sum alone take {8000 * SIZE / BITS_PER_SECOND:.1f} ms.")
        starts: dict[str, sums.Start] = {"Gloo": sums.gloo, "Paceline": sums.own_buffers}
        sums.compare(starts | {"Paceline, `--wire bfloat16`": rounded}, options, layout, "Gloo")
        trainers = {
            "DDP": Ddp(options, layout),
            "Paceline": Paceline(options, layout),
            "Paceline, `--wire bfloat16`": Paceline(options, layout, *BFLOAT16),
            "DDP, with its float16 hook": Ddp(options, layout, "--halve"),
            "No communication at all": Ddp(options, layout, "--alone"),
        }
        steps.compare(trainers, LARGE, 4, options.runs)


if __name__ == "__main__":
    main()

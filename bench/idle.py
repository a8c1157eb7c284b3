"""Measures each process's CPU time while a PyTorch job stands still, or waits to start."""

import os
import signal
import time
from argparse import Namespace
from pathlib import Path

from command import parse_options, print_table
from trainers import TWO_BY_TWO, Paceline, Workload
from trial import Trial, new_trial
from watcher import Status, Watcher, cpu_seconds, descendants, workers_of

SECONDS = 10


def role_of(pid: int) -> str:
    program, command, *_ = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return f"`paceline {command}`" if program.endswith("paceline") else "A worker"


def busiest_of_each_role(trial: Trial) -> dict[str, float]:
    time.sleep(3)
    pids = [pid for process in trial.processes for pid in descendants(process.pid)]
    before = [cpu_seconds(pid) for pid in pids]
    time.sleep(SECONDS)
    shares = [((cpu_seconds(p) - then) / SECONDS, p) for p, then in zip(pids, before, strict=True)]
    return {role_of(pid): share for share, pid in sorted(shares)}


def measure(options: Namespace, from_the_start: bool) -> dict[str, float]:
    """One worker is frozen, and the patience is long."""

    def is_time(status: Status) -> bool:
        last = workers_of(status).get("n1.1")
        return bool(last and last["pid"] and (from_the_start or last["step"] > 100))

    with new_trial(signal.SIGKILL) as trial:
        Paceline(options, TWO_BY_TWO, "--patience", 1000).start(trial, Workload(steps=10**6))
        watcher = Watcher(trial, options.build)
        os.kill(workers_of(watcher.wait_status(is_time, "it began"))["n1.1"]["pid"], signal.SIGSTOP)
        watcher.wait_status(
            lambda s: "n1.1" in (s["reason"] or "") or "3 of 4" in (s["reason"] or ""), "all waited"
        )
        return busiest_of_each_role(trial)


def main() -> None:
    options = parse_options("idle", __doc__)
    stalled, waiting = (measure(options, from_the_start) for from_the_start in (False, True))
    print_table(
        ["Share of a core", "A step waits for a worker", "The job waits to start"],
        ([role, f"{share:.2%}", f"{waiting[role]:.2%}"] for role, share in stalled.items()),
    )


if __name__ == "__main__":
    main()

"""Brings one fault on the example trainer, on 2 nodes of 2 workers, and times the pause."""

import contextlib
import itertools
import json
import math
import os
import re
import signal
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trial import FAULT_STEP, SETTLE_SECONDS, Trial, new_trial

WORKERS = {"n0.0", "n0.1", "n1.0", "n1.1"}
WORKERS_HIT = {"n1.0": {"n1.0"}, "n1": {"n1.0", "n1.1"}}
FREEZE_SECONDS = 4
# Long enough for a freeze and the recovery from it, with room for noise.
TRAINING_SECONDS = 14

Status = dict[str, Any]


@dataclass(frozen=True)
class Fault:
    name: str
    action: Literal["none", "kill", "freeze"]
    victim: str = ""
    restarted: bool = True


FAULTS = [
    Fault("No fault", "none"),
    Fault("Killed worker", "kill", "n1.0"),
    Fault("Killed node, restarted", "kill", "n1"),
    Fault("Killed node, not restarted", "kill", "n1", restarted=False),
    Fault("Frozen worker", "freeze", "n1.0"),
    Fault("Frozen node", "freeze", "n1"),
    Fault("Killed coordinator", "kill", "coordinator"),
]


def members_of(status: Status) -> dict[str, Status]:
    workers = [worker for node in status["nodes"] for worker in node["workers"]]
    named = {member["name"]: member for member in status["nodes"] + workers}
    return {**named, "coordinator": status["coordinator"]}


class Job:
    def __init__(self, trial: Trial, build: Path, epochs: int) -> None:
        self.trial = trial
        self.paceline = build / "paceline"
        self.dir = trial.folder / "job"
        self.trainer = ["--", build / "fashion-mnist-clocked", "--epochs", epochs]
        self.trainer += ["--batch-size", 256]

    def start_supervised(self) -> None:
        flags = ["--dir", self.dir, "--exact", "--nodes", 2, "--workers-per-node", 2]
        self.trial.start(self.paceline, "run", *flags, *self.trainer)

    def start_unsupervised(self) -> None:
        flags = ["--dir", self.dir, "--exact", "--min-nodes", 2, "--listen", "127.0.0.1:0"]
        self.trial.start(self.paceline, "coord", *flags)
        address = self.trial.wait_for(
            lambda: re.search(r"listening on (127\.0\.0\.1:\d+)", self.trial.output()),
            "the coordinator listened",
        )[1]
        for name in ("n0", "n1"):
            flags = ["--dir", self.trial.folder / name, "--name", name, "--coord", address]
            self.trial.start(self.paceline, "node", *flags, "--workers", 2, *self.trainer)

    def status(self) -> Status | None:
        command = [str(self.paceline), "status", "--json", "--dir", str(self.dir)]
        answer = subprocess.run(command, capture_output=True, check=False)
        return dict(json.loads(answer.stdout)) if answer.returncode == 0 else None

    def wait_training(self, workers: set[str], step: int, gone: int = -1) -> Status:
        """Until just these workers train, all beyond `step`, and the pid `gone` is nobody's."""

        def status_if_training() -> Status | None:
            status = self.status()
            if status is None or status["state"] != "running" or not status["coordinator"]["pid"]:
                return None
            members = members_of(status)
            training = {name for name in members if members[name].get("state") == "training"}
            beyond = training == workers and all(members[name]["step"] > step for name in workers)
            alive = [member["pid"] for member in members.values() if member.get("state") != "down"]
            return status if beyond and gone not in alive else None

        return self.trial.wait_for(status_if_training, f"{len(workers)} workers passed step {step}")

    def freeze(self, pid: int) -> None:
        # The job may end a frozen process, and then its pid can become another's.
        handle = os.pidfd_open(pid)
        try:
            signal.pidfd_send_signal(handle, signal.SIGSTOP)
            time.sleep(0.1)
            if "T (stopped)" not in Path(f"/proc/{pid}/status").read_text():
                self.trial.fail("the victim did not freeze")
            time.sleep(FREEZE_SECONDS - 0.1)
        finally:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGCONT)
            os.close(handle)

    def suffer(self, fault: Fault, before: Status, remaining: set[str]) -> None:
        """Returns when the `remaining` workers train again."""
        if fault.action == "none":
            time.sleep(SETTLE_SECONDS)
            return
        pid = members_of(before)[fault.victim]["pid"]
        if fault.action == "kill":
            os.kill(pid, signal.SIGKILL)
            self.wait_training(remaining, before["step"], gone=pid)
        else:
            self.freeze(pid)
            self.wait_training(remaining, (self.status() or before)["step"])
        if not fault.restarted:
            self.trial.forget(pid)


def choose_epochs(build: Path) -> int:
    """As many as take this machine TRAINING_SECONDS."""
    with new_trial(signal.SIGKILL) as trial:
        Job(trial, build, epochs=1).start_supervised()
        trial.finish()
        (times,) = trial.clocks("n0.0").values()
    step_seconds = statistics.median(b - a for a, b in itertools.pairwise(times))
    return math.ceil(TRAINING_SECONDS / (step_seconds * len(times)))


def time_paceline(build: Path, epochs: int, fault: Fault) -> tuple[float, float]:
    """Returns the survivors' longest pause in seconds, and the test accuracy."""
    survivors = WORKERS - WORKERS_HIT.get(fault.victim, set())
    with new_trial(signal.SIGKILL) as trial:
        job = Job(trial, build, epochs)
        if fault.restarted:
            job.start_supervised()
        else:
            job.start_unsupervised()
        before = job.wait_training(WORKERS, FAULT_STEP)
        struck = time.monotonic()
        job.suffer(fault, before, WORKERS if fault.restarted else survivors)
        back = time.monotonic()
        accuracy = trial.finish()
        if any(len(trial.clocks(worker)) != 1 for worker in survivors):
            trial.fail("a worker that was not hit was restarted")
        return trial.longest_pause(survivors, struck, back), accuracy

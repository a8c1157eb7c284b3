"""Asking a Paceline job of a trial how it is doing."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trial import Trial

Status = dict[str, Any]


def workers_of(status: Status) -> dict[str, Status]:
    return {worker["name"]: worker for node in status["nodes"] for worker in node["workers"]}


def cpu_seconds(pid: int) -> float:
    """Of all its threads, to the nanosecond."""
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in tasks) / 1e9


def descendants(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for path in lists for word in path.read_text().split()]
    return [pid, *(each for child in children for each in descendants(child))]


class Watcher:
    def __init__(self, trial: Trial, build: Path) -> None:
        self.trial, self.paceline = trial, build / "paceline"

    def ask(self, *words: str) -> subprocess.CompletedProcess[bytes]:
        command = [os.fspath(self.paceline), *words, "--dir", str(self.trial.folder / "job")]
        return subprocess.run(command, capture_output=True, check=False)

    def status(self) -> Status | None:
        answer = self.ask("status", "--json")
        return dict(json.loads(answer.stdout)) if answer.returncode == 0 else None

    def wait_status(self, condition: Callable[[Status], object], what: str) -> Status:
        return self.trial.wait_for(
            lambda: s if (s := self.status()) and condition(s) else None, what
        )

    def wait_training(self, workers: int, step: int, gone: int = -1) -> Status:
        """Until so many train, all beyond `step`, and none has the pid `gone`."""

        def is_so(status: Status) -> bool:
            every = workers_of(status).values()
            training = [w for w in every if w["state"] == "training" and w["step"] > step]
            return len(training) == workers and all(w["pid"] != gone for w in training)

        return self.wait_status(is_so, f"{workers} workers passed step {step}")

    def stop(self) -> None:
        self.ask("stop")
        self.trial.wait()

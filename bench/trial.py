"""Running a trial, and one method for timing the pause after a fault, for Paceline and its peer."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

FAULT_STEP = 150
SETTLE_SECONDS = 1
# Polling takes the processor from the workers, and no figure depends on how often it happens.
POLL_SECONDS = 0.25
# Only a hang takes this long.
DEADLINE_SECONDS = 600

Value = TypeVar("Value")


class Tick(NamedTuple):
    time: float
    samples: int = 0


class Trial:
    """One training run: its folder, its processes and its workers' step clocks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[subprocess.Popen[bytes]] = []
        self.services: list[subprocess.Popen[bytes]] = []  # Of those, the ones that never end.
        self.variables = {"STEP_CLOCKS": str(folder)}

    def start(self, *words: object, **variables: str) -> subprocess.Popen[bytes]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PACELINE_")}
        with (self.folder / "output").open("a") as output:
            process = subprocess.Popen(
                [str(word) for word in words],
                env={**inherited, **self.variables, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.processes.append(process)
        return process

    def forget(self, pid: int) -> None:
        """For a process that was started here, and killed on purpose."""
        (victim,) = (process for process in self.processes if process.pid == pid)
        victim.wait()
        self.processes.remove(victim)

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    def fail(self, reason: str) -> NoReturn:
        sys.exit(f"{self.output()}\nthe trial failed: {reason}")

    def wait_for(self, condition: Callable[[], Value | None], what: str) -> Value:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not (value := condition()):
            if all(process.poll() is not None for process in self.processes):
                self.fail(f"the job ended before {what}")
            if time.monotonic() > deadline:
                self.fail(f"{DEADLINE_SECONDS} s passed before {what}")
            time.sleep(POLL_SECONDS)
        return value

    def wait(self) -> None:
        """Until every process has succeeded."""
        for process in self.processes:
            if process not in self.services and process.wait(DEADLINE_SECONDS) != 0:
                self.fail(f"{process.args!r} ended with status {process.returncode}")

    def finish(self) -> float:
        """The same, and returns the test accuracy."""
        self.wait()
        _, found, rest = self.output().rpartition("test accuracy ")
        if not found:
            self.fail("no worker printed the test accuracy")
        return float(rest.split()[0])

    def ticks(self, worker: str) -> dict[int, list[Tick]]:
        """The steps of each process that has been this worker, by its pid."""
        ticks = {}
        for path in self.folder.glob(f"{worker}@*"):
            rows = map(str.split, path.read_text().split("\n")[:-1])
            pid = int(path.name.partition("@")[2])
            ticks[pid] = [Tick(float(time), *map(int, rest)) for time, *rest in rows]
        return ticks

    def clocks(self, worker: str) -> dict[int, list[float]]:
        return {pid: [tick.time for tick in its] for pid, its in self.ticks(worker).items()}

    def longest_pause(self, survivors: Iterable[str], fault: float, back: float) -> float:
        """From the last step before the fault to the first after the job has settled again."""
        end = back + SETTLE_SECONDS
        pauses = []
        for worker in survivors:
            times = sorted(itertools.chain(*self.clocks(worker).values()))
            if not times or times[0] > fault or times[-1] < end:
                self.fail(f"{worker} did not train from before the fault until well after it")
            pauses += [b - a for a, b in itertools.pairwise(times) if b > fault and a < end]
        return max(pauses)


@contextlib.contextmanager
def new_trial(ending: signal.Signals) -> Iterator[Trial]:
    """`ending` is the signal on which a launcher that is still running takes its workers along."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trial = Trial(Path(folder))
        try:
            yield trial
        finally:
            for process in trial.processes:
                process.send_signal(ending)
            for process in trial.processes:
                process.wait()

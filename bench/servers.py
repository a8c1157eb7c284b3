"""Times async mode with one slow worker, and with a table of ten times the rows."""

import re
import signal
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from command import parse_options
from trial import DEADLINE_SECONDS, new_trial

# As in pusher.c.
SLOWNESS, ROW_BYTES = 5, 256
WORKERS, ROWS = 4, 400_000
BATCHES_MS = (20, 100)
UNEVEN_STEPS, SPARSE_STEPS = 800, 8000
NOBODY = -1


class Commit(NamedTuple):
    time: float
    rank: int
    sent_bytes: int


def run_job(build: Path, steps: int, sleep_us: int, slow_rank: int, rows: int) -> list[Commit]:
    """The commits after the first third, in which workers start, and before the last tenth."""
    with new_trial(signal.SIGTERM) as trial:
        flags = ["--dir", trial.folder / "job", "--mode", "async", "--servers", 2, "--nodes", 2]
        program = [build / "pusher", steps, sleep_us, slow_rank, rows]
        words = [build / "paceline", "run", *flags, "--workers-per-node", 2, "--", *program]
        status = trial.start(*words).wait(DEADLINE_SECONDS)
        found = re.findall(r"^commit (\S+) (\d+) (\d+)$", trial.output(), re.MULTILINE)
        if status != 0 or len(found) != steps:
            trial.fail(f"{len(found)} of {steps} steps were committed")
    commits = sorted(Commit(float(time), int(rank), int(sent)) for time, rank, sent in found)
    return commits[steps // 3 : -steps // 10]


def per_second(commits: list[Commit]) -> float:
    return (len(commits) - 1) / (commits[-1].time - commits[0].time)


def measure_uneven(build: Path) -> dict[str, float]:
    figures = {}
    speeds = WORKERS - 1 + 1 / SLOWNESS
    for batch_ms in BATCHES_MS:
        commits = run_job(build, UNEVEN_STEPS, 1000 * batch_ms, 0, ROWS)
        summed = speeds * 1000 / batch_ms
        share = sum(commit.rank == 0 for commit in commits) / len(commits)
        batches = f"Batches of {batch_ms} ms"
        figures[f"{batches}: % of the workers' summed speeds"] = 100 * per_second(commits) / summed
        figures[f"{batches}: the slow worker's % of the commits"] = 100 * share
    return figures


def measure_sparse(build: Path) -> dict[str, float]:
    figures = {}
    for rows in (ROWS, 10 * ROWS):
        commits = run_job(build, SPARSE_STEPS, 0, NOBODY, rows)
        sent = (commits[-1].sent_bytes - commits[0].sent_bytes) / (len(commits) - 1)
        table = f"{rows:,} rows ({rows * ROW_BYTES / 2**20:.0f} MiB)"
        figures[f"A step with {table}, ms"] = 1000 / per_second(commits)
        figures[f"A step with {table}, KiB"] = sent / 1024
    return figures


def main() -> None:
    options = parse_options("servers", __doc__, runs=5)
    runs = []
    for run in range(1, options.runs + 1):
        print(f"== run {run} of {options.runs}", file=sys.stderr)
        runs.append(measure_uneven(options.build) | measure_sparse(options.build))
    print(f"| | Median and range of {options.runs} run(s) |\n|---|---|")
    for name in runs[0]:
        values = [figures[name] for figures in runs]
        spread = f"{min(values):.4g} to {max(values):.4g}"
        print(f"| {name} | {statistics.median(values):.4g} ({spread}) |")


if __name__ == "__main__":
    main()

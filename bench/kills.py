"""Kills one of four PyTorch workers every 15 seconds, under Paceline and under its peers."""

import bisect
import itertools
import os
import signal
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from command import figure, make_parser, positive, print_table, spread
from plot import write_plot
from trainers import TWO_BY_TWO, Ddp, Paceline, Torchft, Trainer, Workload
from trial import Tick, Trial, new_trial

WORKERS, KILL_SECONDS, WARM_UP_SECONDS = 4, 15, 5
# A survivor's longest pause this soon after a kill is put down to it.
PAUSE_SECONDS = 2


@dataclass
class Run:
    began: float
    seconds: int
    progress: list[Tick]  # Steps that are done again do not raise it.
    pauses_ms: list[float]
    restarts_cpu_seconds: float

    def samples_at(self, second: float) -> int:
        index = bisect.bisect(self.progress, Tick(self.began + second, 0))
        return self.progress[index - 1].samples

    def per_second(self, first: int, last: int) -> float:
        return (self.samples_at(last) - self.samples_at(first)) / (last - first)


def all_ticks(trial: Trial, rank: int) -> list[Tick]:
    return sorted(itertools.chain(*trial.ticks(str(rank)).values()))


def latest_pid(trial: Trial, rank: int) -> int | None:
    """None while it is starting again."""
    lives = {pid: ticks[-1] for pid, ticks in trial.ticks(str(rank)).items() if ticks}
    pid = max(lives, key=lambda each: lives[each], default=None)
    return pid if pid is not None and Path(f"/proc/{pid}").exists() else None


def pause_ms(ticks: list[list[Tick]], victim: int, struck: float) -> float:
    return 1000 * max(
        later.time - earlier.time
        for rank, its in enumerate(ticks)
        for earlier, later in itertools.pairwise(its)
        if rank != victim and later.time > struck and earlier.time < struck + PAUSE_SECONDS
    )


def measure(trainer: Trainer, seconds: int, kills: bool) -> Run:
    with new_trial(signal.SIGTERM) as trial:
        trainer.start(trial, Workload(steps=10**8))
        trial.wait_for(lambda: all(all_ticks(trial, r) for r in range(WORKERS)), "all had trained")
        began = time.monotonic() + WARM_UP_SECONDS
        struck = []
        first_starts = set(trial.folder.glob("start-cpu-*"))
        for number in range(seconds // KILL_SECONDS if kills else 0):
            time.sleep(max(0, began + number * KILL_SECONDS - time.monotonic()))
            rank = number % WORKERS
            if (pid := latest_pid(trial, rank)) is not None:
                struck.append((rank, time.monotonic()))
                trainer.kill(trial, rank, pid)
        time.sleep(max(0, began + seconds - time.monotonic()))
        trial.wait_for(
            lambda: all(all_ticks(trial, r)[-1].time > began + seconds for r in range(WORKERS)),
            "all trained on",
        )
        restarts = set(trial.folder.glob("start-cpu-*")) - first_starts
        cpu_seconds = sum(float(path.read_text()) for path in restarts)
        ticks = [all_ticks(trial, rank) for rank in range(WORKERS)]
    merged = sorted(itertools.chain(*ticks))
    furthest = itertools.accumulate((tick.samples for tick in merged), max)
    progress = [Tick(tick.time, most) for tick, most in zip(merged, furthest, strict=True)]
    return Run(began, seconds, progress, [pause_ms(ticks, *each) for each in struck], cpu_seconds)


def main() -> None:
    parser = make_parser("kills", __doc__)
    parser.add_argument("--seconds", type=positive, default=300, help="(default: 300)")
    parser.add_argument("--plot", type=Path, default=Path("docs/kills.svg"), metavar="FILE")
    options = parser.parse_args()
    seconds, calm_seconds = max(options.seconds, KILL_SECONDS), max(options.seconds // 10, 5)
    trainers = {
        "Paceline": Paceline(options),
        "torchft": Torchft(options),
        "torchrun": Ddp(options, TWO_BY_TWO, "--save"),
    }
    rows, curves = [], {}
    for name, trainer in trainers.items():
        print(f"== {name}", file=sys.stderr)
        # The machine's speed drifts, so it is measured undisturbed both before and after.
        before, run, after = (
            measure(trainer, seconds if kills else calm_seconds, kills)
            for kills in (False, True, False)
        )
        calm = statistics.mean(each.per_second(0, calm_seconds) for each in (before, after))
        pace = run.per_second(0, seconds)
        curves[name] = [run.per_second(second, second + 1) for second in range(seconds)]
        left = 1 - run.restarts_cpu_seconds / (seconds * len(os.sched_getaffinity(0)))
        paces = [figure(calm), figure(pace), f"{pace / calm:.0%}", f"{left:.0%}"]
        rows.append([name, *paces, str(len(run.pauses_ms)), spread(run.pauses_ms)])
    heads = ["Undisturbed, samples/s", "With kills", "Goodput", "CPU that the restarts leave"]
    heads += ["Kills", "Survivors' pause, ms"]
    print_table(["", *heads], rows)
    write_plot(options.plot, curves, range(0, seconds, KILL_SECONDS))


if __name__ == "__main__":
    main()

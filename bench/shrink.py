"""Times steps in which each sample is a sleep, before and after one of eight workers is lost."""

import os
import signal
import statistics
from argparse import Namespace
from itertools import pairwise

from command import parse_options, print_table, ratio, spread
from launchers import Layout
from trainers import Paceline, Workload
from trial import Trial, new_trial

SKIPPED_STEPS, TIMED_STEPS = 3, 10


def time_steps(trial: Trial) -> float:
    def times() -> list[float]:
        return next(iter(trial.clocks("0").values()), [])

    first = len(times()) + SKIPPED_STEPS
    trial.wait_for(lambda: len(times()) > first + TIMED_STEPS, "it had taken some steps")
    return statistics.median(b - a for a, b in pairwise(times()[first:])) * 1000


def measure(options: Namespace) -> tuple[float, float]:
    with new_trial(signal.SIGTERM) as trial:
        trainer = Paceline(options, Layout(2, 4), "--max-restarts", 0)
        trainer.start(trial, Workload(steps=10**6, sample_seconds=0.01))
        before = time_steps(trial)
        (pid,) = trial.clocks("7")
        os.kill(pid, signal.SIGABRT)
        after = time_steps(trial)
        if len(trial.clocks("7")) > 1:
            trial.fail("the worker came back")
        return before, after


def main() -> None:
    options = parse_options("shrink", __doc__, runs=3)
    before, after = zip(*(measure(options) for _ in range(options.runs)), strict=True)
    heads = ["A step on 8 workers, ms", "On 7", "Ratio"]
    print_table(heads, [[spread(before), spread(after), ratio(after, before)]])


if __name__ == "__main__":
    main()

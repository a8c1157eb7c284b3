"""Times a step of the example's model in PyTorch on four workers, in turns with DDP."""

import argparse
import functools
import signal
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import recovery_torchrun
from trial import Trial, new_trial

TRAINER = Path(__file__).with_name("paceline_trainer.py")
WARM_UP_STEPS = 50


def start_paceline(trial: Trial, build: Path, python: Path) -> None:
    layout = ["--dir", trial.folder / "job", "--nodes", 2, "--workers-per-node", 2]
    trial.start(build / "paceline", "run", *layout, "--", python, TRAINER, OMP_NUM_THREADS="1")


def time_steps(start: Callable[[Trial], None]) -> tuple[float, float]:
    """The mean step in milliseconds, and the test accuracy."""
    with new_trial(signal.SIGTERM) as trial:
        start(trial)
        if (accuracy := trial.finish()) < recovery_torchrun.LOWEST_ACCURACY:
            trial.fail(f"the test accuracy is only {accuracy}")
        if "is out" in trial.output() or "benched" in trial.output():
            trial.fail("some steps ran on fewer than four workers")
        (times,) = trial.clocks("0").values()
        times = times[WARM_UP_STEPS:]
        return (times[-1] - times[0]) / (len(times) - 1) * 1000, accuracy


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench steps", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--python", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="repeats (default: 5)")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    starts: dict[str, Callable[[Trial], None]] = {
        "DDP": functools.partial(recovery_torchrun.start, python=options.python),
        "Paceline": functools.partial(start_paceline, build=options.build, python=options.python),
    }
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in starts}
    for run in range(1, options.runs + 1):
        for name, start in starts.items():
            print(f"== run {run} of {options.runs}: {name}", file=sys.stderr)
            results[name].append(time_steps(start))
    print(f"Median and range of {options.runs} run(s).\n")
    print("| | Step, ms | Speed | Test accuracy |\n|---|---|---|---|")
    peer = statistics.median(step for step, _ in results["DDP"])
    for name, runs in results.items():
        steps, accuracies = zip(*runs, strict=True)
        step, accuracy = statistics.median(steps), statistics.median(accuracies)
        spread = f"{min(steps):.1f} to {max(steps):.1f}"
        print(f"| {name} | {step:.1f} ({spread}) | {peer / step:.2f}x | {accuracy:.3f} |")


if __name__ == "__main__":
    main()

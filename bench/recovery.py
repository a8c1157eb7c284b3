"""Times the survivors' longest pause after each fault, in turns with torchrun's after a kill."""

import argparse
import statistics
import sys
from pathlib import Path

from recovery_paceline import FAULTS, FREEZE_SECONDS, Fault, choose_epochs, time_paceline
from recovery_torchrun import time_torchrun

# Paceline's default, for steps as short as the example's.
PATIENCE_SECONDS = 1


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f}"


def summary(pauses: list[float]) -> str:
    median, least, most = map(milliseconds, (statistics.median(pauses), min(pauses), max(pauses)))
    return f"{median} ({least} to {most})"


def fraction(part: float, whole: float) -> str:
    if part <= 0:
        return "none"
    return f"1/{whole / part:.{0 if whole >= 10 * part else 1}f}"


def measure(build: Path, python: Path, runs: int) -> tuple[dict[Fault, list[float]], list[float]]:
    ours: dict[Fault, list[float]] = {fault: [] for fault in FAULTS}
    theirs = []
    accuracies = []
    epochs = choose_epochs(build)
    for run in range(1, runs + 1):
        for fault in FAULTS:
            print(f"== run {run} of {runs}: {fault.name.lower()}", file=sys.stderr)
            pause, accuracy = time_paceline(build, epochs, fault)
            ours[fault].append(pause)
            accuracies.append(accuracy)
            if accuracy != accuracies[0]:
                sys.exit(f"the test accuracy is {accuracy}, but {accuracies[0]} with no fault")
        print(f"== run {run} of {runs}: torchrun", file=sys.stderr)
        theirs.append(time_torchrun(python))
    print(f"Median and range of {runs} run(s). A freeze lasts {FREEZE_SECONDS} s.")
    print(f"Every Paceline run reached test accuracy {accuracies[0]:.3f} in {epochs} epochs.\n")
    return ours, theirs


def print_table(ours: dict[Fault, list[float]], theirs: list[float]) -> None:
    peer = statistics.median(theirs)
    print("| Fault | Longest pause, ms | Of torchrun's | Beyond the patience, ms |")
    print("|---|---|---|---|")
    for fault, pauses in ours.items():
        pause = statistics.median(pauses)
        excess = pause - PATIENCE_SECONDS
        beyond = f"{milliseconds(excess)} ({fraction(excess, peer)})"
        cells = [fault.name, summary(pauses), fraction(pause, peer)]
        print("|", " | ".join([*cells, beyond if fault.action == "freeze" else ""]), "|")
    print(f"| Killed worker under torchrun | {summary(theirs)} | 1 |  |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench recovery", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--python", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="repeats (default: 5)")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    print_table(*measure(options.build.resolve(), options.python, options.runs))


if __name__ == "__main__":
    main()

"""Times a step of a small model on four workers, in turns with the peers."""

import functools
from collections.abc import Mapping

from command import in_turns, parse_options, print_table, ratio, spread
from trainers import (
    TWO_BY_TWO,
    Ddp,
    Paceline,
    PacelineWithPaddle,
    PaddleLauncher,
    Torchft,
    Trainer,
    Workload,
)


def compare(trainers: Mapping[str, Trainer], workload: Workload, warm_up: int, runs: int) -> None:
    """Speeds are relative to the first."""
    timers = {
        name: functools.partial(trainer.time_steps, workload, warm_up)
        for name, trainer in trainers.items()
    }
    results = {name: list(zip(*its, strict=True)) for name, its in in_turns(timers, runs).items()}
    first = next(iter(results.values()))[0]
    print_table(
        ["", "Step, ms", "Speed", "Lowest test accuracy"],
        (
            [name, spread(steps), ratio(first, steps), f"{min(accuracies):.3f}"]
            for name, (steps, accuracies) in results.items()
        ),
    )


def main() -> None:
    options = parse_options("steps", __doc__, runs=5)
    in_torch = {
        "DDP": Ddp(options),
        "torchft": Torchft(options),
        "Paceline": Paceline(options),
        "Paceline, `--exact`": Paceline(options, TWO_BY_TWO, "--exact"),
        "No communication at all": Ddp(options, TWO_BY_TWO, "--alone"),
    }
    compare(in_torch, Workload(), 50, options.runs)
    in_paddle = {
        "Paddle's launcher": PaddleLauncher(options),
        "Paceline": PacelineWithPaddle(options),
    }
    compare(in_paddle, Workload(), 50, options.runs)


if __name__ == "__main__":
    main()

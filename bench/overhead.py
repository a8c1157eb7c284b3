"""Times what Paceline adds to a step of ResNet-50 on the host, with the arithmetic taken out."""

import signal
from argparse import Namespace

from command import parse_options, print_table, spread
from launchers import HERE
from trial import new_trial


def measure(options: Namespace) -> tuple[float, float]:
    with new_trial(signal.SIGTERM) as trial:
        trial.start(options.python, HERE / "overhead_trainer.py", OMP_NUM_THREADS="1")
        trial.wait()
        plain, added = map(float, trial.output().splitlines()[-1].split())
        return plain, added


def main() -> None:
    options = parse_options("overhead", __doc__, runs=3)
    columns = zip(*(measure(options) for _ in range(options.runs)), strict=True)
    print_table(["A plain step, ms", "Paceline adds"], [list(map(spread, columns))])


if __name__ == "__main__":
    main()

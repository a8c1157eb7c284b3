"""Times steps of 16 slots, each a sleep, when one of four workers sleeps three times as long."""

import sys

from command import parse_options
from steps import compare
from trainers import Ddp, Paceline, Workload
from trial import Trial


class Balanced(Paceline):
    def check(self, trial: Trial) -> None:
        super().check(trial)
        changes = trial.output().count("slots become") + trial.output().count("slots go back")
        print(f"the slots were dealt anew {changes} time(s)", file=sys.stderr)


def main() -> None:
    options = parse_options("straggler", __doc__, runs=3)
    for steps, sleep_ms in (250, 10), (100, 40):
        print(f"A slot sleeps for {sleep_ms} ms")
        workload = Workload(
            steps=steps, slots=16, sleep_seconds=sleep_ms / 1000, lowest_accuracy=0.7
        )
        # The steps before the slots move count too.
        compare({"DDP": Ddp(options), "Paceline": Balanced(options)}, workload, 1, options.runs)


if __name__ == "__main__":
    main()

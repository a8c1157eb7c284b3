"""Times the survivors' longest pause after each kind of fault, in the C example."""

import functools
import sys

from command import in_turns, parse_options, print_table, spread
from recovery_paceline import FAULTS, choose_epochs, time_paceline


def main() -> None:
    options = parse_options("recovery", __doc__, runs=5)
    epochs = choose_epochs(options.build)
    timers = {
        each.name: functools.partial(time_paceline, options.build, epochs, each) for each in FAULTS
    }
    results = in_turns(timers, options.runs)
    accuracies = {accuracy for runs in results.values() for _, accuracy in runs}
    if len(accuracies) > 1:
        sys.exit(f"the runs ended with different test accuracies: {accuracies}")
    print_table(
        ["Fault", "Longest pause, ms"],
        ([name, spread([1000 * pause for pause, _ in runs])] for name, runs in results.items()),
    )


if __name__ == "__main__":
    main()

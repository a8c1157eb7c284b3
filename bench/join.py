"""Times the survivors' longest pause while a killed worker comes back and gets 1 GiB of state."""

import functools
import os
import signal
import subprocess
import time
from argparse import Namespace

from command import in_turns, parse_options, print_table, ratio, spread
from launchers import Layout, under_paceline
from trial import SETTLE_SECONDS, new_trial
from watcher import Watcher, workers_of

STATE_MIB, STEP_MS = 1024, 20
FRESH, TOUCHED = "A plain copy, into new memory", "The same, into memory that has been used"


def time_copy(options: Namespace, which: int) -> float:
    words = [options.build / "carrier", str(STATE_MIB), "0", "copy"]
    return float(subprocess.check_output(words).split()[which])


def time_join(options: Namespace, layout: Layout) -> float:
    with new_trial(signal.SIGKILL) as trial:
        under_paceline(trial, options, layout, [options.build / "carrier", STATE_MIB, STEP_MS])
        watcher = Watcher(trial, options.build)
        status = watcher.wait_training(layout.size, 150)
        *survivors, (_, victim) = workers_of(status).items()
        struck = time.monotonic()
        os.kill(victim["pid"], signal.SIGKILL)
        watcher.wait_training(layout.size, status["step"], gone=victim["pid"])
        back = time.monotonic()
        time.sleep(SETTLE_SECONDS + 0.5)
        watcher.stop()
        return 1000 * trial.longest_pause([name for name, _ in survivors], struck, back) - STEP_MS


def main() -> None:
    options = parse_options("join", __doc__, runs=3)
    timers = {
        FRESH: functools.partial(time_copy, options, 0),
        TOUCHED: functools.partial(time_copy, options, 1),
        "A join on the same node": functools.partial(time_join, options, Layout(1, 2)),
        "A join on another node": functools.partial(time_join, options, Layout(2, 1)),
    }
    results = in_turns(timers, options.runs)
    print_table(
        ["", "Pause, ms", "Of the faster copy"],
        ([name, spread(runs), ratio(runs, results[TOUCHED])] for name, runs in results.items()),
    )


if __name__ == "__main__":
    main()

"""Runs the coordinator against 1,000 simulated nodes, and the C example on 32 real ones."""

import os
import re
import signal
import time
from argparse import Namespace

from command import figure, make_parser, positive, print_table
from launchers import Layout, under_paceline
from trial import new_trial
from watcher import Watcher, cpu_seconds, workers_of

SECONDS, REAL_NODES, LOWEST_ACCURACY = 10, 32, 0.75


def simulated(options: Namespace) -> list[list[str]]:
    with new_trial(signal.SIGKILL) as trial:
        job = ["--dir", trial.folder / "job", "--min-nodes", options.nodes]
        coord = trial.start(options.build / "paceline", "coord", *job, "--listen", "127.0.0.1:7400")
        trial.wait_for(lambda: "listening on" in trial.output(), "it listened")
        crowd = trial.start(options.build / "crowd", "127.0.0.1:7400", options.nodes)
        trial.wait_for(lambda: "all have plan" in trial.output(), "the first plan")
        time.sleep(3)
        before = cpu_seconds(coord.pid)
        time.sleep(SECONDS)
        share = (cpu_seconds(coord.pid) - before) / SECONDS
        plans = trial.output().count("all have plan")
        crowd.send_signal(signal.SIGUSR1)
        took = trial.wait_for(
            lambda: re.search(r"(\d+) ms after the death", trial.output()), "a plan"
        )
        if plans != 1 or "is left out" in trial.output():
            trial.fail("the coordinator changed the plan for no reason")
    return [
        [f"{options.nodes:,} simulated nodes: the coordinator's share of a core", f"{share:.0%}"],
        ["From a worker's death until all of them have the new plan, ms", f"{int(took[1]):,}"],
    ]


def real(options: Namespace) -> list[list[str]]:
    with new_trial(signal.SIGKILL) as trial:
        program = [options.build / "fashion-mnist-clocked", "--epochs", 1, "--batch-size", 256]
        program += ["--micro-batch", 256 // REAL_NODES]
        under_paceline(trial, options, Layout(REAL_NODES, 1), program, "--patience", 10)
        watcher = Watcher(trial, options.build)
        status = watcher.wait_training(REAL_NODES, 20)
        *survivors, (_, victim) = workers_of(status).items()
        struck = time.monotonic()
        os.kill(victim["pid"], signal.SIGKILL)
        watcher.wait_training(REAL_NODES, status["step"], gone=victim["pid"])
        back = time.monotonic()
        if (accuracy := trial.finish()) < LOWEST_ACCURACY:
            trial.fail(f"the test accuracy is only {accuracy}")
        (times,) = trial.clocks("n0.0").values()
        pause = trial.longest_pause([name for name, _ in survivors], struck, back)
    return [
        [
            f"{REAL_NODES} real nodes: a step, ms",
            figure(1000 * (times[-1] - times[0]) / len(times)),
        ],
        ["Their longest step around a kill and the rejoining, ms", figure(1000 * pause)],
        ["Test accuracy after one epoch", f"{accuracy:.3f}"],
    ]


def main() -> None:
    parser = make_parser("scale", __doc__)
    parser.add_argument("--nodes", type=positive, default=1000, help="to simulate (default: 1000)")
    options = parser.parse_args()
    print_table(["", ""], simulated(options) + real(options))


if __name__ == "__main__":
    main()

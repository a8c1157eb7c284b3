"""Compares the held-out loss and accuracy of local steps with sync's, at equal samples."""

import signal
import statistics
from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

import launchers
from command import make_parser, print_table
from launchers import HERE, Layout
from trial import Trial, new_trial

STEPS = {"small-language": 3000, "perceptron": 2345, "convolutions": 2345}
LOCAL = ["--local-steps", 100, "--wire", "int8"]


class Look(NamedTuple):
    step: float
    seconds: float
    sent_bytes: float
    loss: float
    accuracy: float


def looks_of(trial: Trial) -> list[Look]:
    lines = (trial.folder / "log-0").read_text().splitlines()
    return [Look(*map(float, line.split())) for line in lines]


def train(options: Namespace, task: str, nodes: int, flags: Sequence[object]) -> Look:
    """The mean over the seeds."""
    ends = []
    for seed in range(options.runs):
        with new_trial(signal.SIGTERM) as trial:
            trial.variables["BENCH_SEED"] = str(seed)
            program = [options.python, HERE / "local_trainer.py", "paceline", task]
            program += [STEPS[task], STEPS[task]]
            launchers.under_paceline(trial, options, Layout(nodes, 1), program, *flags)
            trial.wait()
            ends.append(looks_of(trial)[-1])
    return Look(*map(statistics.mean, zip(*ends, strict=True)))


def describe(look: Look, sync: Look) -> str:
    return f"{look.loss:.4f} ({look.loss / sync.loss - 1:+.1%}), {look.accuracy:.4f}"


def main() -> None:
    parser = make_parser("local_loss", __doc__, runs=1)
    parser.add_argument("--tasks", nargs="+", choices=STEPS, default=[*STEPS])
    parser.add_argument("--nodes", nargs="+", type=int, default=[2, 4], metavar="N")
    parser.add_argument(
        "--outer", nargs="+", default=[""], metavar="LR,MOMENTUM", help="in place of the defaults"
    )
    options = parser.parse_args()

    def row(task: str) -> list[str]:
        sync = train(options, task, 2, [])
        cells = [task, f"{sync.loss:.4f}, {sync.accuracy:.4f}"]
        for outer in options.outer:
            names = ["--outer-lr", "--outer-momentum"] if outer else []
            flags = [f"{name}={each}" for name, each in zip(names, outer.split(","), strict=False)]
            cells += [
                describe(train(options, task, n, [*LOCAL, *flags]), sync) for n in options.nodes
            ]
        return cells

    heads = [f"{n} nodes {outer}".strip() for outer in options.outer for n in options.nodes]
    print_table(["Loss, accuracy", "Sync", *heads], map(row, options.tasks))


if __name__ == "__main__":
    main()

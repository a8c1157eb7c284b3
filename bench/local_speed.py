"""Times local steps on a slow link, beside sync steps and DDP, and with one slow node."""

import signal
from argparse import Namespace

import launchers
import plot
from command import make_parser, print_table
from hosts import far_hosts
from launchers import HERE, Layout
from local_loss import LOCAL, Look, looks_of
from trial import new_trial

ROUND_TRIP_MS, BITS_PER_SECOND = 100, 50e6
STEPS, SLOW_STEPS = 500, 15
# Each takes its way, its steps, and its flags.
CONTENDERS: dict[str, tuple[str, int, list[object]]] = {
    "No communication": ("alone", STEPS, []),
    "Local steps": ("paceline", STEPS, LOCAL),
    "Sync": ("paceline", SLOW_STEPS, []),
    "DDP": ("ddp", SLOW_STEPS, []),
}
NODES, BATCH, SAMPLE_US, UNEVEN_STEPS, SLOWNESS = 4, 64, 1000, 3000, 3


def train(options: Namespace, layout: Layout, name: str) -> list[Look]:
    way, steps, flags = CONTENDERS[name]
    # A merge that began at a look would go on while the clock stands still.
    look_every = 70 if steps == STEPS else 5
    program = [options.python, HERE / "local_trainer.py", way, "language", steps, look_every]
    with new_trial(signal.SIGTERM) as trial:
        trial.variables["BENCH_SCHEDULE"] = str(STEPS)
        if way == "paceline":
            launchers.under_paceline(trial, options, layout, program, *flags)
        else:
            launchers.unsupervised(trial, layout, program)
        trial.wait()
        return looks_of(trial)


def on_a_slow_link(options: Namespace) -> None:
    with far_hosts(options.build, ROUND_TRIP_MS, BITS_PER_SECOND) as layout:
        looks = {name: train(options, layout, name) for name in CONTENDERS}
    ends = {name: each[-1] for name, each in looks.items()}
    seconds = {name: end.seconds / (end.step - 1) for name, end in ends.items()}
    sent = {name: end.sent_bytes / (end.step - 1) for name, end in ends.items()}
    print_table(
        ["", "A step, ms", "Speed, of no communication's", "KiB that a node sends in a step"],
        (
            [
                name,
                f"{1000 * seconds[name]:,.0f}",
                f"{seconds['No communication'] / seconds[name]:.1%}",
                f"{sent[name] / 1024:,.1f}",
            ]
            for name in looks
        ),
    )
    del looks["No communication"]
    curves = {name: [(e.seconds, e.loss) for e in its] for name, its in looks.items()}
    plot.write_losses(HERE.parent / "docs/local-steps.svg", curves)


def with_a_slow_node(options: Namespace) -> None:
    with new_trial(signal.SIGTERM) as trial:
        program = [options.build / "sleeper", UNEVEN_STEPS, BATCH, SAMPLE_US, SLOWNESS]
        launchers.under_paceline(trial, options, Layout(NODES, 1), program, "--local-steps", 100)
        trial.wait()
        seconds = max(
            float(e.split()[1]) for e in trial.output().splitlines() if e.startswith("took")
        )
    summed = (NODES - 1 + 1 / SLOWNESS) * 1e6 / SAMPLE_US
    print(
        f"\nWith one slow node: {UNEVEN_STEPS * BATCH / seconds / summed:.1%} of the summed speeds."
    )


def main() -> None:
    parts = {"link": on_a_slow_link, "node": with_a_slow_node}
    parser = make_parser("local_speed", __doc__)
    parser.add_argument("--slow", nargs="+", choices=parts, default=[*parts])
    options = parser.parse_args()
    for name in options.slow:
        parts[name](options)


if __name__ == "__main__":
    main()

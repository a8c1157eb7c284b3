"""Times real models with Paceline's defaults, beside DDP and plain PyTorch, and weighs memory."""

import contextlib
import functools
import math
import re
import signal
import statistics
import time
from argparse import Namespace
from itertools import pairwise

import launchers
from command import in_turns, make_parser, print_table, ratio, spread
from hosts import near_hosts
from launchers import HERE, Layout
from link import BITS_PER_SECOND
from memory import resident_bytes
from trial import Trial, new_trial
from watcher import descendants

MODELS = {"resnet": "ResNet-50", "gpt2": "GPT-2", "lora": "GPT-2 with LoRA"}
PLACES = {
    "loopback": "2 nodes of 1, loopback",
    "link": "2 nodes of 1, 1 Gbit/s",
    "node": "1 node of 2",
    "alone": "1 worker",
}
WARM_UP_STEPS, TIMED_STEPS, WEIGHED_STEPS = 4, 10, 3


def times_of(trial: Trial) -> list[float]:
    return next(iter(trial.clocks("0").values()), [])


def peak_mib(trial: Trial) -> float:
    """Of all processes. Reading it takes time, so these steps are not the timed ones."""
    pids = [pid for process in trial.processes for pid in descendants(process.pid)]
    until, peak = len(times_of(trial)) + WEIGHED_STEPS, 0
    while len(times_of(trial)) < until:
        if any(process.poll() is not None for process in trial.processes):
            trial.fail("the job ended while its memory was read")
        peak = max(peak, resident_bytes(pids))
        time.sleep(0.01)
    return peak / 2**20


def measure(options: Namespace, layout: Layout, model: str, under: str) -> tuple[float, float]:
    """The median step in milliseconds, and the peak memory in MiB."""
    with new_trial(signal.SIGTERM) as trial:
        program = [options.python, HERE / "model_trainer.py", model, under]
        trial.variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        if under == "paceline":
            launchers.under_paceline(trial, options, layout, program)
        else:
            launchers.unsupervised(trial, layout, program)
        last = WARM_UP_STEPS + TIMED_STEPS
        times = trial.wait_for(lambda: t if len(t := times_of(trial)) >= last else None, "it ran")
        peak = peak_mib(trial)
        losses = list(map(float, re.findall(r"the loss is (\S+)\n", trial.output())))
        if not all(map(math.isfinite, losses)) or min(losses[1:]) >= losses[0]:
            trial.fail("the loss has not fallen")
        if "is out" in trial.output() or "kept the others waiting" in trial.output():
            trial.fail("some steps ran on fewer workers")
        steps = [b - a for a, b in pairwise(times[WARM_UP_STEPS - 1 : last])]
        return statistics.median(steps) * 1000, peak


def compare(options: Namespace, layout: Layout, model: str) -> list[str]:
    peer = "plain" if layout.size == 1 else "ddp"
    both = {f"{model}, {under}": under for under in (peer, "paceline")}
    timers = {n: functools.partial(measure, options, layout, model, u) for n, u in both.items()}
    theirs, ours = (list(zip(*its, strict=True)) for its in in_turns(timers, options.runs).values())
    speed = [spread(theirs[0]), spread(ours[0]), ratio(theirs[0], ours[0])]
    memory = [f"{statistics.median(each[1]):,.0f}" for each in (theirs, ours)]
    return [*speed, *memory, ratio(ours[1], theirs[1])]


def main() -> None:
    parser = make_parser("models", __doc__, runs=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--places", nargs="+", choices=PLACES, default=PLACES)
    options = parser.parse_args()
    layouts = {"loopback": Layout(2, 1), "node": Layout(1, 2), "alone": Layout(1, 1)}
    rows = []
    for place in options.places:
        link = near_hosts(BITS_PER_SECOND)
        with link if place == "link" else contextlib.nullcontext(layouts[place]) as at:
            rows += [[PLACES[place], MODELS[m], *compare(options, at, m)] for m in options.models]
    heads = ["Peer's step, ms", "Paceline's", "Speed", "Peer's memory, MiB", "Paceline's", "Memory"]
    print_table(["Workers", "Model", *heads], rows)


if __name__ == "__main__":
    main()

"""Times a Trainer and a Lightning script under torchrun and Paceline, and a kill's pause."""

import functools
import os
import signal
import statistics
import time
from argparse import Namespace
from itertools import pairwise

import launchers
from command import in_turns, make_parser, print_table, ratio, spread
from launchers import HERE, Layout
from trial import Trial, new_trial

FRAMEWORKS = {"trainer": "Trainer", "lightning": "Lightning"}
MODELS = {"small": "a small GPT-2", "gpt2": "GPT-2", "lora": "GPT-2 with LoRA"}
WARM_UP_STEPS, LEAST_STEPS, LEAST_SECONDS = 4, 10, 3
LAYOUT = Layout(1, 2)


def start(trial: Trial, options: Namespace, framework: str, model: str, under: str) -> list[float]:
    """Returns the times of the steps after the first few."""
    trial.variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    script = [HERE / "adapted_trainer.py", framework, model]
    if under == "torchrun":
        launchers.under_torchrun(trial, options, LAYOUT, [options.python, *script])
    else:
        adapter = ["-m", "paceline.transformers"] if framework == "trainer" else []
        launchers.under_paceline(trial, options, LAYOUT, [options.python, *adapter, *script])

    def timed() -> list[float] | None:
        times = next(iter(trial.clocks("0").values()), [])[WARM_UP_STEPS:]
        return times if len(times) > LEAST_STEPS and times[-1] > times[0] + LEAST_SECONDS else None

    times = trial.wait_for(timed, "it ran")
    if "is out" in trial.output() or "kept the others waiting" in trial.output():
        trial.fail("some steps ran on fewer workers")
    return times


def median_step(times: list[float]) -> float:
    return statistics.median(b - a for a, b in pairwise(times))


def step_ms(options: Namespace, framework: str, model: str, under: str) -> tuple[float, float]:
    """Under Paceline the leader is then killed. The pause is what the survivor's longest step takes
    beyond its next ones, in which it computes both batches."""
    with new_trial(signal.SIGTERM) as trial:
        step = median_step(start(trial, options, framework, model, under))
        if under == "torchrun":
            return step * 1000, 0
        (victim,) = trial.clocks("0")
        struck = time.monotonic()
        os.kill(victim, signal.SIGKILL)

        def since() -> list[float] | None:
            (times,) = trial.clocks("1").values()
            later = [each for each in times if each > struck]
            return times[-len(later) - 1 :][:6] if len(later) >= 5 else None

        times = trial.wait_for(since, "the survivor went on")
        longest = max(b - a for a, b in pairwise(times[:3]))
        return step * 1000, max(0, longest - median_step(times[2:])) * 1000


def main() -> None:
    parser = make_parser("adapters", __doc__, runs=3)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    rows = []
    for framework in options.frameworks:
        for model in options.models:
            timers = {
                f"{framework}, {model}, {under}": functools.partial(
                    step_ms, options, framework, model, under
                )
                for under in ("torchrun", "paceline")
            }
            results = in_turns(timers, options.runs).values()
            (theirs, _), (ours, pauses) = (zip(*its, strict=True) for its in results)
            figures = [spread(theirs), spread(ours), ratio(theirs, ours), spread(pauses)]
            rows.append([FRAMEWORKS[framework], MODELS[model], *figures])
    heads = ["Step under torchrun, ms", "Under Paceline", "Speed", "Pause after a kill, ms"]
    print_table(["Script", "Model", *heads], rows)


if __name__ == "__main__":
    main()

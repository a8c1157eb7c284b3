"""Measures the memory of training with Adam, in multiples of the model's size, beside DDP's."""

import itertools
import re
import signal
import time
from pathlib import Path

from command import parse_options, print_table
from trainers import TWO_BY_TWO, Ddp, Paceline, Trainer, Workload
from trial import new_trial
from watcher import descendants

SMALL, LARGE = "16", "2560 2560 2560 2560"
SECONDS, WARM_UP_STEPS = 5, 6


def model_bytes(widths: str) -> int:
    return sum(4 * (a + 1) * b for a, b in itertools.pairwise([784, *map(int, widths.split()), 10]))


def resident_bytes(pids: list[int]) -> int:
    """What they do not share with others counts in full, and the rest in proportion."""
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    kib = (re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", text, re.MULTILINE) for text in texts)
    return 1024 * sum(map(int, itertools.chain(*kib)))


def peaks(trainer: Trainer, widths: str) -> tuple[int, int]:
    """Of the four workers, and of all processes."""
    with new_trial(signal.SIGTERM) as trial:
        trainer.start(trial, Workload(widths, steps=10**6, batch_size=32, slots=8))
        trial.wait_for(
            lambda: any(its[WARM_UP_STEPS:] for its in trial.ticks("0").values()), "it ran"
        )
        workers = [pid for rank in range(trainer.layout.size) for pid in trial.ticks(str(rank))]
        others = [pid for pid in descendants(trial.processes[0].pid) if pid not in workers]
        samples, until = [], time.monotonic() + SECONDS
        while time.monotonic() < until:
            samples.append((own := resident_bytes(workers), own + resident_bytes(others)))
            time.sleep(0.1)
        return max(own for own, _ in samples), max(whole for _, whole in samples)


def main() -> None:
    options = parse_options("memory", __doc__)
    trainers = {
        "DDP": Ddp(options),
        "Paceline": Paceline(options),
        "Paceline, `--exact`": Paceline(options, TWO_BY_TWO, "--exact"),
    }
    size = model_bytes(LARGE) - model_bytes(SMALL)
    rows = []
    tiny = {type(each): each for each in trainers.values()}
    baselines = {kind: peaks(trainer, SMALL) for kind, trainer in tiny.items()}
    for name, trainer in trainers.items():
        small, large = baselines[type(trainer)], peaks(trainer, LARGE)
        workers, whole = ((more - less) / size for less, more in zip(small, large, strict=True))
        per_node = (whole - workers) / trainer.layout.nodes
        rows.append([name, f"{workers / 4:.1f}", f"{per_node:.1f}", f"{whole:.1f}"])
    print(f"The model has {size / 2**20:.0f} MiB. What a tiny one takes is left out.")
    print_table(["In models", "A worker", "The rest of a node", "All"], rows)


if __name__ == "__main__":
    main()

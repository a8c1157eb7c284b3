"""Measures a sharded stream: its speed beside a DataLoader, and the pause after a kill."""

import argparse
import functools
import gzip
import itertools
import signal
import subprocess
import tempfile
from pathlib import Path

from command import in_turns, parse_options, print_table, ratio, spread
from trial import new_trial

HERE = Path(__file__).parent
TRAINER = HERE / "stream_trainer.py"
# Shards, loaders and the samples in a batch.
DELIVERIES = ((32, 0, 256), (32, 2, 256), (1, 0, 256), (32, 0, 32), (32, 2, 32))
# With so many shards, the readers are in the middle of one at both steps.
KILL_STEPS, KILL_SHARDS = (45, 450), 48
STEPS_AFTER_KILL = 30


def make_shards(options: argparse.Namespace, folder: Path, count: int) -> Path:
    maker = HERE.parent / "examples/make_text_shards.py"
    command = [options.python, maker, folder, "--shards", str(count)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder


def deliver(options: argparse.Namespace, way: str, folder: Path, *flags: object) -> list[float]:
    """Returns the samples a second, and the MiB by which memory grew after the first quarter."""
    with new_trial(signal.SIGTERM) as trial:
        trial.start(options.python, TRAINER, way, folder, *flags)
        trial.wait()
        return [float(each) for each in trial.output().rpartition("measured")[2].split()[:2]]


def compare_delivery(options: argparse.Namespace, folder: Path) -> None:
    rows = []
    files = {count: make_shards(options, folder / str(count), count) for count in (32, 1)}
    for shards, loaders, batch in DELIVERIES:
        flags = ("--loaders", loaders, "--batch", batch)
        ways = {
            way: functools.partial(deliver, options, way, files[shards], *flags)
            for way in ("loader", "stream")
        }
        theirs, ours = (
            list(zip(*runs, strict=True)) for runs in in_turns(ways, options.runs).values()
        )
        speeds = spread(theirs[0]), spread(ours[0]), ratio(ours[0], theirs[0])
        rows.append((str(shards), str(loaders), str(batch), *speeds, f"{max(ours[1]):.0f}"))
    heads = ["DataLoader, samples/s", "Paceline", "Ratio", "Growth, MiB"]
    print_table(["Shards", "Loaders", "Batch", *heads], rows)


def pause_ms(options: argparse.Namespace, way: str, folder: Path, step: int) -> float:
    """The survivor's longest step from the kill on."""
    with new_trial(signal.SIGTERM) as trial:
        flags = ["--dir", trial.folder / "job", "--workers-per-node", 2]
        program = [options.python, TRAINER, way, folder, "--kill-at", step]
        trial.start(
            options.build / "paceline",
            "run",
            *flags,
            "--",
            *program,
            "--steps",
            step + STEPS_AFTER_KILL,
        )
        trial.wait()
        killed = float((trial.folder / "killed").read_text())
        (times,) = trial.clocks("0").values()
        return 1000 * max(b - a for a, b in itertools.pairwise(times) if b > killed)


def compare_pauses(options: argparse.Namespace, folder: Path) -> None:
    plain = make_shards(options, folder / "plain", KILL_SHARDS)
    for path in list(plain.iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    rows = []
    for step in KILL_STEPS:
        ways = {
            way: functools.partial(pause_ms, options, way, plain, step)
            for way in ("indexable", "resumable", "stream")
        }
        indexable, resumable, skipping = in_turns(ways, options.runs).values()
        figures = (
            spread(indexable),
            spread(resumable),
            ratio(resumable, indexable),
            spread(skipping),
        )
        rows.append((str(step), *figures))
    print_table(["Step", "Indexable, ms", "With state_dict()", "Ratio", "By skipping"], rows)


def main() -> None:
    options = parse_options("streams", __doc__, runs=3)
    with tempfile.TemporaryDirectory() as folder:
        compare_delivery(options, Path(folder))
        compare_pauses(options, Path(folder))


if __name__ == "__main__":
    main()

"""Reads compressed JSON Lines for streams.py: as a job's data, or through a DataLoader."""

import argparse
import gzip
import json
import os
import random
import resource
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from step_clock import StepClock

import paceline.torch

BATCH_SIZE, SHUFFLE_BUFFER, LENGTH = 256, 10_000, 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("way", choices=["loader", "stream", "resumable", "indexable"])
parser.add_argument("folder", type=Path)
parser.add_argument("--loaders", type=int, default=0)
parser.add_argument("--steps", type=int)
parser.add_argument("--kill-at", type=int, help="rank 1 dies in this step, once")
options = parser.parse_args()
files = sorted(options.folder.glob("*.jsonl*"))


def tokens_of(line: bytes) -> torch.Tensor:
    return torch.tensor(list(json.loads(line)["text"].encode()[:LENGTH].ljust(LENGTH)))


def read(path: Path) -> Iterator[torch.Tensor]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
        yield from map(tokens_of, lines)


class Resumable:
    """Needs a file that is not compressed."""

    def __init__(self, path: Path) -> None:
        self.path, self.offset = path, 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        with self.path.open("rb") as lines:
            lines.seek(self.offset)
            for line in lines:
                self.offset += len(line)
                yield tokens_of(line)

    def state_dict(self) -> int:
        return self.offset

    def load_state_dict(self, offset: int) -> None:
        self.offset = offset


class Indexable:
    def __init__(self) -> None:
        self.lines = [line for path in files for line in path.read_bytes().splitlines()]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> torch.Tensor:
        return tokens_of(self.lines[index])


class Shuffled(torch.utils.data.IterableDataset):
    """What a script has without Paceline."""

    def __iter__(self) -> Iterator[torch.Tensor]:
        loader = torch.utils.data.get_worker_info()
        buffer: list[torch.Tensor] = []
        for path in files if loader is None else files[loader.id :: loader.num_workers]:
            for sample in read(path):
                if len(buffer) < SHUFFLE_BUFFER:
                    buffer.append(sample)
                    continue
                place = random.randrange(SHUFFLE_BUFFER)
                yield buffer[place]
                buffer[place] = sample
        yield from buffer


def make_job() -> paceline.torch.Job:
    model = torch.nn.Linear(LENGTH, 1)
    data: Any = Indexable() if options.way == "indexable" else None
    if data is None:
        source = Resumable if options.way == "resumable" else read
        data = paceline.ShardedStream(files, source, SHUFFLE_BUFFER)
    settings = {"batch_size": BATCH_SIZE, "steps": options.steps, "loaders": options.loaders}
    return paceline.torch.Job(
        model, torch.optim.SGD(model.parameters()), data=data, epochs=1, **settings
    )


def batch_sizes() -> Iterator[int]:
    if options.way == "loader":
        loader = torch.utils.data.DataLoader(Shuffled(), BATCH_SIZE, num_workers=options.loaders)
        yield from map(len, loader)
    else:
        for step in job.steps():
            yield sum(len(batch.data) for batch in step)


def measure_delivery() -> None:
    began, peaks, samples = time.perf_counter(), [], 0
    for size in batch_sizes():
        samples += size
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print("measured", samples / (time.perf_counter() - began), peaks[-1] - peaks[len(peaks) // 4])


def run_through_kill() -> None:
    clock, killed = StepClock(paceline.torch.rank()), Path(os.environ["STEP_CLOCKS"], "killed")
    for step in job.steps():
        for _ in step:
            if step.number == options.kill_at and paceline.torch.rank() == 1:
                killed.write_text(str(time.monotonic()))
                os.kill(os.getpid(), signal.SIGKILL)
        clock.tick()


torch.set_num_threads(1)
if options.way != "loader":
    job = make_job()
if options.kill_at is None:
    measure_delivery()
else:
    run_through_kill()

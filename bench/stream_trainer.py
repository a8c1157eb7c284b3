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

LENGTH, EPOCHS, EARLY_SAMPLES = 128, 2, 32_000
DEFAULT_SLOTS = 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("way", choices=["loader", "stream", "resumable", "indexable"])
parser.add_argument("folder", type=Path)
parser.add_argument("--loaders", type=int, default=0)
parser.add_argument(
    "--batch", type=int, default=32, help="the samples that the loop gets at a time"
)
parser.add_argument("--shuffle-buffer", type=int, default=1000)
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
                if len(buffer) < options.shuffle_buffer:
                    buffer.append(sample)
                    continue
                place = random.randrange(options.shuffle_buffer)
                yield buffer[place]
                buffer[place] = sample
        yield from buffer


def make_job() -> paceline.torch.Job:
    model = torch.nn.Linear(LENGTH, 1)
    data: Any = Indexable() if options.way == "indexable" else None
    if data is None:
        source = Resumable if options.way == "resumable" else read
        data = paceline.ShardedStream(files, source, options.shuffle_buffer)
    batch_size = DEFAULT_SLOTS * options.batch
    settings = {"batch_size": batch_size, "steps": options.steps, "loaders": options.loaders}
    return paceline.torch.Job(
        model, torch.optim.SGD(model.parameters()), data=data, epochs=EPOCHS, **settings
    )


class Meter:
    """Times the second epoch, and watches memory from the first's first quarter on."""

    def __init__(self) -> None:
        self.began = self.early_peak = 0.0
        self.samples = [0] * EPOCHS

    def count(self, epoch: int, batch: torch.Tensor) -> None:
        self.samples[epoch] += batch.shape[0]
        if epoch == 0:
            self.began = time.perf_counter()
        if not self.early_peak and self.samples[0] > EARLY_SAMPLES:
            self.early_peak = self.peak_mib()

    def peak_mib(self) -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def report(self) -> None:
        assert self.samples[0] == self.samples[1], self.samples
        speed = self.samples[1] / (time.perf_counter() - self.began)
        print("measured", speed, self.peak_mib() - self.early_peak)


def measure_delivery() -> None:
    meter = Meter()
    if options.way == "loader":
        loader = torch.utils.data.DataLoader(Shuffled(), options.batch, num_workers=options.loaders)
        for epoch in range(EPOCHS):
            for data in loader:
                meter.count(epoch, data)
    else:
        for step in job.steps():
            for batch in step:
                meter.count(step.epoch, batch.data)
    meter.report()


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

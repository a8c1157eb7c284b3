"""The model and data that the compared trainers share. `Workload` in trainers.py steers it."""

import gzip
import itertools
import os
import time
from pathlib import Path

import torch
from torch import nn

DATA = Path("/usr/share/datasets/fashion-mnist")
WIDTHS = [784, *map(int, os.environ.get("BENCH_WIDTHS", "256 128").split()), 10]
STEPS = int(os.environ.get("BENCH_STEPS", "500"))
BATCH_SIZE = int(os.environ.get("BENCH_BATCH_SIZE", "256"))
SLOTS = int(os.environ.get("BENCH_SLOTS", "4"))
SLEEP_SECONDS = float(os.environ.get("BENCH_SLEEP_SECONDS", "0"))
SAMPLE_SECONDS = float(os.environ.get("BENCH_SAMPLE_SECONDS", "0"))
SLOW_RANK, SLOWNESS = 1, 3


def read_idx(name: str, header_size: int) -> torch.Tensor:
    content = bytearray(gzip.decompress((DATA / f"{name}-ubyte.gz").read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header_size)


def load(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = read_idx(f"{part}-images-idx3", 16).view(-1, 784)
    return images, read_idx(f"{part}-labels-idx1", 8).long()


def make_model() -> nn.Module:
    torch.manual_seed(0)
    pairs = itertools.pairwise(WIDTHS)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), 0.001 if WIDTHS[1] < 1000 else 0.0002, fused=True)


def draw_batch(step: int, samples: int, orders: dict[int, torch.Tensor]) -> torch.Tensor:
    """For the peers, which leave the order of the samples to the script."""
    epoch, index = divmod(step, samples // BATCH_SIZE)
    if epoch not in orders:
        orders.clear()
        orders[epoch] = torch.randperm(samples, generator=torch.Generator().manual_seed(epoch))
    return orders[epoch][index * BATCH_SIZE : (index + 1) * BATCH_SIZE]


def sleep(rank: int, slots: int = 1) -> None:
    if SLEEP_SECONDS:
        time.sleep(SLEEP_SECONDS * slots * (SLOWNESS if rank == SLOW_RANK else 1))


def print_accuracy(model: nn.Module) -> None:
    images, labels = (each[:2000] for each in load("t10k"))
    with torch.no_grad():
        right = sum(
            (model(some / 255).argmax(1) == theirs).sum()
            for some, theirs in zip(images.split(500), labels.split(500), strict=True)
        )
    print(f"test accuracy {right / len(labels):.3f}", flush=True)

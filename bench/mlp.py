"""The example's model and data in PyTorch, for the trainers that are compared."""

import gzip
import os
from pathlib import Path
from typing import TextIO

import torch
from torch import nn

DATA = Path("/usr/share/datasets/fashion-mnist")
EPOCHS = 4
BATCH_SIZE = 256


def read_idx(name: str, header_size: int) -> torch.Tensor:
    content = bytearray(gzip.decompress((DATA / f"{name}-ubyte.gz").read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header_size)


def load(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = read_idx(f"{part}-images-idx3", 16).view(-1, 784)
    return images, read_idx(f"{part}-labels-idx1", 8).long()


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), 0.001, fused=True)


def open_clock(rank: int) -> TextIO:
    """Written line by line, because a restart ends the survivors too."""
    return (Path(os.environ["STEP_CLOCKS"]) / f"{rank}@{os.getpid()}").open("w", buffering=1)


def print_accuracy(model: nn.Module) -> None:
    images, labels = load("t10k")
    print(f"test accuracy {(model(images / 255).argmax(1) == labels).float().mean():.3f}")

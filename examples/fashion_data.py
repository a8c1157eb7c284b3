"""Zalando Research's Fashion-MNIST, from IDX files, and the options that both CNN examples take."""

import argparse
import gzip
import random
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SIDE, MARGIN = 28, 2


def read_idx(path: Path) -> NDArray[np.uint8]:
    packed = path.with_suffix(".gz")
    if not path.exists() and not packed.exists():
        raise SystemExit(f"{path} is missing; install dataset-fashion-mnist, or give --data")
    try:
        content = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise SystemExit(f"{path} is damaged or truncated: {error}") from None


class Images:
    """Paceline seeds `random` for each slot, so augmentation is the same whoever does it."""

    def __init__(self, folder: Path, part: str, augment: bool = False) -> None:
        self.images = read_idx(folder / f"{part}-images-idx3-ubyte")
        self.labels = read_idx(folder / f"{part}-labels-idx1-ubyte").astype(np.int64)
        self.augment = augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], np.int64]:
        image = self.images[index]
        if self.augment:
            canvas = np.zeros((SIDE + 2 * MARGIN, SIDE + 2 * MARGIN), np.uint8)
            top, left = random.randint(0, 2 * MARGIN), random.randint(0, 2 * MARGIN)
            canvas[top : top + SIDE, left : left + SIDE] = image[:, :: random.choice((1, -1))]
            image = canvas[MARGIN:-MARGIN, MARGIN:-MARGIN]
        return image[None].astype(np.float32) / np.float32(255), self.labels[index]

    def part(self, number: int, parts: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        images = self.images[number::parts, None].astype(np.float32) / np.float32(255)
        return images, self.labels[number::parts].copy()


class EarlyStopping:
    """It is part of the job's state, so a joiner or a resumed job knows the best score too."""

    def __init__(self, patience: int) -> None:
        self.patience = patience
        self.best, self.bad_epochs = 0.0, 0

    def has_had_enough(self, score: float) -> bool:
        self.bad_epochs = 0 if score > self.best else self.bad_epochs + 1
        self.best = max(self.best, score)
        return self.bad_epochs >= self.patience

    def state_dict(self) -> dict[str, float]:
        return {"best": self.best, "bad_epochs": self.bad_epochs}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.best, self.bad_epochs = state["best"], int(state["bad_epochs"])


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=256, help="over all workers")
    parser.add_argument("--loaders", type=int, default=1, help="processes for each worker")
    parser.add_argument("--patience", type=int, default=2, help="epochs without a better score")
    return parser.parse_args()

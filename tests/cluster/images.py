"""A small data set in Fashion-MNIST's files."""

import struct

import numpy as np


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_images(folder):
    """Noisy images, each with one bright row that gives its class away."""
    folder.mkdir()
    chance = np.random.default_rng(0)
    for part, count in (("train", 700), ("t10k", 100)):
        labels = chance.integers(10, size=count, dtype=np.uint8)
        images = chance.integers(60, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(count), 2 * labels] = 255
        (folder / f"{part}-images-idx3-ubyte").write_bytes(idx(images))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    return folder

"""The example trainer, and how it reads its data."""

import gzip
import re

import numpy as np
import pytest
from harness import EXAMPLE, workers_of
from images import idx
from reader import read_checkpoint

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.mark.sample
def test_plain_and_gzipped_files_train_to_the_same_bits(lab, other_lab, data):
    program = [EXAMPLE, "--data", data, "--epochs", 8]
    assert lab.run("--exact", program=program).wait().out == "test accuracy 1.000\n"
    for path in list(data.iterdir()):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    run = other_lab.run("--exact", nodes=2, workers=2, program=program).wait()
    assert run.out == "test accuracy 1.000\n"
    one, four = (read_checkpoint(each.dir, 88)[1] for each in (lab, other_lab))
    assert len(one) == 18
    assert {k: v.tobytes() for k, v in one.items()} == {k: v.tobytes() for k, v in four.items()}


def flip_middle(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 0xFF]) + data[middle + 1 :]


@pytest.mark.sample
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (LABELS, None, "cannot open"),
        (IMAGES, lambda _: b"", "is truncated"),
        (IMAGES, lambda data: data[:-1], "is truncated"),
        (IMAGES, lambda data: gzip.compress(data)[:5000], "is truncated"),
        (IMAGES, lambda data: gzip.compress(data)[:-4], "is truncated"),
        (IMAGES, lambda data: flip_middle(gzip.compress(data, 0)), "is damaged"),
        (IMAGES, lambda data: data[:4] + b"\xff" * 4 + data[8:], "is truncated"),
        (IMAGES, lambda data: data + b"x", "has more than the 700 items"),
        (IMAGES, lambda _: b"<html>not found</html>", "is not an IDX file of images"),
        (IMAGES, lambda _: idx(np.zeros((700, 32, 32), np.uint8)), "images of 32x32"),
        (LABELS, lambda _: idx(np.zeros(699, np.uint8)), "has 699 labels"),
        (LABELS, lambda _: idx(np.full(700, 10, np.uint8)), "has the label 10 at item 0"),
    ],
)
def test_a_bad_file_is_named(lab, data, name, spoil, message):
    path = data / name
    if spoil is None:
        path.unlink()
    else:
        path.write_bytes(spoil(path.read_bytes()))
    error = lab.start(EXAMPLE, "--data", data).wait(1).err
    assert str(path) in error
    assert message in error


@pytest.mark.full
def test_fashion_mnist_ends_with_the_same_bits_after_a_kill(lab, other_lab):
    program = [EXAMPLE, "--epochs", 2]
    undisturbed = other_lab.run("--exact", program=program).wait()
    run = lab.run("--exact", nodes=2, workers=2, program=program)
    lab.kill(workers_of(lab.wait_training(4))["n0.0"]["pid"])
    assert run.wait().out == undisturbed.out
    assert float(re.fullmatch(r"test accuracy (.*)\n", run.out)[1]) > 0.83
    assert lab.events("slots_moved")
    one, four = (read_checkpoint(each.dir, 1876)[1] for each in (other_lab, lab))
    assert {k: v.tobytes() for k, v in one.items()} == {k: v.tobytes() for k, v in four.items()}

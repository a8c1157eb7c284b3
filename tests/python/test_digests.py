"""Which differences between two datasets their digests show, and which they must not."""

import random

import numpy as np
import pytest

from paceline._data.digest import digest


@pytest.fixture
def differ(torch_kit, monkeypatch):
    framework = torch_kit.api.Job._framework_class()
    monkeypatch.setattr("paceline._data.digest._SECONDS", 1000)

    def of(load, length):
        def seeded(index):
            np.random.seed(index % 2**32)
            return load(index)

        return digest(length, seeded, framework)

    def differ(one, other, length=40):
        pairs = zip(of(one, length), of(other, length), strict=True)
        return any(a != b and "?" not in (a, b) for a, b in pairs)

    return differ


def kinds(torch):
    return {
        "one-hot": lambda i: torch.eye(700)[i],
        "number": lambda i: i,
        "float with an offset": lambda i: 1000 + i / 7,
        "tokens": lambda i: {"ids": [7, i, 3, 3, 9], "mask": np.ones(5, bool)},
        "file": lambda i: (f"/data/{i}.png", 0),
        "last of many": lambda i: (0, 1, 2, "a", b"b", [{"x": np.float32([i, 1])}]),
        "bfloat16": lambda i: torch.full((3,), i).bfloat16(),
    }


def test_another_order_or_one_other_sample_shows(differ, torch_kit):
    for name, load in kinds(torch_kit.core).items():
        order = random.Random(name).sample(range(40), 40)
        assert not differ(load, load), name
        assert differ(load, lambda i, load=load, order=order: load(order[i])), name
        assert differ(load, lambda i, load=load: load(99 if i == 17 else i)), name
    assert differ(lambda i: i, lambda i: i ^ 1, length=10**12)


@pytest.mark.parametrize("seed", range(10))
def test_rounding_and_augmentation_do_not_show(differ, seed):
    rows = np.random.default_rng(seed).normal(size=(40, 30)).astype("float32")
    rounded = rows * np.random.default_rng(seed).choice([1 - 1e-6, 1 + 1e-6], rows.shape)
    assert not differ(lambda i: (rows[i], rows[i, 0]), lambda i: (rounded[i], rounded[i, 0]))

    def seeded(index):
        return rows[index] + np.random.normal()

    def with_own_generator(number, label=lambda i: i):
        rng = random.Random(seed * 2 + number)
        rate, size = (0.02, 0.1, 0.5, 1)[seed % 4], (1e-3, 1)[seed % 2]
        return lambda i: (rows[i] + size * rng.choice([1, 2]) * (rng.random() < rate), label(i))

    assert not differ(seeded, seeded)
    assert not differ(with_own_generator(0), with_own_generator(1))
    assert differ(with_own_generator(0), with_own_generator(1, label=lambda i: 39 - i))


def test_another_folder_or_a_bad_sample_does_not_show(differ):
    assert not differ(lambda i: f"/mnt/a/{i}.png", lambda i: f"/scratch/{i}.png")
    assert not differ(lambda i: i, lambda i: i if i != 17 else 1 / 0)

"""What a correct run of the counter program leaves behind."""

from collections import namedtuple

import numpy as np

# With the counter's defaults an epoch has 26 steps, the last of them short.
SAMPLES = 1003
STEPS_PER_EPOCH = 26
# Enough that a slowed job outlasts whatever a test does to it.
LONG = {"epochs": 20}
FOUR = ["n0.0", "n0.1", "n1.0", "n1.1"]


def assert_same_run(finals, reference, exact, workers=None):
    assert finals
    if workers is not None:
        assert sorted(finals) == sorted(workers)
    for final in finals.values():
        assert len(final["counts"]) == len(reference["counts"])
        assert set(final["counts"]) == {1}, "each sample counts once in each epoch"
        assert final["steps"] == reference["steps"]
        assert final["mapped"] == next(iter(finals.values()))["mapped"], "a map has one outcome"
        assert final["values"] == next(iter(finals.values()))["values"], "replicas agree"
        if exact:
            assert final["values"] == reference["values"]
        else:
            np.testing.assert_allclose(final["values"], reference["values"], rtol=1e-4, atol=1e-5)
    assert sum(final["leader"] for final in finals.values()) == 1


def saved_steps(folder):
    return sorted({int(path.name.split("-")[1]) for path in folder.rglob("step-*")})


def files_of(folder, step, pattern):
    return sorted(path for path in folder.rglob(pattern) if f"step-{step:09}-" in path.parent.name)


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


LoggedStep = namedtuple("LoggedStep", "number passes counters")


def logged_steps(lab, worker):
    """The whole lines that tests/programs/tables.c has logged."""
    lines = (lab.folder / f"log-{worker}").read_text().split("\n")[:-1]
    halves = ([list(map(int, half.split())) for half in line.split(":")] for line in lines)
    return [LoggedStep(number, passes, counters) for (number, *passes), counters in halves]

"""What the tests of the Python package share."""

import sys
from pathlib import Path

import numpy as np

PROGRAMS = Path(__file__).parent / "programs"


def program(name):
    return sys.executable, PROGRAMS / f"{name}.py"


def points(count=24):
    rng = np.random.default_rng(0)
    return [(row[:3], row[3:]) for row in rng.normal(size=(count, 5)).astype("float32")]


def small_job(kit, model=None, **settings):
    kit.seed(0)
    model = kit.nn.Linear(3, 2) if model is None else model
    optimizer = kit.sgd(model.parameters())
    settings = {"data": points(), "batch_size": 8, "micro_batch": 3, "steps": 3, **settings}
    return kit.api.Job(model, optimizer, **settings), model, optimizer


def square_loss(model, data):
    return ((model(data[0]) - data[1]) ** 2).mean()


def run_inner(step, model):
    for batch in step:
        batch.backward(square_loss(model, batch.data))


def stacked(kit, indices, data=None):
    data = data or points()
    return [kit.tensor(np.stack([data[i][part] for i in indices])) for part in (0, 1)]


def assert_close(one, other, tolerance=1e-5):
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for name in one:
            assert_close(one[name], other[name], tolerance)
    else:
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)

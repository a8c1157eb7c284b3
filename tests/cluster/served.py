"""Running tests/programs/served.c, and what its weights must be."""

import numpy as np
from harness import BUILD

SERVED = BUILD / "test-served"
BATCH, STEPS_PER_EPOCH = 4, 30


def rate_at(step):
    return 0.25 + 0.75 * (1 - step / 1000) ** 2


def run_async(lab, *flags, servers=2, **settings):
    return lab.run("--mode", "async", "--servers", servers, *flags, program=[SERVED], **settings)


def confirmed(lab):
    """Each step that a worker was told counts, as (number, staleness, rate), by worker."""
    return {
        path.name.removeprefix("log-"): [
            (int(number), int(age), float(rate))
            for number, age, rate in map(str.split, path.read_text().splitlines())
        ]
        for path in lab.folder.glob("log-*")
    }


def assert_nothing_was_taken_back(lab):
    numbers = [step[0] for steps in confirmed(lab).values() for step in steps]
    assert numbers
    assert len(numbers) == len(set(numbers))
    assert not lab.events("state_lost")


def assert_weights(lab, epochs=4, in_order=True):
    """Every worker ends with weights to which each step was applied once, at its own rate."""
    steps, finals = epochs * STEPS_PER_EPOCH, lab.take_finals()
    assert sum(final["leader"] for final in finals.values()) == 1
    assert len({final["founder"][0] for final in finals.values()}) == 1
    for final in finals.values():
        if in_order:
            rates = [rate_at(step) if step < steps else 0 for step in range(1000)]
            np.testing.assert_allclose(final["rates"], rates, rtol=1e-6)
        assert set(final["counts"]) == {epochs / BATCH}
        # With a constant gradient, each of Adam's steps is 1 only if its state is all there.
        np.testing.assert_allclose(final["ballast"], steps, rtol=1e-4)
        np.testing.assert_allclose(final["variance"], 4 * (1 - 0.999**steps), rtol=1e-4)
    return finals

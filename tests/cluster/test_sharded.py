"""A sharded stream in a C program."""

import pytest
from harness import BUILD

SHARDED = (BUILD / "test-sharded",)
# A sample adds 1 in the first epoch, and 11 in the second.
COUNTS = [12 * (number < length) for length in (60, 0, 13, 32, 1, 45, 24) for number in range(60)]


@pytest.mark.sample
@pytest.mark.parametrize("flags", [(), ("--mode", "async")], ids=["sync", "async"])
def test_every_sample_counts_once_through_a_kill_and_a_resume_on_more_workers(lab, flags):
    lab.slow_down()
    lab.run(*flags, nodes=2, program=SHARDED, kill="*:4", pause="*:12").wait()
    assert lab.status()["state"] == "stopped"
    assert lab.events("worker_died")
    lab.drop_finals()
    lab.speed_up()
    lab.run(*flags, workers=5, program=SHARDED).wait()
    status = lab.status()
    assert (status["state"], status["step"]) == ("finished", status["total_steps"])
    assert all(final == COUNTS for final in lab.take_finals().values())


def test_alone_it_finishes_too(lab):
    assert lab.alone(*SHARDED) == COUNTS

"""`job.log()` and `paceline stack`."""

import numpy as np
import pytest
from harness import wait_for
from jobs import program, small_job
from watching import curves_of, report_of


def test_metrics_are_averaged_and_a_stuck_worker_shows_its_stack(lab, kit):
    run = lab.run(nodes=2, program=program("watched"), kit=kit.name, hold="n1.0:5")
    wait_for((lab.folder / "stuck").exists, "n1.0 get stuck")
    for _ in range(2):
        stack = lab.do("stack", "--dir", lab.dir, "n1.0")
        assert stack.count("in stuck_in_here") == 1
        assert "watched.py" in stack
    lab.release()
    # The signal ends the sleep.
    lab.do("stack", "--dir", lab.dir, "n1.0")
    run.wait()
    curves = curves_of(report_of(lab)["history"])
    assert curves["val/twice"] == {step: 2 * step for step in range(1, 21)}
    assert curves["rank"] == dict.fromkeys(range(1, 21), 0.5)
    assert lab.status()["metrics"]["final"] == {"step": 20, "value": 0.5}
    assert "nothing" not in curves
    assert not lab.events("worker_died")


def test_what_cannot_be_logged_is_refused_and_the_job_goes_on(kit):
    job, _, _ = small_job(kit)
    for value in ["0.9", None, [1], np.ones(2), kit.tensor([1.0, 2.0])]:
        with pytest.raises(TypeError, match="the metric 'a' is a .*; give one number"):
            job.log(a=value)
    for name in ["", "é" * 51, "a\0b", 7]:
        with pytest.raises(ValueError, match="cannot be a metric's name"):
            job.log({name: 1})
    with pytest.raises(TypeError, match="takes names with values"):
        job.log("accuracy")
    job.log(values=1, self=True)
    assert next(iter(job.steps())).number == 0

"""An error that no restart can help ends the job at once, and is shown once."""

import signal
import sys

import pytest
from described import DESCRIBED, checkpoint_files, run, steps_at_end
from harness import workers_of


def restarts(lab):
    return sum(worker["restarts"] for worker in workers_of(lab.status()).values())


@pytest.mark.sample
@pytest.mark.parametrize(
    "when",
    [{"fail_first": "*:0"}, {"fail_in_slot": "n1.0:3"}, {"fail_last": "*:0"}],
    ids=str,
)
def test_a_program_can_fail_its_job_at_any_time(lab, when):
    failed = run(lab, nodes=2, workers=2, **when).wait(1)
    assert failed.err.count("the loop is wrong") == 1
    assert not lab.events("worker_died")
    assert restarts(lab) == 0
    assert [one["step"] for one in lab.checkpoints()] == ([10] if "fail_last" in when else [])


@pytest.mark.parametrize("script", ["import no_such_module", "def f(:"])
def test_an_error_of_every_worker_is_shown_once_and_spares_the_checkpoints(lab, script):
    run(lab, pause="*:3").wait()
    files = checkpoint_files(lab.dir)
    failed = lab.run(nodes=2, workers=2, program=[sys.executable, "-c", script]).wait(1)
    assert failed.err.count('File "<string>"') == 1
    assert "every worker had the same error" in failed.err
    assert lab.do("logs", "--dir", lab.dir).count('File "<string>"') == 4
    assert checkpoint_files(lab.dir) == files
    assert steps_at_end(run(lab)) == 10


def test_an_error_in_every_slot_of_the_first_step_blames_no_sample(lab):
    failing = run(lab, workers=2, hold="*:0", typo_in_slot="*:0")
    lab.wait_held("n0.0", "n0.1")
    lab.release()
    assert "every worker had the same error" in failing.wait(1).err


def test_one_workers_crash_at_the_start_is_restarted(lab):
    assert steps_at_end(run(lab, workers=2, crash_first="n0.1:0")) == 10
    assert restarts(lab) == 1


def test_a_wrong_program_on_a_late_node_costs_only_that_worker(lab):
    coord = lab.coord()
    first = lab.node(coord.address, "a", program=[DESCRIBED], hold="a.0:3")
    lab.wait_held("a.0")
    lab.node(coord.address, "b", program=[DESCRIBED], fail_first="*:0")
    assert "b.0 was refused: the loop is wrong" in lab.wait_event("worker_refused")["text"]
    lab.release()
    assert steps_at_end(first) == 10
    coord.wait()


def test_a_passing_error_at_start_up_does_not_fail_a_job_that_has_trained(lab):
    coord = lab.coord()
    node = lab.node(coord.address, "a", program=[DESCRIBED, 10**6])
    lab.wait_steps(5)
    lab.kill(node.pid, signal.SIGTERM)
    node.wait()
    lab.node(coord.address, "a", program=[DESCRIBED, 10**6], crash_first="*:0")
    lab.wait_event("worker_died")
    lab.wait_steps(5)


def test_a_start_that_fails_in_its_first_step_leaves_an_ended_job_ended(lab):
    run(lab, end="*:3").wait()
    run(lab, "--epochs 4", workers=2, fail_in_slot="*:4").wait(1)
    assert lab.status()["state"] == "stopped"
    assert steps_at_end(run(lab)) == 4

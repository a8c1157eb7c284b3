"""There is exactly one leader before the loop, after leaving it, and at its end."""

import pytest
from described import DESCRIBED, run, steps_at_end
from served import run_async


def test_a_program_that_runs_alone_always_leads(lab):
    assert lab.start(DESCRIBED, leave="*:3").wait().out.splitlines() == [
        "solo leads before the loop, with 0 steps",
        "solo leads after the loop, with 4 steps",
    ]


@pytest.mark.parametrize(("nodes", "workers"), [(2, 1), (1, 2)])
def test_a_worker_that_is_restarted_into_the_job_does_not_lead_again(lab, nodes, workers):
    rank_0_crashes = 'if [ "$RANK" = 0 ]; then export TEST_CRASH=*:2; else export TEST_HOLD=*:6; fi'
    program = ["sh", "-c", f'{rank_0_crashes}; exec "$0"', DESCRIBED]
    job = lab.run(nodes=nodes, workers=workers, program=program)
    lab.wait_status(restarted_and_back, "rank 0 come back")
    lab.release()
    assert steps_at_end(job) == 10
    assert job.out.count("before the loop") == 1


def restarted_and_back(status):
    workers = [worker for node in status["nodes"] for worker in node["workers"]]
    return any(w["restarts"] == 1 and w["state"] in ("following", "training") for w in workers)


@pytest.mark.parametrize(
    ("way", "steps"), [({"leave": "*:3"}, 4), ({"leader_leaves": "*:0"}, None)], ids=str
)
def test_the_last_to_leave_leads_and_has_the_newest_state(lab, way, steps):
    found = steps_at_end(run(lab, "--epochs 100", nodes=2, workers=2, **way))
    assert found == lab.status()["checkpoint"]["step"] == (steps or found)


def test_one_worker_leads_after_all_have_left_in_async_mode(lab):
    assert run_async(lab, workers=3, break_off="*:20").wait().out == "leads after leaving\n"

"""Replicas that differ, and weights that stop being finite."""

import re

import numpy as np
import pytest
from checks import assert_same_run, saved_steps
from harness import COUNTER, workers_of
from safetensors.numpy import load_file

BALLAST = 300_000
SAVES = ["--checkpoint-every", 20, "--keep", 9]


def export(lab, step):
    lab.do("checkpoint", "export", "--dir", lab.dir, "--step", step, f"{step}.safetensors")
    return load_file(lab.folder / f"{step}.safetensors")


def saved(lab):
    return sorted(each["step"] for each in lab.checkpoints())


def assert_ends_undisturbed(lab, run, **settings):
    run.wait()
    finals = lab.take_finals()
    assert_same_run(finals, lab.alone(**settings, PACELINE_EXACT=1), exact=True)
    assert lab.status()["state"] == "finished"


@pytest.mark.parametrize("by", ["last bit", "much"])
@pytest.mark.parametrize(
    ("nodes", "odd", "weight"),
    [
        pytest.param(3, "n0.0", BALLAST - 1, marks=pytest.mark.sample),
        (3, "n1.0", 0),
        (3, "n2.0", BALLAST // 2),
        (2, "n0.0", BALLAST - 1),
        (2, "n1.0", 1),
    ],
)
def test_one_changed_weight_reaches_no_checkpoint_and_changes_no_final_bit(
    lab, nodes, odd, weight, by
):
    """Each weight lies outside the share that its worker writes."""
    damage = dict(damage=f"{odd}:44", damaged_weight=weight, damage_by=by)
    run = lab.run("--exact", *SAVES, nodes=nodes, ballast=BALLAST, **damage)
    assert_ends_undisturbed(lab, run, ballast=BALLAST)
    (event,) = lab.events("replica_drift")
    assert "model/ballast" in event["text"]
    assert event["worker"] == (odd if nodes == 3 else None)
    assert ("no majority says which is right" in event["text"]) == (nodes == 2)
    assert all(export(lab, step)["ballast"].max() < 1e20 for step in saved(lab))


@pytest.mark.parametrize("step", [3, 103])
@pytest.mark.parametrize("by", ["much", "nan"])
def test_a_weight_that_spoils_every_gradient_is_undone_without_a_checkpoint_too(lab, by, step):
    run = lab.run("--exact", workers=3, damage=f"n0.1:{step}", damage_by=by)
    assert_ends_undisturbed(lab, run)
    assert (lab.folder / "damaged-n0.1").exists()


def test_workers_that_have_always_agreed_allow_no_rounding_without_exact_either(lab):
    damage = dict(damage="n0.1:44", damaged_weight=0, damage_by="last bit")
    lab.run(*SAVES, workers=3, ballast=BALLAST, **damage).wait()
    assert lab.events("replica_drift")[0]["worker"] == "n0.1"
    assert not [event for event in lab.events("warning") if "rounding" in event["text"]]


def test_damage_that_shows_as_the_workers_leave_fails_the_job_and_stays_on_no_disk(lab):
    run = lab.run(*SAVES, workers=2, damage="n0.0:42", quit="*:50").wait(1)
    assert "the steps from 40 on are lost" in run.err
    assert saved_steps(lab.dir) == [20, 40]


def test_workers_that_leave_at_the_step_where_damage_had_shown_are_saved(lab):
    lab.run(*SAVES, workers=2, damage="n0.0:42", quit_second_time="*:59").wait()
    assert lab.status()["checkpoint"]["step"] == 60


def test_a_joiner_never_keeps_the_state_of_a_damaged_replica(lab):
    coord = lab.coord("--exact", "--min-nodes", 2, *SAVES)
    cues = dict(ballast=BALLAST, damage="a.0:41", damaged_weight=7, hold="*:43")
    nodes = [lab.node(coord.address, name, **cues) for name in "ab"]
    lab.wait_held("a.0", "b.0")
    nodes.append(lab.node(coord.address, "c", ballast=BALLAST))
    lab.wait_event("node_joined", 3)
    lab.release()
    for node in nodes:
        node.wait()
    assert_ends_undisturbed(lab, coord, ballast=BALLAST)


@pytest.mark.parametrize("nodes", [2, 3])
def test_a_difference_that_comes_back_fails_the_job_with_a_sound_checkpoint(lab, nodes):
    run = lab.run(*SAVES, nodes=nodes, drift="n1.0:44").wait(1)
    status = lab.status()
    assert status["state"] == "failed"
    assert "model/table" in status["reason"]
    assert "it is the program's doing" in run.err
    assert max(saved(lab)) <= 44


def test_replicas_that_only_round_differently_finish_with_no_step_redone(lab):
    lab.run(*SAVES, nodes=3, rounds_up="n1.0:0").wait()
    finals = lab.take_finals()
    reference = lab.alone()
    assert sum(final["computed"] for final in finals.values()) >= reference["steps"]
    for final in finals.values():
        np.testing.assert_allclose(final["values"], reference["values"], rtol=1e-3, atol=1e-4)
        assert set(final["counts"]) == {1}
    (warning,) = [event for event in lab.events("warning") if "rounding" in event["text"]]
    assert "a copy brings them together" in warning["text"]
    assert not lab.events("replica_drift")
    assert not lab.events("state_lost")
    assert len(lab.events("job_started")) == 1


@pytest.mark.parametrize(("nodes", "workers"), [(1, 1), (2, 2)])
def test_weights_that_stop_being_finite_fail_the_job_and_prune_nothing(lab, nodes, workers):
    flags = ["--checkpoint-every", 20, "--keep", 1]
    lab.slow_down()
    run = lab.run(*flags, nodes=nodes, workers=workers, blow_up="*:35", dawdle_ms=2).wait(1)
    assert re.search(r"stopped being finite in step 35: 'model/(weights|tied)'", run.err)
    assert lab.status()["state"] == "failed"
    assert saved(lab) == [20]
    assert all(np.isfinite(tensor).all() for tensor in export(lab, 20).values())
    lab.speed_up()
    lab.run(*flags).wait()
    assert set(lab.take_finals()["n0.0"]["counts"]) == {1}


def test_a_mask_may_be_infinite_but_hides_no_other_weight(lab):
    mask = dict(workers=2, ballast=100, masked=1)
    lab.run(*SAVES, **mask, stop="*:29").wait()
    run = lab.run(*SAVES, **mask, blow_up="*:50").wait(1)
    assert "stopped being finite in step 50: 'model/ballast'" in run.err


def test_after_going_back_to_the_start_no_worker_does_the_steps_alone(lab):
    late = 'if [ -e "$TEST_DIR/seen-$PACELINE_WORKER" ]; then [ $PACELINE_WORKER = n0.1 ] || '
    late += 'until [ -e "$TEST_DIR/release" ]; do sleep 0.02; done; fi; '
    late += 'touch "$TEST_DIR/seen-$PACELINE_WORKER"; exec "$0"'
    run = lab.run(workers=2, program=["sh", "-c", late, COUNTER], drift="n0.1:5")
    lab.wait_event("replica_drift")

    def waits_for_the_other(status):
        other = workers_of(status).get("n0.1", {})
        return "waiting for n0.0 to start" in (status["reason"] or "") and other.get("pid")

    lab.wait_status(waits_for_the_other, "the wait")
    lab.release()
    assert "it is the program's doing" in run.wait(1).err

"""Python workers in real jobs. Each exact one must end as one undisturbed process does."""

import json
import shutil
import signal

import numpy as np
import pytest
from harness import ROOT, pids_of, states_of, wait_for
from jobs import assert_close, program
from safetensors.numpy import load_file
from trainer import Trainer

TRAINER = program("trainer")


def run(lab, kit, *flags, **settings):
    return lab.run("--exact", *flags, program=TRAINER, kit=kit.name, **settings)


def undisturbed(kit, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACELINE_EXACT", "1")
        return json.loads(json.dumps(Trainer(kit, steps).run()))


def assert_undisturbed(lab, kit, workers):
    status, finals = lab.status(), lab.take_finals()
    assert status["checkpoint"]["step"] == status["step"]
    expected = undisturbed(kit, status["step"])
    assert [final["state"] for final in finals.values()] == [expected] * workers
    assert not lab.events("replica_drift")
    return list(finals.values())


def stop(lab, process):
    lab.speed_up()
    lab.do("stop", "--dir", lab.dir)
    process.wait()


def test_leaving_forking_and_a_kill_change_no_bit(lab, kit):
    lab.slow_down()
    cues = dict(break_inner="n0.0:2", fork="n1.0:3", break_both="n1.0:5", evaluate="n0.0:9")
    process = run(lab, kit, nodes=2, loaders=1, founder="n0.0", kill="n1.0:20", **cues)
    lab.wait_status(lambda s: s["step"] > 14 and states_of(s)["n0.0"] == "following", "n1.0 alone")
    lab.release()
    lab.wait_event("worker_died")
    status = lab.wait_status(lambda s: s["nodes"][1]["workers"][0]["step"] > 25, "n1.0 back")
    lab.wait_training(2, step=status["step"] + 8)
    assert lab.status()["lr"] in (0.0025, 0.00125)
    stop(lab, process)
    finals = assert_undisturbed(lab, kit, workers=2)
    assert sorted(final["leader"] for final in finals) == [False, True]
    assert len(lab.events("worker_died")) == 1
    assert all(any(lab.folder.glob(f"{cue}-*")) for cue in cues)
    assert not lab.live_pids()


def test_the_last_to_leave_saves_and_the_job_resumes_from_there(lab, kit):
    run(lab, kit, steps=16, quit="*:8").wait()
    assert (lab.status()["state"], lab.status()["step"]) == ("stopped", 9)
    assert_undisturbed(lab, kit, workers=1)
    run(lab, kit, steps=16).wait()
    (final,) = assert_undisturbed(lab, kit, workers=1)
    assert final["finished"]
    lab.do("checkpoint", "export", "--dir", lab.dir, "model.safetensors")
    exported = load_file(lab.folder / "model.safetensors")
    assert {k: np.float64(v).tolist() for k, v in exported.items()} == final["state"]["weights"]


def test_the_first_format_still_opens(lab, kit):
    shutil.copytree(ROOT / f"tests/fixtures/format-1-{kit.name}", lab.dir)
    process = lab.run(program=TRAINER, kit=kit.name, steps=18).wait()
    assert "resuming from the checkpoint of step 14" in process.err
    resumed, expected = lab.take_finals()["n0.0"]["state"], undisturbed(kit, 18)
    # Its rounding was another's. The gradient of a bias before a norm is nothing but rounding.
    for name in expected["weights"].keys() - {"1.0.bias", "1.1.running_mean", "1.1._mean"}:
        assert_close(resumed["weights"][name], expected["weights"][name], 1e-4)
    assert resumed["scale"] == expected["scale"]
    assert str(2**100) in resumed["average"]


def test_workers_that_all_leave_before_their_update_save_the_step_before(lab, kit):
    run(lab, kit, workers=2, quit_unapplied="*:5").wait()
    assert lab.status()["step"] == 5
    assert_undisturbed(lab, kit, workers=2)


def test_a_finished_job_yields_nothing_and_another_model_is_refused(lab, kit):
    run(lab, kit, steps=3).wait()
    lab.drop_finals()
    run(lab, kit, steps=3, founder="nobody").wait()
    assert_undisturbed(lab, kit, workers=1)
    assert "the shape of 2.weight is" in run(lab, kit, steps=5, late_width=3).wait(1).err


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("way", ["quit", "interrupt"])
def test_a_state_that_is_changed_after_the_loop_has_been_saved_before(lab, kit, workers, way):
    process = run(lab, kit, workers=workers, spoil=1, **{way: "*:4"})
    assert "without saving" not in process.wait().err
    assert lab.status()["checkpoint"]["step"] == 5
    lab.drop_finals()
    run(lab, kit, steps=9).wait()
    assert_undisturbed(lab, kit, workers=1)


@pytest.mark.parametrize("own_exit", ["", 1], ids=["uncaught", "caught"])
def test_an_exception_between_two_updates_saves_no_half_step(lab, kit, own_exit):
    process = run(lab, kit, steps=9, raise_in_update="*:4", own_exit=own_exit).wait()
    assert "resuming from" not in process.err
    assert_undisturbed(lab, kit, workers=1)


def test_stop_ends_the_job_at_one_step_for_followers_too(lab, kit):
    run(lab, kit, workers=4, stop="n0.1:6", break_unapplied="n0.3:2").wait()
    assert (lab.status()["state"], lab.status()["step"]) == ("stopped", 7)
    assert_undisturbed(lab, kit, workers=4)


def test_preempting_every_worker_loses_no_step(lab, kit):
    process = run(lab, kit, "--max-restarts", 0, steps=12, loaders=1, preempt="*:6").wait()
    assert "was preempted" in process.err
    assert "Traceback" not in process.err
    assert not lab.events("state_lost")
    assert_undisturbed(lab, kit, workers=1)


def test_a_worker_that_wakes_far_behind_sees_no_fault(lab, kit):
    lab.slow_down()
    process = run(lab, kit, "--patience", 0.5, workers=2, freeze="n0.1:3")
    lab.wait_event("worker_benched")
    lab.wait_steps(10)
    lab.release()
    lab.wait_training(2)
    stop(lab, process)
    assert not lab.events("worker_died")
    assert_undisturbed(lab, kit, workers=2)


def test_an_exception_shows_its_own_traceback_first(lab, kit):
    err = run(lab, kit, "--max-restarts", 0, loaders=1, **{"raise": "*:2"}).wait(1).err
    assert err.count("Traceback") == 1
    own, _, rest = err.partition("KeyError: 'a mistake in the script'")
    assert "in misbehave" in own
    assert "exited" not in own
    assert "the job failed: step 2 crashes" in rest or "in step 2" in rest
    assert not lab.live_pids()


@pytest.mark.parametrize(("way", "part"), [("frozen", "requires_grad"), ("mode", "train_mode")])
def test_workers_in_different_modes_are_only_reported(lab, kit, way, part):
    process = run(lab, kit, workers=2, steps=4, **{f"drift_{way}": "n0.1:3"}).wait()
    assert f" in '{part}'" in lab.wait_event("replica_drift")["text"]
    assert "going back" not in process.err


@pytest.mark.parametrize(("way", "part"), [("weights", "model/"), ("settings", "optimizer/")])
def test_workers_that_differ_go_back_and_end_undisturbed(lab, kit, way, part):
    run(lab, kit, workers=2, steps=4, **{f"drift_{way}": "n0.1:3"}).wait()
    assert f" '{part}" in lab.wait_event("replica_drift")["text"]
    expected = undisturbed(kit, 4)
    assert all(final["state"] == expected for final in lab.take_finals().values())


def test_ctrl_c_reaches_a_worker_that_is_waiting(lab, kit):
    run(lab, kit, workers=2, freeze="n0.1:3")
    status = lab.wait_status(lambda s: "waiting for n0.1" in (s["reason"] or ""), "the wait")
    lab.kill(pids_of(status)["n0.0"], signal.SIGINT)
    lab.wait_event("worker_died")
    assert "KeyboardInterrupt" in lab.processes[0].err


def test_loaders_end_with_a_script_that_is_killed_alone(lab, kit):
    process = lab.start(*TRAINER, kit=kit.name, loaders=2, freeze="solo:3")
    wait_for((lab.folder / "freeze-solo").exists, "the script stand still")
    assert len(lab.live_pids()) == 3
    lab.kill(process.pid)
    wait_for(lambda: not lab.live_pids(), "the loaders end")


def test_an_early_send_that_is_withdrawn_between_nodes_changes_no_bit(lab, other_lab):
    # With this patience no slot moves, so a repeated pass is a withdrawn one.
    flags, threads = ["--exact", "--patience", 60], {"OMP_NUM_THREADS": 1}
    lab.run(*flags, nodes=2, program=program("wide"), **threads).wait()
    other_lab.run(*flags, program=program("wide"), **threads).wait()
    (alone,) = other_lab.take_finals().values()
    for final in lab.take_finals().values():
        assert final == {"passes": [0, 1, 2, 3, 4, 4, 5, 6], "weights": alone["weights"]}

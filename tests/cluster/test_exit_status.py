"""Exit 0 means that the last state is in a checkpoint, wherever the job was told to keep one."""

import signal

import pytest
from checks import LONG
from harness import COUNTER, on_a_disk_of_its_own, pids_of, wait_for


@pytest.mark.parametrize(
    ("nodes", "workers"), [(1, 1), pytest.param(2, 2, marks=pytest.mark.sample)]
)
def test_the_last_to_leave_the_loop_saves_before_it_changes_its_state(lab, nodes, workers):
    lab.run("--exact", nodes=nodes, workers=workers, quit="*:59").wait()
    status = lab.status()
    assert (status["state"], status["checkpoint"]["step"]) == ("stopped", 60)
    resumed = lab.run("--exact")
    lab.finish(resumed)
    assert "resuming from the checkpoint of step 60" in resumed.err


@pytest.mark.parametrize("workers", [1, 3])
def test_a_program_that_exits_in_the_loop_loses_steps_and_says_so(lab, workers):
    run = lab.run(workers=workers, exit_after_step="*:59").wait(1)
    assert "the steps from 0 on are lost" in run.err
    assert "call pace_job_leave() before a C program exits" in run.err
    assert lab.status()["state"] == "failed"


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_without_a_handler_loses_no_step(lab, workers):
    lab.slow_down()
    run = lab.run("--exact", workers=workers, **LONG)
    status = lab.wait_training(workers, step=5)
    for pid in pids_of(status).values():
        lab.kill(pid, signal.SIGTERM)
    lab.wait_checkpoint(status["step"])
    lab.finish(run, **LONG)
    assert not lab.events("state_lost")


def test_resume_from_applies_once(lab):
    flags = ["--exact", "--checkpoint-every", 20, "--keep", 9]
    lab.run(*flags, stop="*:69").wait()
    back = lab.run(*flags, "--resume-from", 20, stop="*:49").wait()
    assert "resuming from the checkpoint of step 20" in back.err
    lab.drop_finals()
    again = lab.run(*flags, "--resume-from", 20)
    lab.finish(again)
    assert "resuming from the checkpoint of step 50" in again.err
    assert "--resume-from 20 has been applied already" in again.err


def test_steps_that_were_given_up_on_purpose_are_not_lost(lab):
    lab.run("--checkpoint-every", 20, "--keep", 9).wait()
    lab.run("--keep", 9, "--resume-from", 40, quit="*:50").wait()
    assert lab.status()["checkpoint"]["step"] == 51


@pytest.mark.parametrize(("stop", "state"), [("*:29", "stopped"), ("", "finished")])
@pytest.mark.parametrize("wrong", [{"features": 9}, {"flags": ["--resume-from", 7]}])
def test_a_refused_start_leaves_the_record_as_it_was(lab, stop, state, wrong):
    lab.run(stop=stop).wait()
    before = lab.status()
    lab.run(*wrong.get("flags", []), features=wrong.get("features", 8)).wait(1)
    after = lab.status()
    assert after["state"] == state
    for key in ("step", "checkpoint", "reason"):
        assert after[key] == before[key]


@pytest.mark.parametrize("stop", ["", "*:59"])
def test_a_full_volume_fails_the_job_and_the_same_command_completes_the_copy(lab, stop):
    volume = lab.folder / "volume"
    flags = ["run", "--dir", lab.dir, "--exact", "--checkpoint-dir", volume, "--", COUNTER]
    on_full_disk = on_a_disk_of_its_own(volume, "size=64k")
    run = lab.start(*on_full_disk, lab.paceline, *flags, stop=stop).wait(1)
    assert "but not in the --checkpoint-dir" in run.err
    assert "No space left" in run.err
    step = lab.status()["checkpoint"]["step"]
    lab.drop_finals()
    again = lab.start(lab.paceline, *flags)
    lab.finish(again)
    assert "training for" not in again.err
    assert f"step {step}: sound" in lab.do("checkpoint", "verify", "--dir", volume)


def test_a_volume_that_is_one_nodes_own_disk_is_an_error_at_the_start(lab):
    volume = lab.folder / "volume"
    private = on_a_disk_of_its_own(volume, "size=16m")
    coord = lab.coord("--min-nodes", 2, "--checkpoint-dir", volume)
    nodes = [lab.node(coord.address, name, on=private) for name in "ab"]
    assert f"the --checkpoint-dir {volume} is not shared" in coord.wait(1).err
    assert lab.status()["step"] == 0
    for node in nodes:
        node.wait(1)


@pytest.mark.parametrize("min_nodes", [1, 2])
def test_a_volume_that_the_nodes_share_is_accepted_and_left_clean(lab, min_nodes):
    volume = lab.folder / "volume"
    coord = lab.coord("--min-nodes", min_nodes, "--checkpoint-dir", volume)
    lab.slow_down()
    nodes = [lab.node(coord.address, name, **LONG) for name in "ab"]
    lab.wait_training(2)
    wait_for(lambda: volume.exists() and not list(volume.glob("*mark*")), "the marks go")
    lab.do("stop", "--dir", lab.dir)
    for process in [coord, *nodes]:
        process.wait()
    assert "sound" in lab.do("checkpoint", "verify", "--dir", volume)


def test_a_run_that_never_trains_does_not_pass_for_one_that_filled_the_volume(lab):
    coord = lab.coord()
    lab.node(coord.address, "a", stop="*:9").wait()
    coord.wait()
    coord = lab.coord("--checkpoint-dir", lab.folder / "volume")
    lab.kill(coord.pid, signal.SIGTERM)
    assert "but not in the --checkpoint-dir" in coord.wait(1).err

"""Saving, resuming, and the format on disk."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
from checks import LONG, STEPS_PER_EPOCH, assert_same_run, files_of, read_checkpoint, saved_steps
from harness import TRIPWIRED, wait_for


@pytest.mark.parametrize("how", ["ctrl-c", "sigterm", "stop"])
def test_a_stopped_job_resumes_on_another_layout(lab, how):
    reference = lab.alone(**LONG, PACELINE_EXACT=1)
    lab.slow_down()
    run = lab.run("--exact", nodes=3, workers=2, **LONG)
    lab.wait_training(6, step=3)
    if how == "ctrl-c":
        run.press_ctrl_c()
    elif how == "sigterm":
        lab.kill(run.pid, signal.SIGTERM)
    else:
        answer = lab.ask("stop", "--dir", lab.dir)
        assert (answer.returncode, lab.status()["state"]) == (0, "stopped")
        assert "the job has stopped at step" in answer.stdout
        assert lab.status()["coordinator"]["pid"] is None
    run.wait()
    status = lab.status()
    assert status["state"] == "stopped"
    assert status["checkpoint"]["step"] == status["step"] < status["total_steps"]
    assert {final["steps"] for final in lab.take_finals().values()} == {status["step"]}

    lab.speed_up()
    moved = lab.folder / "moved"
    lab.dir = lab.dir.rename(moved)
    resumed = lab.run("--exact", nodes=2, **LONG).wait()
    assert f"resuming from the checkpoint of step {status['step']} " in resumed.err
    assert_same_run(lab.take_finals(), reference, True, ["n0.0", "n1.0"])


def test_a_killed_cluster_resumes_from_its_last_checkpoint(lab):
    reference = lab.alone(PACELINE_EXACT=1)
    run = lab.run("--exact", "--checkpoint-every", 20, nodes=2, workers=2, hold="n0.0:47")
    lab.wait_status(lambda s: s["checkpoint"] == {"step": 40}, "the checkpoint")
    lab.kill(run.pid)
    wait_for(lambda: not lab.live_pids(), "everything end")
    status = lab.status()
    assert (status["state"], status["coordinator"]["pid"]) == ("stopped", None)
    resumed = lab.run("--exact", workers=3).wait()
    assert "resuming from the checkpoint of step 40 " in resumed.err
    assert_same_run(lab.take_finals(), reference, True)


def test_a_finished_job_gives_its_final_state_and_takes_more_epochs(lab):
    references = [lab.alone(epochs=epochs, PACELINE_EXACT=1) for epochs in (2, 3)]
    lab.run("--exact", nodes=2, epochs=2).wait()
    lab.take_finals()
    lab.run("--exact", workers=2, epochs=2).wait()
    again = lab.take_finals()
    assert_same_run(again, references[0], True, ["n0.0", "n0.1"])
    assert [final["computed"] for final in again.values()] == [0, 0]
    lab.run("--exact", epochs=3).wait()
    assert_same_run(lab.take_finals(), references[1], True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 2}, "the seed is 2, but the job's is 1"),
        ({"samples": 1000}, "the data length is 1000, but the job's is 1003"),
        ({"batch": 48}, "the batch size is 48, but the job's is 40"),
        ({"features": 9}, "the shape of weights is F32[9], but the job's is F32[8]"),
        ({"epochs": 1}, "it has 26 steps, but the job has done 52"),
    ],
)
def test_a_changed_job_is_refused_by_name_and_nothing_is_lost(lab, change, named):
    lab.run(epochs=2).wait()
    refused = lab.run(nodes=2, **{"epochs": 2, **change}).wait(1)
    assert named in refused.err
    assert named in lab.status()["reason"]
    assert "resuming from the checkpoint of step 52 " in lab.run(epochs=3).wait().err


def test_shares_are_safetensors_that_split_tensors(lab):
    lab.run(nodes=2, workers=2, epochs=1, ballast=300_000).wait()
    final = lab.take_finals()["n0.0"]
    manifest, tensors = read_checkpoint(lab.dir, STEPS_PER_EPOCH)
    assert (manifest["format"], manifest["version"]) == ("paceline-checkpoint", 1)
    assert len(manifest["shares"]) == 4
    assert tensors["model/weights"].tolist() == final["values"][3:19:2]
    assert tensors["optimizer/momentum"].tolist() == final["values"][4:19:2]
    assert tensors["counts"][:1003].tolist() == final["counts"]
    assert tensors["model/ballast"].size == 300_000
    assert "model/tied" not in tensors
    entries = manifest["state"]["entries"]
    by_key = {entry.get("key"): entry for entry in entries}
    assert entries[by_key["tied"]["target"]] is by_key["weights"]
    assert by_key["steps"] == {"kind": "int", "key": "steps", "integer": STEPS_PER_EPOCH}


def test_pruning_keeps_the_newest_and_files_that_are_not_ours(lab):
    run = lab.run("--checkpoint-every", 20, "--keep", 2, nodes=2, hold="n0.0:25")
    lab.wait_status(lambda s: s["checkpoint"] == {"step": 20}, "the checkpoint")
    note = files_of(lab.dir, 20, "manifest.json")[0].with_name("notes.txt")
    note.write_text("mine")
    lab.release()
    run.wait()
    assert saved_steps(lab.dir) == [20, 100, 104]
    assert files_of(lab.dir, 20, "*") == [note]


def test_a_job_is_saved_by_time(lab):
    lab.slow_down()
    run = lab.run("--checkpoint-interval", 1, workers=2, **LONG)
    saved = lab.wait_status(lambda s: s["checkpoint"], "a checkpoint")
    assert 0 < saved["checkpoint"]["step"] < saved["total_steps"]
    lab.speed_up()
    run.wait()


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["share-00001-of-00002.safetensors", "manifest.json"])
def test_damage_goes_back_one_checkpoint_and_never_to_nothing(lab, name):
    reference = lab.alone(epochs=3, PACELINE_EXACT=1)
    lab.run("--exact", "--checkpoint-every", 30, nodes=2, epochs=2).wait()
    assert saved_steps(lab.dir) == [30, 52]
    flip_last_byte(files_of(lab.dir, 52, name)[0])
    damaged = shutil.copytree(lab.dir, lab.folder / "damaged")
    resumed = lab.run("--exact", nodes=2, epochs=3).wait()
    assert f"{name} is damaged" in resumed.err
    assert "the checkpoint of step 52 is damaged" in resumed.err
    assert_same_run(lab.take_finals(), reference, True)

    lab.dir = damaged
    flip_last_byte(files_of(lab.dir, 30, name)[0])
    assert "every checkpoint is damaged" in lab.run(nodes=2, epochs=3).wait(1).err
    assert saved_steps(lab.dir) == [30, 52]


def test_a_missing_share_is_named_and_waited_for(lab):
    lab.run(nodes=2, epochs=1).wait()
    shutil.rmtree(lab.dir / "nodes/n1")
    run = lab.run(nodes=2, epochs=2)
    status = lab.wait_status(lambda s: "share" in (s["reason"] or ""), "the reason")
    assert status["state"] == "waiting"
    assert "share 1 of 2 of the checkpoint of step 26" in status["reason"]
    run.press_ctrl_c()
    run.wait()


def test_checkpoints_without_their_database_are_not_a_fresh_start(lab):
    lab.run(epochs=1).wait()
    for path in lab.dir.glob("job.db*"):
        path.unlink()
    assert "restore job.db" in lab.run(epochs=2).wait(1).err
    assert saved_steps(lab.dir) == [26]


def test_the_last_save_is_tried_until_the_disk_works(lab):
    blocker = lab.dir / "nodes/n0/checkpoints"
    blocker.parent.mkdir(parents=True)
    blocker.touch()
    run = lab.run(epochs=1)
    wait_for(lambda: "cannot make the folder" in run.err or "is a file" in run.err, "the problem")
    assert lab.status()["state"] == "running"
    blocker.unlink()
    run.wait()
    assert saved_steps(lab.dir) == [26]


def test_the_database_is_versioned(lab):
    lab.run(epochs=1).wait()
    with closing(sqlite3.connect(lab.dir / "job.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        record = json.loads(database.execute("SELECT record FROM job").fetchone()[0])
        assert record["checkpoints"][0]["id"]["state"]["step"] == 26
        database.execute("PRAGMA user_version = 2")
    assert "from a newer Paceline" in lab.run().wait(1).err


def test_a_state_with_other_entries_is_refused_without_restarts(lab):
    lab.run(epochs=1).wait()
    lab.run(epochs=2, extra_state=1).wait(1)
    status = lab.status()
    assert "extra is in this worker's state, but not in the job's" in status["reason"]
    assert status["nodes"][0]["workers"][0]["restarts"] == 0


@pytest.mark.parametrize("name", ["share-00001-of-00002.safetensors", "manifest.json"])
def test_a_file_that_cannot_be_read_is_not_taken_for_damaged(lab, name):
    reference = lab.alone(epochs=3, PACELINE_EXACT=1)
    lab.run("--exact", "--checkpoint-every", 30, nodes=2, epochs=2).wait()
    path = files_of(lab.dir, 52, name)[0]
    hidden = path.rename(lab.folder / "hidden")
    path.symlink_to(path)
    run = lab.run("--exact", nodes=2, epochs=3)
    wait_for(lambda: "Too many levels of symbolic links" in run.err, "the problem")
    lab.wait_status(lambda s: "step 52" in (s["reason"] or ""), "the job wait for it")
    run.press_ctrl_c()
    run.wait()
    hidden.replace(path)
    assert "checkpoint of step 52 " in lab.run("--exact", nodes=2, epochs=3).wait().err
    assert_same_run(lab.take_finals(), reference, True)


def test_slow_disks_still_complete_checkpoints(lab):
    lab.paceline = TRIPWIRED
    lab.slow_down()
    run = lab.run("--checkpoint-every", 1, nodes=2, slow_disk_ms=100, **LONG)
    slowed = lab.wait_event("checkpoint_problem")
    assert "cannot keep up" in slowed["text"]
    lab.wait_status(lambda s: s["checkpoint"]["step"] > slowed["step"], "a later checkpoint")
    lab.kill(run.pid)


def test_a_final_save_that_keeps_failing_does_not_fill_the_other_disks(lab):
    blocker = lab.dir / "nodes/n1/checkpoints"
    blocker.parent.mkdir(parents=True)
    blocker.touch()
    run = lab.run(nodes=2, epochs=1)
    lab.wait_event("plan", count=5)
    assert len(list((lab.dir / "nodes/n0/checkpoints").iterdir())) <= 2
    blocker.unlink()
    run.wait()

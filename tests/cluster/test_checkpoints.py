"""Saving, resuming, and the format on disk."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
from checks import LONG, STEPS_PER_EPOCH, assert_same_run, files_of, saved_steps
from harness import GROWING, ROOT
from reader import read_checkpoint


@pytest.mark.parametrize(
    "how", ["ctrl-c", "sigterm", pytest.param("stop", marks=pytest.mark.sample)]
)
def test_a_stopped_job_resumes_on_another_layout(lab, how):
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

    lab.dir = lab.dir.rename(lab.folder / "moved")
    resumed = lab.run("--exact", nodes=2, **LONG)
    lab.wait_training(2, step=status["step"] + STEPS_PER_EPOCH)
    lab.stop(resumed, **LONG)
    assert f"resuming from the checkpoint of step {status['step']} " in resumed.err


def test_a_finished_job_gives_its_final_state_and_takes_more_epochs(lab):
    references = [lab.alone(epochs=epochs, PACELINE_EXACT=1) for epochs in (2, 3)]
    lab.run("--exact", nodes=2, epochs=2).wait()
    lab.drop_finals()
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
    assert lab.status()["state"] == "finished"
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
    run = lab.run("--exact", "--checkpoint-interval", 1, workers=2, **LONG)
    saved = lab.wait_status(lambda s: s["checkpoint"], "a checkpoint")
    assert 0 < saved["checkpoint"]["step"] < saved["total_steps"]
    lab.stop(run, **LONG)


def test_a_job_goes_back_to_an_older_checkpoint_on_request(lab):
    lab.run("--exact", "--checkpoint-every", 30, nodes=2, epochs=3).wait()
    refused = lab.run("--exact", "--resume-from", 31, epochs=3).wait(1)
    assert (
        "no checkpoint of step 31 for --resume-from; the job has those of step 30, 60, 78"
        in refused.err
    )
    lab.drop_finals()
    run = lab.run("--exact", "--resume-from", 30, "--checkpoint-every", 20, epochs=2, hold="*:45")
    lab.wait_held("n0.0")
    status = lab.wait_status(lambda s: s["checkpoint"] == {"step": 40}, "the next checkpoint")
    assert [checkpoint["step"] for checkpoint in lab.checkpoints()] == [30, 40]
    # A coordinator that restarts with the same flags does not go back again.
    lab.kill(status["coordinator"]["pid"], signal.SIGSTOP)
    lab.kill(status["nodes"][0]["workers"][0]["pid"])
    lab.kill(status["coordinator"]["pid"])
    finals = lab.finish(run, epochs=2)
    assert run.err.count("going back to step 30 for --resume-from") == 1
    assert finals["n0.0"]["computed"] <= 12 * 8
    assert saved_steps(lab.dir) == [
        30,
        40,
        52,
        60,
        78,
    ], "those that were given up stay until passed"


def test_a_copied_folder_is_a_job_of_its_own(lab, other_lab):
    lab.run("--exact", nodes=2, epochs=1).wait()
    lab.drop_finals()
    other_lab.dir = shutil.copytree(lab.dir, other_lab.folder / "côpy of a job")
    other_lab.finish(other_lab.run("--exact", "--keep", 1, nodes=3, epochs=2), epochs=2)
    assert (saved_steps(lab.dir), saved_steps(other_lab.dir)) == ([26], [52])
    assert lab.verify() == "step 26: sound, in 4 files\n"


@pytest.mark.sample
def test_the_first_format_still_opens(lab):
    shutil.copytree(ROOT / "tests/fixtures/format-1", lab.dir)
    assert [(c["step"], c["copies"]) for c in lab.checkpoints()] == [(20, 2), (30, 2)]
    assert lab.status()["state"] == "finished"
    assert len(lab.events("checkpoint")) == 2
    lost = files_of(lab.dir, 20, "*")
    before = {path: path.read_bytes() for path in lost}
    shutil.rmtree(lost[0].parent)
    reference = lab.alone(GROWING, steps=60, PACELINE_EXACT=1)
    run = lab.run("--exact", nodes=2, program=[GROWING], steps=60).wait()
    assert "resuming from the checkpoint of step 30 " in run.err
    assert lab.take_finals()["n0.0"]["values"] == reference["values"]
    assert {path: path.read_bytes() for path in lost} == before, "a repair gives the same bytes"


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
    err = lab.run(epochs=2, extra_state=1).wait(1).err
    assert "the job failed: n0.0 was refused: extra is in this worker's state, but not in" in err
    assert "restarting" not in err
    assert lab.status()["state"] == "finished"

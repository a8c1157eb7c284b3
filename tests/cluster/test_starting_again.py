"""A start resumes only the same job, and a job that has ended stays ended."""

import shutil

import pytest
from described import DESCRIBED, checkpoint_files, lose_database, run, steps_at_end
from harness import GROWING, ROOT, wait_for
from served import run_async

DATABASES = pytest.mark.parametrize("loses_database", [False, True], ids=["kept", "lost"])


@pytest.mark.sample
@DATABASES
def test_a_changed_start_is_refused_until_it_is_accepted(lab, loses_database):
    run(lab, "--epochs 2 --rate 0.1 --old", lr=0.1, data="ab?d", workers=2).wait()
    files = checkpoint_files(lab.dir)
    if loses_database:
        lose_database(lab)
    changed = {"lr": 0.5, "data": "abcX", "workers": 2}
    for _ in range(2):
        err = run(lab, "--rate 0.5 --epochs 4", **changed).wait(1).err
        for text in [
            "--rate is 0.5, but the job's is 0.1",
            "--old is not given, but the job's is given",
            "lr is 0.5, but the job's is 0.1",
            "the data differs from the job's at the same length",
            "another --dir",
            "--accept-changes",
            "--init-from",
        ]:
            assert err.count(text) == 1, err
        assert "--epochs" not in err
        assert "abcX" not in err
    assert checkpoint_files(lab.dir) == files
    assert loses_database or lab.status()["state"] == "finished"
    assert steps_at_end(run(lab, "--rate 0.5 --epochs 4", "--accept-changes", **changed)) == 20
    (event,) = lab.events("changes_accepted")
    assert "lr is 0.5, but the job's is 0.1" in event["text"]
    assert steps_at_end(run(lab, "--rate 0.5 --epochs 5", **changed)) == 25


@pytest.mark.parametrize(
    ("first", "second"),
    [("--epochs 2 --a 1", "--a=1 --epochs=4"), ("2 x", "4 x"), ("", "--epochs 4")],
)
def test_more_epochs_are_allowed_with_their_schedule(lab, first, second):
    run(lab, first, t_max=10, data="ab?d").wait()
    refused = run(lab, first, t_max=20, data="ab?d").wait(1)
    assert "T_max is 20, but the job's is 10" in refused.err
    assert steps_at_end(run(lab, second, t_max=20, data="?bcd")) == 20


def test_a_resume_may_change_the_path_the_buffers_and_without_exact_micro_batch(lab):
    run(lab, "--micro 2", "--exact", pause="*:3").wait()
    refused = run(lab, "--micro 4", "--exact").wait(1)
    assert "micro_batch is 4, but the job's is 2" in refused.err
    moved = shutil.copy(DESCRIBED, lab.folder / "moved")
    assert steps_at_end(lab.run(program=["env", "A=1", moved, "--micro", 4], buffer=1)) == 10


def test_no_flag_changes_the_length_of_the_data(lab):
    run(lab).wait()
    refused = run(lab, "", "--accept-changes", samples=48).wait(1)
    assert "the data length is 48, but the job's is 40" in refused.err


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        ({"odd_lr": 2, "odd_data": "abc"}, "lr is "),
        ({"odd_lr": 1, "odd_data": "abX"}, "an unseeded random split"),
    ],
)
def test_workers_that_differ_fail_the_start(lab, odd, named):
    failed = run(
        lab, nodes=2, lr=1, data="ab?" if odd["odd_lr"] == 2 else "abc", odd="n1.0:0", **odd
    )
    assert "the workers differ from each other" in failed.wait(1).err
    assert failed.err.count(named) == 1
    assert not lab.events("job_started")


def test_a_joiner_may_differ_in_a_path_and_not_in_its_settings_or_other_arguments(lab):
    def node(coord, name, path, *more, **settings):
        program = [DESCRIBED, "--data", path, *more]
        return lab.node(coord.address, name, program=program, **{"lr": 1, **settings})

    coord = lab.coord()
    nodes = [node(coord, "a", "/mnt/a", hold="a.0:3")]
    lab.wait_held("a.0")
    nodes.append(node(coord, "b", "/mnt/a", lr=2))
    assert "lr is 2, but the job's is 1" in lab.wait_event("worker_refused")["text"]
    nodes.append(node(coord, "e", "/mnt/e", "--smoothing", 0.2))
    refusal = "--smoothing is 0.2, but the job's is not given"
    wait_for(lambda: refusal in str(lab.events("worker_refused")), "the second refusal")
    nodes.append(node(coord, "c", "/mnt/c"))
    assert "--data is /mnt/c" in lab.wait_event("warning")["text"]
    lab.release()
    for process in (coord, *nodes):
        process.wait()
    coord = lab.coord()
    assert steps_at_end(node(coord, "d", "/mnt/d", epochs=3)) == 15
    coord.wait()


ENDS = {
    "finish": ({}, 10),
    "stop": ({"end": "*:3"}, 4),
    "stop-and-leave": ({"end": "*:3", "leave": "*:3"}, 4),
    "dry": ({"stream": 1, "dry": "*:3"}, 4),
    "leave": ({"stream": 1, "leave": "*:3"}, 4),
}


@pytest.mark.parametrize(
    ("end", "loses_database"),
    [*((end, False) for end in ENDS), ("stop", True), ("dry", True)],
)
def test_a_job_that_has_ended_trains_nothing(lab, end, loses_database):
    settings, steps = ENDS[end]
    run(lab, workers=2, **settings).wait()
    files = checkpoint_files(lab.dir)
    if loses_database:
        lose_database(lab)
    for _ in range(2):
        again = run(lab, workers=2, **settings)
        assert steps_at_end(again) == steps
        assert "already" in again.err
        assert "nothing is trained" in again.err
        assert ("at the finish" in again.out) == (end in ("finish", "dry"))
        assert checkpoint_files(lab.dir) == files


@pytest.mark.parametrize(
    ("how", "arguments", "flags", "steps"),
    [("end", "--epochs 3", [], 15), ("end", "", ["--accept-changes"], 10), ("pause", "", [], 10)],
)
def test_a_job_goes_on_after_a_pause_or_when_it_is_told_to(lab, how, arguments, flags, steps):
    run(lab, **{how: "*:3"}).wait()
    assert steps_at_end(run(lab, arguments, *flags)) == steps


def test_a_shorter_start_does_not_make_the_jobs_own_length_a_longer_one(lab):
    for epochs in (4, 2, 4):
        assert steps_at_end(run(lab, f"--epochs {epochs}", end="*:3")) == 4


def test_an_async_job_stays_ended_too(lab):
    run_async(lab, end="*:33").wait()
    files = checkpoint_files(lab.dir)
    assert "nothing is trained" in run_async(lab, workers=2).wait().err
    assert checkpoint_files(lab.dir) == files


def files_under(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.sample
@pytest.mark.parametrize("place", ["dir", "checkpoint-dir"])
def test_a_fork_goes_on_from_another_jobs_checkpoint_once(lab, other_lab, place):
    store = other_lab.folder / "store"
    flags = ["--checkpoint-every", 2, "--checkpoint-dir", store]
    run(other_lab, "--rate 1", *flags, nodes=2, lr=1, end="*:5").wait()
    source = other_lab.dir if place == "dir" else store
    before = files_under(other_lab.folder)
    fork = ["--init-from", f"{source}@4"]
    first = run(lab, "--rate 2", *fork, lr=2, pause="*:6", workers=2)
    assert steps_at_end(first) == 7
    assert "resuming from the checkpoint of step 4 " in first.err
    lose_database(lab)
    assert "lr is 3, but the job's is 2" in run(lab, "--rate 2", *fork, lr=3).wait(1).err
    again = run(lab, "--rate 2", *fork, lr=2)
    assert steps_at_end(again) == 10
    assert "resuming from the checkpoint of step 7 " in again.err
    other = run(lab, "--rate 2", "--init-from", f"{source}@6", "--accept-changes", lr=2).wait(1)
    assert "the folders hold a job that began from" in other.err
    assert files_under(other_lab.folder) == before


def test_a_fork_under_coord(lab, other_lab):
    run(other_lab).wait()
    coord = lab.coord("--init-from", other_lab.dir)
    assert steps_at_end(lab.node(coord.address, "a", program=[DESCRIBED, 3])) == 15
    assert "resuming from the checkpoint of step 10 " in coord.wait().err


def test_a_fork_that_cannot_be_made_is_refused(lab, other_lab):
    run(other_lab).wait()
    source = other_lab.dir
    assert "only those of step 10" in run(lab, "", "--init-from", f"{source}@7").wait(1).err
    assert "no job and no checkpoint" in run(lab, "", "--init-from", "nowhere").wait(1).err
    assert "the data length is 48" in run(lab, "", "--init-from", source, samples=48).wait(1).err
    assert "never writes to" in run(other_lab, "", "--init-from", source).wait(2).err
    assert "began from initial weights" in run(other_lab, "", "--init-from", lab.dir).wait(1).err


def test_a_job_of_the_first_release_takes_the_description_of_its_next_start(lab):
    shutil.copytree(ROOT / "tests/fixtures/format-1", lab.dir)
    lab.run("--exact", program=[GROWING, "--a", 1], steps=40).wait()
    refused = lab.run("--exact", program=[GROWING, "--a", 2], steps=40).wait(1)
    assert "--a is 2, but the job's is 1" in refused.err


def test_a_stream_of_the_first_release_resumes_and_has_positions_from_then_on(lab):
    """The fixture is a job of two workers that was stopped after 4 steps."""
    shutil.copytree(ROOT / "tests/fixtures/format-1-stream", lab.dir)
    released = checkpoint_files(lab.dir)
    for _ in range(2):
        assert "give --accept-changes once" in run(lab, stream=1, workers=3).wait(1).err
    assert checkpoint_files(lab.dir) == released
    resumed = run(lab, "", "--accept-changes", stream=1, never_seeks=1, pause="*:6", workers=3)
    assert steps_at_end(resumed) == 7
    assert "each stream begins again" in resumed.err
    files = checkpoint_files(lab.dir)
    refused = run(lab, stream=1, never_seeks=1, workers=3).wait(1)
    assert "its rank has trained for 3 steps" in refused.err.rpartition("the job failed")[2]
    assert checkpoint_files(lab.dir) == files
    assert steps_at_end(run(lab, stream=1, dry="*:8", workers=3)) == 9

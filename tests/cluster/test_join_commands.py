"""Starting `paceline join`, and the commands that find a job through its place."""

import json
import shutil
import signal

import pytest
from harness import COUNTER, wait_for
from machines import Job
from safetensors.numpy import load_file


@pytest.fixture
def job(lab):
    return Job(lab, lab.folder / "place")


@pytest.mark.sample
def test_commands_find_a_job_in_a_bucket_running_or_not(lab, bucket):
    job = Job(lab, bucket.place)
    place = ["--dir", bucket.place]
    assert "there is no job in" in lab.ask("status", *place).stderr
    a, b, c = job.start("abc")
    follower = lab.start(*lab.near_coord, lab.paceline, "events", "--follow", *place)
    assert "is saved" in lab.do("checkpoint", "save", *place)
    assert "a coordinator answers" in lab.do("ping", *place)
    lab.do("logs", *place, "b.0")
    lab.do("trace", *place, "trace.json")
    assert "a has left" in lab.do("drain", *place, "a")
    a.process.wait()
    job.wait_training("b", "c")
    lab.verify()
    assert "has stopped" in lab.do("stop", *place)
    for each in b, c:
        each.process.wait()
    assert follower.wait().out == lab.do("events", *place)
    assert not lab.events("coordinator_restarted"), "a handover is no fault"

    status = lab.status()
    assert status["state"] == "stopped"
    assert lab.checkpoints()[-1]["step"] == status["step"]
    lab.do("checkpoint", "export", *place, "model.safetensors")
    assert load_file(lab.folder / "model.safetensors")
    lab.do("report", *place, "report.html")
    assert "no job is running" in lab.ask("checkpoint", "save", *place).stderr
    assert "stay on each machine" in lab.ask("logs", *place).stderr
    assert "==> b.0 <==" in lab.do("logs", "--dir", b.dir)


def test_a_server_that_ignores_conditions_is_refused(lab, bucket):
    bucket.set_rules(ignores_conditions=True)
    refused = Job(lab, bucket.place).join("a").process.wait(1)
    assert "ignores the conditions" in refused.err
    assert not bucket.names()


@pytest.mark.parametrize(
    ("rules", "variables", "complaint"),
    [
        (
            {},
            {"AWS_ENDPOINT_URL": "http://127.0.0.1:8333", "AWS_SECRET_ACCESS_KEY": "x"},
            "secret key",
        ),
        ({"region": "eu-west-1"}, {"AWS_REGION": "us-east-2"}, "in the region eu-west-1"),
        ({"skew": 3600}, {}, "this machine's clock is"),
        ({}, {"place": "s3://nowhere/job"}, "has no bucket nowhere"),
    ],
)
def test_a_bucket_that_cannot_work_is_named_at_the_start(lab, bucket, rules, variables, complaint):
    bucket.set_rules(**rules)
    job = Job(lab, variables.get("place", bucket.place))
    assert complaint in job.join("a", **variables).process.wait(1).err


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--", COUNTER], "needs one place"),
        (["python", "train.py"], "needs one place"),
        (["place"], "a program after --"),
        (["place", "python", "train.py", "--lr", "3"], "put -- before the program"),
        (["gs://bucket/job", "--", COUNTER], "AWS_ENDPOINT_URL"),
        (["place", "--dir", "place", "--", COUNTER], "cannot be the place"),
        (["place", "--listen", "0.0.0.0:0", "--", COUNTER], "--key"),
        (["place", "--checkpoint-dir", "other", "--", COUNTER], "unknown flag"),
        (["place", "--exact", "--mode", "async", "--", COUNTER], "--exact cannot"),
    ],
)
def test_wrong_usage_makes_nothing(lab, words, complaint):
    answer = lab.ask("join", *words)
    assert (answer.returncode, complaint in answer.stderr) == (2, True), answer.stderr
    assert not list(lab.folder.iterdir())


def test_a_machine_with_other_options_or_another_key_is_refused(lab, job):
    lab.variables["PACELINE_KEY"] = str(lab.keygen("job.key"))
    job.flags += ["--listen", f"{lab.host}:0"]
    job.start("a")
    assert "--keep=5" in job.join("b", "--keep", 5).process.wait(2).err
    assert "wrong key" in job.join("c", "--key", lab.keygen("other.key")).process.wait(1).err
    assert job.terms() == [1]
    assert "last stored" in lab.do("status", "--dir", lab.dir, "--key", "other.key")
    job.finish("a")


def test_a_machine_that_adds_no_speed_is_told_so(lab, job):
    job.settings |= {"batch": 8, "micro": 8}
    job.start("a")
    job.join("b")
    (warning,) = wait_for(lambda: lab.events("warning"), "a warning")
    assert "b only follows" in warning["text"]


def test_machines_need_no_name_and_one_scratch_folder_serves_many_jobs(lab):
    def train(place, **settings):
        words = [lab.paceline, "join", place, "--min-nodes", 2, "--", COUNTER]
        for each in [lab.start(*words, **settings) for _ in range(2)]:
            each.wait()
        assert len(lab.take_finals()) == 2
        return lab.do("events", "--dir", place)

    assert "training for" in train("first")
    assert "training for" in train("second", seed=2)
    shutil.rmtree(lab.folder / "first")
    assert "training for" in train("first")


def test_a_machine_that_comes_after_the_end_waits_for_no_other(lab, job):
    job.start("ab")
    job.finish("a", "b")
    job.join("c", "--min-nodes", 2)
    job.finish("c")
    assert len(lab.events("job_started")) == 1


def test_a_failing_program_fails_every_machine(lab, job):
    for name in "ab":
        job.join(name, "--min-nodes", 2, "--max-restarts", 0, program=["false"])
    for each in job.machines.values():
        assert "failed" in each.process.wait(1).err


def test_history_and_maps_outlast_a_takeover_through_a_snapshot(lab, bucket):
    job = Job(lab, bucket.place)
    job.settings |= {"map_every": 10, "map_first": 1, "map_padding": 2000}
    a, _ = job.start("ab")

    def snapshots():
        return [each for each in bucket.names() if "history-" in each]

    first = wait_for(snapshots, "a snapshot")[0]
    wait_for(lambda: first not in snapshots(), "the next take its place")
    before = lab.events()
    lab.wait_steps(6)
    a.lose()
    job.join("c")
    job.wait_training("b", "c")
    job.finish("b", "c")
    assert lab.events()[: len(before)] == before


def test_a_job_begins_from_another_once(lab, job):
    source = lab.folder / "source"
    lab.start(
        lab.paceline, "run", "--exact", "--dir", source, "--", COUNTER, stop="*:9", **job.settings
    ).wait()
    lab.drop_finals()
    job.flags += ["--init-from", source]
    for name in "abc":
        job.join(name, "--min-nodes", 3)
    job.wait_training(*"abc")
    shutil.rmtree(source)
    (lost := job.coordinator()).lose()
    others = sorted(set("abc") - {lost.name})
    job.wait_training(*others)
    job.finish(*others)
    assert lab.events("job_resumed")[0]["step"] == 10


@pytest.mark.full
def test_a_copy_of_a_running_jobs_place_is_a_job_of_its_own(lab, bucket, other_lab):
    job = Job(lab, bucket.place)
    job.flags, job.settings["dawdle_ms"] = ["--exact"], 100
    (a,) = job.start("a")
    lab.do("checkpoint", "save", "--dir", lab.dir)
    other_lab.near_coord = lab.near_coord
    copy = Job(other_lab, bucket.download(other_lab.folder / "copy"))
    assert "is not running" in other_lab.do("status", "--dir", other_lab.dir)
    other_lab.ask("stop", "--dir", other_lab.dir)
    copy.join("b")
    copy.finish("b")
    assert other_lab.events("job_resumed")
    assert "b joined" not in a.process.err
    job.finish("a")


def test_a_copy_takes_nothing_from_the_originals_scratch_folder(lab):
    def train(place, step):
        words = [lab.paceline, "join", place, "--accept-changes", "--", COUNTER]
        return lab.start(*words, stop=f"*:{step - 1}").wait().err

    train("original", 10)
    shutil.copytree(lab.folder / "original", lab.folder / "copy")
    (lab.folder / "link").symlink_to("original")
    assert "checkpoint of step 10 " in train("link", 20)
    assert "checkpoint of step 10 " in train("copy", 30)


@pytest.mark.parametrize("damage", ["text", "record", "version", "history"])
def test_a_damaged_place_is_named(lab, job, damage):
    (a,) = job.start("a")
    a.process.popen.send_signal(signal.SIGINT)
    a.process.wait()
    newest = max((lab.dir / "coordinator").glob("record-*"))
    changes = {
        "version": {"format": 2},
        "history": {"snapshot": "history-gone.db"},
        "record": {"record": {"checkpoints": 7}},
    }
    record = json.loads(newest.read_text()) | changes.get(damage, {})
    newest.write_text("{" if damage == "text" else json.dumps(record))
    lab.drop_finals()
    if damage != "history":
        complaint = "newer Paceline" if damage == "version" else "move that folder away"
        # Only the record tells which saves the job has withdrawn.
        refused = lab.ask("checkpoint", "export", "--dir", lab.dir, "model.safetensors")
        assert (refused.returncode, complaint in refused.stderr) == (1, True), refused.stderr
        assert complaint in job.join("b").process.wait(1).err
        shutil.rmtree(lab.dir / "coordinator")
    assert lab.checkpoints()
    lab.speed_up()
    job.join("c").process.wait()
    assert lab.events("job_resumed")

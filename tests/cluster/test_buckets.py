"""Checkpoints in a bucket, on a real S3 server."""

import json
import shutil
import time

import pytest
from buckets import SERVER_PORT
from checks import files_of, flip_byte, saved_steps
from harness import nodes_of, wait_for
from reader import read_checkpoint
from safetensors.numpy import load_file

# Each of two shares has two parts.
LARGE = {"bulk_mib": 20}


def run(lab, bucket, *flags, **more):
    return lab.run("--exact", "--checkpoint-dir", bucket.place, *flags, **more)


def stop_at(lab, bucket, step, *flags, **more):
    """Then every disk is lost."""
    run(lab, bucket, *flags, stop=f"*:{step - 1}", **more).wait()
    lab.drop_finals()
    shutil.rmtree(lab.dir)


def assert_resumes(lab, bucket, step, **settings):
    lab.finish(run(lab, bucket, workers=2, **settings), **settings)
    assert f"checkpoint of step {step} " in lab.events("job_resumed")[-1]["text"]


@pytest.mark.sample
def test_a_job_resumes_from_the_bucket_alone_and_prunes_only_its_own(lab, bucket):
    lab.variables["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{SERVER_PORT}"
    others = ["notes.txt", "checkpoints/step-000000001-plan-1-job-0000000100000001/notes.txt"]
    for name in others:
        (lab.folder / "others" / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.folder / "others" / name).write_text("mine")
    bucket.upload(lab.folder / "others")
    stop_at(lab, bucket, 50, "--checkpoint-every", 20, "--keep", 1, nodes=2, **LARGE)
    copy = bucket.download(lab.folder / "copy")
    assert saved_steps(copy) == [1, 50]
    assert all((copy / name).read_text() == "mine" for name in others)
    assert len(bucket.names()) == len(others) + 3
    assert_resumes(lab, bucket, 50, **LARGE)
    assert not lab.events("checkpoint_problem")
    assert not bucket.uploads()


def test_a_copy_made_with_another_tool_resumes_in_either_direction(lab, bucket):
    volume = lab.folder / "volume"
    lab.run("--exact", "--checkpoint-dir", volume, nodes=2, stop="*:19").wait()
    shutil.rmtree(lab.dir)
    bucket.upload(volume)
    stop_at(lab, bucket, 40, nodes=3)
    copy = bucket.download(lab.folder / "copy")
    assert saved_steps(copy) == [20, 40]
    lab.finish(lab.run("--exact", "--checkpoint-dir", copy))
    assert [each["step"] for each in lab.events("job_resumed")] == [40]


def test_the_commands_read_a_bucket_in_pages_and_find_damage(lab, bucket):
    stop_at(lab, bucket, 25, "--checkpoint-every", 10, nodes=3)
    bucket.set_rules(page=1)
    place = ["--dir", f"{bucket.place}/"]
    listed = json.loads(lab.do("checkpoint", "list", "--json", *place))
    assert [(each["step"], len(each["files"])) for each in listed] == [(10, 3), (20, 3), (25, 3)]
    assert any("continuation-token" in each for each in bucket.requests())
    assert lab.do("checkpoint", "verify", *place).count("sound") == 3
    lab.do("checkpoint", "export", *place, "model.safetensors")
    copy = bucket.download(lab.folder / "copy")
    weights = load_file(lab.folder / "model.safetensors")["weights"]
    assert (weights == read_checkpoint(copy, 25)[1]["model/weights"]).all()
    damaged = files_of(copy, 25, "share-*")[1]
    flip_byte(damaged)
    bucket.upload(copy)
    answer = lab.ask("checkpoint", "verify", *place)
    assert answer.returncode == 1
    assert f"{bucket.place}/{damaged.relative_to(copy)} is damaged" in answer.stdout
    assert_resumes(lab, bucket, 20)
    assert (
        "no job and no checkpoint" in lab.ask("checkpoint", "list", "--dir", "s3://jobs/x").stderr
    )


def test_a_fork_goes_from_one_bucket_to_another_through_machines_that_share_nothing(lab, bucket):
    stop_at(lab, bucket, 30, "--checkpoint-every", 10, nodes=2)
    before, second = bucket.names(), f"{bucket.place}/second"
    flags = ["--exact", "--min-nodes", 2, "--checkpoint-dir", second]
    coord = lab.coord(*flags, "--init-from", f"{bucket.place}@20")
    lab.finish(coord, *(lab.node(coord.address, name, on=lab.near_coord) for name in "ab"))
    assert [each["step"] for each in lab.events("job_resumed")] == [20]
    after = bucket.names()
    assert [each for each in after if not each.startswith("second/checkpoints/")] == before
    assert {each["step"] for each in lab.checkpoints()} == {20, 104}
    assert all("--checkpoint-dir" in each["places"] for each in lab.checkpoints())


def test_nodes_upload_side_by_side_and_each_downloads_for_itself(lab, bucket):
    process = run(lab, bucket, nodes=3, hold="*:5", stop="*:19")
    lab.wait_held("n0.0", "n1.0", "n2.0")
    bucket.set_rules(hold="share-")
    lab.release()
    wait_for(lambda: len({e for e in bucket.requests() if "share-" in e}) == 3, "three uploads")
    bucket.set_rules()
    process.wait()
    assert sum(each.startswith("PUT") and "share-" in each for each in bucket.requests()) == 3
    lab.drop_finals()
    shutil.rmtree(lab.dir)
    for cue in *lab.folder.glob("held-*"), lab.folder / "release":
        cue.unlink()
    process = run(lab, bucket, "--keep", 1, nodes=3, hold="*:30")
    lab.wait_held("n0.0", "n1.0", "n2.0")
    # The writer has looked for it twice, and each node has read its size, its head and its data.
    assert sum("share-00002" in each and "GET" in each for each in bucket.requests()) >= 2 + 3 * 3
    # This stands for a share that was uploaded for a save which was then given up.
    (saved,) = bucket.download(lab.folder / "copy").glob("checkpoints/step-*")
    (saved / "manifest.json").unlink()
    saved.rename(str(saved).replace("step-000000020", "step-000000019"))
    bucket.upload(lab.folder / "copy")
    lab.release()
    lab.finish(process)
    assert saved_steps(bucket.download(lab.folder / "last")) == [104]


def test_errors_lost_answers_and_damage_on_the_way_cost_no_checkpoint(lab, bucket):
    kinds = ["500", "503", "lost", "late", "damage"]
    bucket.set_rules(faults=kinds, rate=0.25)
    stop_at(lab, bucket, 60, "--checkpoint-every", 20, nodes=2, **LARGE)
    assert_resumes(lab, bucket, 60, **LARGE)
    assert bucket.faults() == set(kinds)
    bucket.set_rules()
    lab.do("checkpoint", "verify", "--dir", bucket.place)


@pytest.mark.parametrize("fault", ["late", "damage"])
def test_an_upload_that_goes_wrong_without_an_error_status_does_not_count(lab, bucket, fault):
    process = run(lab, bucket, hold="*:5", **LARGE)
    lab.wait_held("n0.0")
    bucket.set_rules(faults=[fault], rate=1)
    lab.release()
    assert "cannot write s3://" in lab.wait_event("checkpoint_problem")["text"]
    assert not bucket.names()
    bucket.set_rules()
    lab.finish(process, **LARGE)
    lab.do("checkpoint", "verify", "--dir", bucket.place)
    assert not bucket.uploads()


@pytest.mark.parametrize("seconds", [0, pytest.param(60, marks=pytest.mark.full)])
def test_training_goes_on_while_the_bucket_is_away_and_its_copy_is_made_up(lab, bucket, seconds):
    process = run(lab, bucket, "--checkpoint-every", 30, nodes=2, hold="*:5")
    lab.wait_held("n0.0")
    bucket.set_rules(faults=["away"], rate=1)
    lab.release()
    lab.wait_checkpoint(104)
    assert "does not answer" in lab.events("checkpoint_problem")[0]["text"]
    time.sleep(seconds)
    bucket.set_rules()
    lab.finish(process)
    assert read_checkpoint(bucket.download(lab.folder / "copy"), 104)


@pytest.mark.parametrize("part", [pytest.param("", marks=pytest.mark.full), "prefix=.*step-"])
def test_a_job_waits_for_a_bucket_that_is_away_and_never_begins_afresh(lab, bucket, part):
    stop_at(lab, bucket, 30)
    bucket.set_rules(faults=["away"], rate=1, only=part)
    coord = lab.coord("--exact", "--checkpoint-dir", bucket.place)
    assert ("only the nodes need the bucket" in coord.err) == (not part)
    node = lab.node(coord.address, "a", on=lab.near_coord)
    lab.wait_event("checkpoint_problem")
    bucket.set_rules()
    lab.finish(coord, node)
    assert [each["step"] for each in lab.events("job_resumed")] == [30]


def test_an_upload_that_a_killed_service_has_left_is_removed(lab, bucket):
    bucket.set_rules(hold="partNumber=2")
    process = run(lab, bucket, "--checkpoint-every", 50, "--keep", 1, **LARGE)
    wait_for((bucket.folder / "holding").exists, "a part on its way")
    assert len(bucket.uploads()) == 1
    for node in nodes_of(lab.status()).values():
        lab.kill(node["pid"])
    bucket.set_rules()
    lab.finish(process, **LARGE)
    assert not bucket.uploads()
    assert saved_steps(bucket.download(lab.folder / "copy")) == [104]


@pytest.mark.full
def test_a_slow_upload_is_not_taken_for_a_hung_service(lab, bucket):
    bucket.set_rules(hold="share-")
    process = run(lab, bucket)
    wait_for((bucket.folder / "holding").exists, "a share on its way")
    time.sleep(15)
    bucket.set_rules()
    lab.finish(process)
    assert not lab.events("checkpoint_problem")


@pytest.mark.full
def test_a_steady_job_makes_less_than_a_request_a_second_however_many_files_it_has(lab, bucket):
    run(lab, bucket, "--checkpoint-every", 2, "--keep", 50, nodes=4, hold="*:41")
    lab.wait_status(lambda status: status["step"] == 41, "the hold")
    wait_for(lambda: len(bucket.names()) >= 25, "several checkpoints in the bucket")
    time.sleep(10)
    before = len(bucket.requests())
    time.sleep(60)
    assert len(bucket.requests()) - before < 60

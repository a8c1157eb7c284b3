"""Sharded streams in real jobs: every sample counts once in each epoch, through any fault."""

import pytest
import sharded
from jobs import program


def run(lab, kit, *flags, **settings):
    return lab.run(*flags, program=program("sharded"), kit=kit.name, **settings)


def assert_counts_once(finals, shards="uneven", epochs=sharded.EPOCHS):
    total = sum(sharded.LENGTHS[shards])
    for final in finals.values():
        assert final["finished"]
        assert final["counts"] == [[float(e < epochs)] * total + [0] for e in range(3)]


@pytest.mark.parametrize(
    ("kit", "settings"),
    [
        ("torch", {"loaders": 2}),
        ("paddle", {"shards": "few", "way": "resumable"}),
        ("torch", {"way": "hugging_face"}),
        pytest.param("torch", {"shards": "many"}, marks=pytest.mark.full),
    ],
    indirect=["kit"],
)
def test_a_kill_a_join_and_a_resume_change_no_bit(lab, other_lab, kit, settings):
    lab.slow_down()
    run(lab, kit, "--exact", workers=2, kill="n0.1:5", pause="*:14", **settings).wait()
    assert (lab.status()["step"], len(lab.events("worker_died"))) == (15, 1)
    lab.drop_finals()
    lab.speed_up()
    run(lab, kit, "--exact", **settings).wait()
    finals, status = lab.take_finals(), lab.status()
    assert_counts_once(finals, settings.get("shards", "uneven"))
    assert (status["state"], status["epoch"]) == ("finished", 1)
    assert status["step"] == status["total_steps"] == finals["n0.0"]["ends"][-1] + 1
    assert not lab.events("replica_drift")
    settings = settings | {"kit": kit.name, "loaders": 0, "PACELINE_EXACT": 1}
    other_lab.start(*program("sharded"), **settings).wait()
    assert finals["n0.0"]["weights"] == other_lab.take_finals()["solo"]["weights"]


def test_a_frozen_workers_readers_move(lab, torch_kit):
    process = run(lab, torch_kit, "--patience", 0.5, nodes=2, freeze="n1.0:3")
    lab.wait_status(lambda status: status["step"] > 10, "the other worker go on")
    lab.release()
    process.wait()
    assert_counts_once(lab.take_finals())


def test_async_mode_counts_once_and_its_checkpoint_goes_on_in_sync_mode(lab, torch_kit):
    flags = ("--mode", "async", "--servers", 1)
    lab.slow_down()
    run(lab, torch_kit, *flags, workers=2, kill="n0.1:5", pause="*:14", loaders=1).wait()
    lab.drop_finals()
    lab.speed_up()
    run(lab, torch_kit, *flags, workers=2).wait()
    assert_counts_once(lab.take_finals())
    run(lab, torch_kit, epochs=3).wait()
    assert_counts_once(lab.take_finals(), epochs=3)


def test_a_finished_job_stays_finished_and_a_changed_one_is_refused(lab, torch_kit):
    run(lab, torch_kit).wait()
    lab.drop_finals()
    saved = lab.checkpoints()
    run(lab, torch_kit).wait()
    finals = lab.take_finals()
    assert_counts_once(finals)
    assert (finals["n0.0"]["ends"], lab.checkpoints()) == ([], saved)
    assert "ask for more" in run(lab, torch_kit, epochs=1).wait(1).err
    err = run(lab, torch_kit, "--accept-changes", epochs=3, shuffle_buffer=8).wait(1).err
    assert "shuffle_buffer is 8 and was 80" in err
    (lab.folder / "grown").touch()
    err = run(lab, torch_kit, "--accept-changes", epochs=3).wait(1).err
    assert "shard 2 has grown from 37 samples" in err.rpartition("the job failed")[2]

"""Each item of the workers' own streams counts once, under a Job and under DataParallel."""

import textwrap
import time

import pytest
from harness import wait_for
from jobs import program
from own_batches import BATCH, EPOCHS, ITEMS

from paceline._script import counters

PROGRAM = program("own_batches")
STEPS_PER_EPOCH = ITEMS // BATCH // 2


def run(lab, kit, *flags, workers=2, **settings):
    return lab.run(*flags, workers=workers, program=PROGRAM, kit=kit.name, **settings)


def assert_counts_once(lab, epochs=EPOCHS):
    for final in lab.take_finals().values():
        assert final == {"counts": [epochs] * ITEMS, "finished": True}
    assert not lab.events("replica_drift")


def assert_wrapper_counts_once(lab):
    finals = lab.take_finals()
    for final in finals.values():
        assert final["counts"] == [[0.5**epoch] * ITEMS for epoch in range(EPOCHS)]
        assert final["epochs"] == EPOCHS
    assert not lab.events("replica_drift")
    return finals


@pytest.mark.parametrize(
    ("kit", "flags", "settings"),
    [
        ("torch", (), {}),
        ("paddle", (), {"way": "Unseeded"}),
        ("torch", ("--mode", "async"), {"way": "Unseeded"}),
        pytest.param("torch", (), {"way": "hugging_face", "as_state": 1}, marks=pytest.mark.full),
        pytest.param("torch", (), {"way": "Counting"}, marks=pytest.mark.full),
        pytest.param("torch", (), {"way": "loader"}, marks=pytest.mark.full),
        pytest.param("torch", (), {"way": "Lossy"}, marks=pytest.mark.full),
    ],
    indirect=["kit"],
)
def test_a_stream_goes_on_after_a_kill_and_a_resume(lab, kit, flags, settings):
    lab.slow_down()
    kill = "*:5" if flags else "n0.1:5"
    run(lab, kit, *flags, kill=kill, pause="*:20", **settings).wait()
    assert lab.events("worker_died")
    lab.drop_finals()
    lab.speed_up()
    run(lab, kit, *flags, **{"kill": "n0.0:25"} | settings).wait()
    assert_counts_once(lab)


def test_a_state_spares_the_skipping_and_other_ranks_are_refused(lab, torch_kit):
    run(lab, torch_kit, way="Resumable", pause="*:11").wait()
    lab.drop_finals()
    saved = lab.checkpoints()
    for workers in (1, 3):
        err = run(lab, torch_kit, way="Resumable", workers=workers).wait(1).err
        assert "the job has the streams of 2" in err
    assert lab.checkpoints() == saved
    run(lab, torch_kit, way="Resumable").wait()
    assert_counts_once(lab)
    assert len((lab.folder / "read-0").read_text()) < EPOCHS * STEPS_PER_EPOCH + 11


def test_a_rank_that_is_given_up_fails_the_job_which_then_goes_on(lab, torch_kit):
    settings = {"way": "Failing", "epochs": 1}
    err = run(lab, torch_kit, "--max-restarts", 0, **settings).wait(1).err
    assert "the rest of rank 1's batches was not trained on" in err
    assert "the disk is gone" in err.rpartition("the job failed")[2]
    assert lab.status()["checkpoint"]["step"] == STEPS_PER_EPOCH
    lab.drop_finals()
    (lab.folder / "repaired").touch()
    run(lab, torch_kit, **settings).wait()
    assert_counts_once(lab, epochs=1)


def test_a_stream_that_does_not_repeat_itself_is_refused(lab, torch_kit):
    err = run(lab, torch_kit, way="Unrepeatable", kill="n0.1:5", epochs=1).wait(1).err
    assert "does not give the batches that it gave before" in err.rpartition("the job failed")[2]
    run(lab, torch_kit, "--accept-changes", way="Unrepeatable", epochs=1).wait()


@pytest.mark.parametrize(
    "settings",
    [{"way": "Whole"}, {"way": "WholeAndShuffledApart"}, {"way": "Whole", "wrapper": 1}],
    ids=["in-order", "shuffled", "wrapper"],
)
def test_workers_that_read_the_same_items_are_refused(lab, torch_kit, settings):
    assert "read the same items" in run(lab, torch_kit, **settings).wait(1).err


def test_nodes_that_arrive_one_by_one_never_overlap(lab, torch_kit):
    settings = {"program": PROGRAM, "kit": "torch", "start": 1}
    coord = lab.coord()
    nodes = [lab.node(coord.address, "a", **settings)]
    wait_for((lab.folder / "started-0-of-1").exists, "the first worker start alone")
    nodes.append(lab.node(coord.address, "b", **settings))
    wait_for((lab.folder / "started-1-of-2").exists, "the second worker start")
    lab.slow_down()
    (lab.folder / "start").touch()
    lab.wait_training(2)
    nodes.append(lab.node(coord.address, "c", **settings))
    wait_for(lambda: "c is a spare" in coord.err, "the third node become a spare")
    lab.kill(nodes.pop(1).popen.pid)
    for process in (coord, *nodes):
        process.wait()
    assert sorted(path.name for path in lab.folder.glob("final-*")) == ["final-a.0", "final-c.0"]
    assert_counts_once(lab)


@pytest.mark.parametrize(
    ("kit", "settings"),
    [
        ("torch", {"kill": "n0.1:35", "way": "Counting", "validates": 1}),
        ("paddle", {"kill": f"n0.0:{STEPS_PER_EPOCH}", "way": "Unseeded"}),
        ("torch", {"kill": "*:11", "accumulated": 3, "schedule": "not_given"}),
    ],
    indirect=["kit"],
)
def test_the_wrapper_takes_its_loop_up_after_a_kill(lab, kit, settings):
    run(lab, kit, "--checkpoint-every", 4, wrapper=1, **settings).wait()
    finals = assert_wrapper_counts_once(lab)
    assert any(final["caught_up"] for final in finals.values())
    # Ranks that were seeded alike still draw alike.
    draws = {final["drawn"] for final in finals.values()}
    assert len(draws) == 1 + (settings.get("way") == "Unseeded")
    saved = lab.checkpoints()
    assert "nothing is trained" in run(lab, kit, wrapper=1, **settings).wait().err
    assert lab.checkpoints() == saved


def test_the_wrapper_waits_for_a_pause_and_resumes_after_a_stop(lab, torch_kit):
    lab.slow_down()
    process = run(lab, torch_kit, "--patience", 0.1, wrapper=1, freeze="n0.0:17")
    lab.wait_status(
        lambda status: "step 17 is waiting for n0.0" in (status["reason"] or ""), "the others wait"
    )
    # A straggler would have been left behind by now.
    time.sleep(1.5)
    assert lab.status()["step"] == 17
    lab.start(lab.paceline, "stop", "--dir", lab.dir)
    lab.wait_event("job_stopping")
    lab.release()
    process.wait()
    lab.speed_up()
    run(lab, torch_kit, wrapper=1).wait()
    assert_wrapper_counts_once(lab)


def test_a_loop_that_would_begin_again_is_refused(lab, torch_kit):
    err = run(lab, torch_kit, wrapper=1, unhelped=1, kill="n0.1:20").wait(1).err
    assert "DataParallel.batches()" in err.rpartition("the job failed")[2]
    assert lab.status()["checkpoint"]["step"] == EPOCHS * STEPS_PER_EPOCH
    saved = lab.checkpoints()
    assert "DataParallel.batches()" in run(lab, torch_kit, wrapper=1, unhelped=1).wait(1).err
    assert lab.checkpoints() == saved


def test_a_schedule_that_would_begin_again_is_refused(lab, torch_kit):
    err = run(lab, torch_kit, wrapper=1, schedule="each_step", kill="n0.1:5").wait(1).err
    assert "give the scheduler to DataParallel" in err.rpartition("the job failed")[2]
    assert lab.status()["checkpoint"]["step"] == 5


LOOPS = {
    "for x in batches(): pass": None,
    "for i, x in enumerate(batches()):\n if (i + 1) % 4 == 0: model.apply_collective_grads()": None,
    "for x in batches():\n x = x + 1\n loss = x\n loss += 1\n if loss > 9: continue": None,
    "for i, x in enumerate(batches()):\n if (i + 1) % 4 == 0: model.step()": "the counter 'i'",
    "for i, x in enumerate(batches()):\n n = 2 + i\n if n > 9: break": "the counter 'n'",
    "bar = enumerate(batches())\nfor i, x in bar:\n if i > 9: break": "the counter 'i'",
    "n = 0\nfor x in batches():\n n = n + x\n if n > 9: break": "the counter 'n'",
    "for i, x in enumerate(batches()):\n if i > 10: print(i)": None,
    "for x in batches():\n if model.step_number == 9: break": None,
    "it = batches()\nwhile model.step_number < 1:\n next(it)\n break": None,
    "for i, x in enumerate(batches()):\n if i == 9: break": "the counter 'i'",
    "for i, x in enumerate(batches()):\n if i % 4 == 3 or i == 9: model.step()": "the counter 'i'",
    "n = 0\nwhile n < 1:\n for x in batches():\n  n += 1": "the counter 'n'",
    "for _, x in zip(range(9), batches()): pass": "range()",
    "it = batches()\nfor _ in range(1):\n next(it)": "next()",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_counts_by_itself_cannot_be_restarted(tmp_path, loop):
    found = []

    def batches():
        found.append(counters.obstacle_to_restart())
        yield 0

    script = tmp_path / "loop.py"
    script.write_text(loop.replace(": pass", ":\n pass"))
    model = type("Model", (), {"step_number": 0})
    exec(compile(script.read_text(), script, "exec"), {"batches": batches, "model": model})
    assert found == [None] if LOOPS[loop] is None else LOOPS[loop] in found[0]


def test_ranks_that_draw_from_one_seed_get_their_own(lab, torch_kit):
    script = """
        import torch, paceline.torch
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        job = paceline.torch.Job(model, optimizer, data=(torch.randn(4, 3) for _ in range(30)))
        for step in job.steps():
            for batch in step:
                batch.backward(model(batch.data).mean())
                last = batch.data.sum().item()
            optimizer.step()
        print("last", last)
    """
    (path := lab.folder / "drawn.py").write_text(textwrap.dedent(script))
    process = lab.run(workers=2, program=(PROGRAM[0], path)).wait()
    assert len({line.split()[-1] for line in process.out.splitlines() if "last" in line}) == 2

"""Async mode without faults: what is applied, what is shown, and how a job is resumed."""

import re
import shutil

import pytest
from harness import COUNTER, EXAMPLE, ON_DOUBLE, ROOT, nodes_of, states_of, wait_for, workers_of
from reader import read_checkpoint
from served import (
    SERVED,
    assert_nothing_was_taken_back,
    assert_weights,
    confirmed,
    rate_at,
    run_async,
)


@pytest.mark.parametrize(
    ("servers", "nodes", "workers", "ballast"),
    [
        (0, 1, 1, 1),
        (0, 3, 1, 1000),
        (1, 2, 2, 1000),
        pytest.param(2, 2, 2, 700_000, marks=pytest.mark.sample),
        (7, 1, 4, 1000),
    ],
)
def test_each_step_is_applied_once_at_its_own_rate(lab, servers, nodes, workers, ballast):
    run_async(lab, servers=servers, nodes=nodes, workers=workers, ballast=ballast).wait()
    assert len(assert_weights(lab)) == nodes * workers
    steps = sorted(step for own in confirmed(lab).values() for step in own)
    assert [step[0] for step in steps] == list(range(120))
    assert [step[2] for step in steps] == pytest.approx([rate_at(i) for i in range(120)])


def test_the_same_program_runs_alone_and_in_sync_mode(lab):
    lab.start(SERVED).wait()
    assert_weights(lab)
    lab.run(workers=3, program=[SERVED], PACELINE_GPUS="").wait()
    assert_weights(lab)
    assert lab.status()["staleness"] is None


def test_workers_on_gpus(lab, gpus):
    run_async(lab, "--checkpoint-every", 50, workers=2, **ON_DOUBLE).wait()
    assert_weights(lab)


def test_status_and_history_show_the_shards_the_rate_and_the_staleness(lab):
    lab.slow_down()
    run = run_async(lab, servers=3, nodes=2, workers=2, hold="*:40")
    lab.wait_held("n0.0", "n0.1", "n1.0", "n1.1")
    status = lab.wait_status(lambda s: s["step"] == 40, "step 40")
    assert status["mode"] == "async"
    assert any(status["lr"] == pytest.approx(rate_at(step)) for step in range(30, 40))
    shards = {name: (node["shard"], node["backup"]) for name, node in nodes_of(status).items()}
    third = pytest.approx((1 / 3, 1 / 3))
    assert shards == {"n0": (0, 0), "n1": (0, 0), "s0": third, "s1": third, "s2": third}
    text = lab.do("status", "--dir", lab.dir)
    assert "33% of the parameters, a backup of 33%, the sequencer" in text
    assert re.search(r"staleness +mean [\d.]+, most \d+, bound 32", text)
    lab.speed_up()
    lab.release()
    run.wait()

    status, logs = lab.status(), confirmed(lab)
    ages = [age for own in logs.values() for _, age, _ in own]
    staleness = status["staleness"]
    assert (staleness["most"], staleness["mean"]) == (max(ages), pytest.approx(sum(ages) / 120))
    assert max(ages) > 0
    for bucket in staleness["buckets"]:
        top = bucket["up_to"]
        assert bucket["commits"] == sum(age == top or top / 2 < age <= top for age in ages)
    assert {k: w["commits"] for k, w in workers_of(status).items()} == {
        name: len(own) for name, own in logs.items()
    }
    history = [event["lr"] for event in lab.events("progress")]
    assert len(history) >= 2
    assert all(any(rate == pytest.approx(rate_at(i)) for i in range(120)) for rate in history)
    assert history[-1] < history[0]


@pytest.mark.parametrize("bound", [0, 2])
def test_no_gradient_is_staler_than_the_bound(lab, bound):
    lab.slow_down()
    flags = ["--staleness", bound]
    run_async(lab, *flags, workers=4, dawdle_ms=3, straggle="n0.3:0").wait()
    assert_weights(lab)
    assert max(age for own in confirmed(lab).values() for _, age, _ in own) == bound
    assert (lab.status()["staleness"]["recomputed"] > 0) == (bound > 0)


def test_three_of_four_workers_leave_for_a_long_evaluation(lab):
    away = ["n0.1", "n1.0", "n1.1"]
    lab.slow_down()
    run = run_async(lab, nodes=2, workers=2, evaluate=f"{','.join(away)}:10", dawdle_ms=5)
    lab.wait_held(*away)
    status = lab.wait_status(lambda s: s["state"] == "finished", "the end")
    assert [states_of(status)[name] for name in away] == ["following"] * 3
    lab.release()
    run.wait()
    assert len(assert_weights(lab)) == 4
    assert_nothing_was_taken_back(lab)


def test_a_job_whose_workers_are_all_away_says_so_and_goes_on(lab):
    run = run_async(lab, workers=2, evaluate="*:10")
    lab.wait_status(lambda s: "to come back to the loop" in (s["reason"] or ""), "the reason")
    lab.release()
    run.wait()
    assert_weights(lab)


def test_a_step_without_an_update_is_spent(lab):
    run_async(lab, workers=2, skip="*:7").wait()
    for final in lab.take_finals().values():
        assert [i for i, rate in enumerate(final["rates"][:120]) if rate == 0] == [7]


def run_as(lab, servers, **settings):
    """In sync mode without a number of servers."""
    if servers is None:
        return lab.run(workers=3, program=[SERVED], PACELINE_GPUS="", **settings).wait()
    return run_async(lab, servers=servers, workers=4, **settings).wait()


@pytest.mark.parametrize("layouts", [(2, 3, 0), (2, None, 1), (None, 2, None)], ids=str)
def test_a_job_resumes_on_other_servers_and_in_the_other_mode(lab, layouts):
    for servers, step in zip(layouts[:2], (33, 77), strict=True):
        run_as(lab, servers, stop=f"*:{step}")
        status = lab.status()
        assert (status["state"], status["checkpoint"]["step"]) == ("stopped", status["step"])
        assert step < status["step"] < 120 or servers is not None
        lab.drop_finals()
    run_as(lab, layouts[2], epochs=5)
    assert_weights(lab, epochs=5)
    assert len(lab.events("job_resumed")) == 2


def test_a_lone_worker_stops_at_its_own_step(lab):
    run_async(lab, stop="*:33").wait()
    assert lab.status()["checkpoint"]["step"] == 34


@pytest.mark.parametrize("servers", [3, None], ids=["async", "sync"])
def test_batches_that_a_checkpoint_lacks_are_made_up_for(lab, servers):
    run = run_async(lab, "--checkpoint-every", 60, "--staleness", 1000, workers=2, hold="n0.1:0")
    lab.wait_checkpoint(60)
    lab.kill_everything()
    run.popen.wait()
    lab.release()
    entries = read_checkpoint(lab.dir, 60)[0]["state"]["entries"]
    if entries[-1].get("key") != "(unfinished batches)":
        pytest.fail("the held worker had no batch")
    run_as(lab, servers)
    assert_weights(lab, in_order=servers is not None)


def test_the_first_format_of_a_killed_job_with_unfinished_batches_still_opens(lab):
    shutil.copytree(ROOT / "tests/fixtures/format-1-async", lab.dir)
    assert "resuming from the checkpoint of step 60" in run_as(lab, 3).err
    assert len(lab.events("job_started")) == 1
    assert_weights(lab)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "way",
    [{"quit_in": "*:20", "quit": "*:50"}, {"break_off": "*:20"}, {"exit": "*:20"}],
    ids=["depart", "leave", "exit"],
)
def test_the_last_worker_to_leave_saves_what_the_servers_have(lab, way, workers):
    run_async(lab, workers=workers, **way).wait()
    status = lab.status()
    assert status["state"] == "stopped"
    assert status["checkpoint"]["step"] == sum(map(len, confirmed(lab).values())) >= 20
    run_as(lab, 1)
    assert_weights(lab)
    assert_nothing_was_taken_back(lab)


@pytest.mark.sample
def test_a_checkpoint_on_request_can_be_exported(lab):
    lab.slow_down()
    run = run_async(lab, workers=2, epochs=30)
    lab.wait_training(2, step=5)
    lab.do("checkpoint", "save", "--dir", lab.dir)
    out = lab.folder / "model.safetensors"
    lab.do("checkpoint", "export", "--dir", lab.dir, out)
    assert out.stat().st_size > 8000
    run.press_ctrl_c()
    run.wait()
    steps = sorted(step[0] for own in confirmed(lab).values() for step in own)
    assert steps == list(range(lab.status()["checkpoint"]["step"]))
    lab.verify()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mode", "fast"], "--mode must be sync or async"),
        (["--mode", "async", "--exact"], "--exact cannot work with --mode async"),
        (["--staleness", 3], "add --mode async"),
    ],
)
def test_wrong_flags_are_refused(lab, flags, message):
    assert message in lab.run(*flags).wait(2).err
    coord = lab.ask("coord", "--listen", "127.0.0.1:0", *flags)
    assert (coord.returncode, message in coord.stderr) == (2, True)


@pytest.mark.parametrize(
    ("program", "unbound", "message"),
    [
        (COUNTER, "", "call pace_parameter_set() and pace_update()"),
        (SERVED, "founder", "model/founder is no parameter's"),
    ],
)
def test_a_program_that_servers_cannot_run_is_refused(lab, program, unbound, message):
    flags = ["--mode", "async", "--max-restarts", 0]
    assert message in lab.run(*flags, program=[program], unbound=unbound).wait(1).err


def test_the_example_learns(lab, data):
    program = [EXAMPLE, "--data", data, "--epochs", 8]
    run = lab.run("--mode", "async", "--servers", 2, workers=2, program=program, PACELINE_GPUS="")
    assert run.wait().out == "test accuracy 1.000\n"


@pytest.mark.full
def test_fashion_mnist_is_as_accurate_as_in_sync_mode(lab, other_lab):
    layout = {"nodes": 2, "workers": 2, "program": [EXAMPLE]}
    runs = lab.run("--mode", "async", "--servers", 2, **layout), other_lab.run(**layout)
    wait_for(lambda: all(run.popen.poll() is not None for run in runs), "the ends", deadline=600)
    ours, theirs = (float(run.wait().out.split()[-1]) for run in runs)
    assert theirs > 0.86
    assert ours > theirs - 0.01

"""Async mode loses no committed update, and applies none twice."""

import contextlib
import os
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest
from harness import TRIPWIRED, nodes_of, pids_of, wait_for
from served import SERVED, assert_nothing_was_taken_back, assert_weights, confirmed, run_async

WORKERS = ["n0.0", "n0.1", "n1.0", "n1.1"]
LAYOUT = {"nodes": 2, "workers": 2}


def processes_of(status):
    nodes = {name: node["pid"] for name, node in nodes_of(status).items()}
    return nodes | pids_of(status) | {"coordinator": status["coordinator"]["pid"]}


def start_and_hold(lab, *flags, step=20, **settings):
    """Returns once every worker is in a step, and has not pushed it."""
    run = run_async(lab, *flags, hold=f"*:{step}", **LAYOUT, **settings)
    lab.wait_held(*WORKERS)
    status = lab.wait_status(lambda s: s["step"] == step and all(pids_of(s).values()), "the pids")
    return run, processes_of(status)


def wait_shards(lab, shards):
    def are_so(status):
        nodes = nodes_of(status).items()
        return {
            k: (n["shard"], n["backup"]) for k, n in nodes if n["shard"] + n["backup"]
        } == shards

    return lab.wait_status(are_so, f"the shards {shards}")


# Node n0 is half-way through a push, or the sequencer s0 has told only some of a commit.
@pytest.mark.parametrize(
    ("point", "victims"),
    [
        ("mid-push", ["n0.0", "n0.1"]),
        ("mid-push", ["n0"]),
        ("mid-push", ["s1"]),
        ("mid-commit", ["s0"]),
        ("mid-commit", ["s1"]),
        ("mid-commit", ["coordinator"]),
        pytest.param("mid-commit", ["coordinator", "s0"], marks=pytest.mark.sample),
    ],
    ids=str,
)
@pytest.mark.parametrize("servers", [3, 2])
def test_a_kill_loses_nothing(lab, point, victims, servers):
    lab.paceline = TRIPWIRED
    node = "n0" if point == "mid-push" else "s0"
    tripwire = {"point": point, "point_node": node, "point_step": 6}
    run, pids = start_and_hold(lab, step=6, servers=servers, epochs=1, ballast=10**6, **tripwire)
    assert {pids[name] for name in victims} <= lab.live_pids()
    (lab.folder / "signals").write_text("".join(f"{SIGKILL:d} {pids[v]}\n" for v in victims))
    lab.release()
    run.wait()
    assert (lab.folder / "reached-solo").exists()
    assert_weights(lab, epochs=1)
    assert_nothing_was_taken_back(lab)


def test_a_backup_is_rebuilt_so_that_a_second_loss_costs_nothing(lab):
    run, pids = start_and_hold(lab)
    lab.kill(pids["s0"], SIGSTOP)
    wait_shards(lab, {"s1": (1, 0), "n0": (0, 1)})
    lab.slow_down()
    lab.release()
    lab.wait_steps(5)
    lab.kill(pids["s1"])
    lab.wait_steps(5)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pids["s0"], SIGCONT)
    lab.speed_up()
    run.wait()
    assert_weights(lab)
    assert_nothing_was_taken_back(lab)


@pytest.mark.parametrize("every", [15, 0])
def test_losing_both_copies_goes_back_to_the_last_checkpoint_and_says_so(lab, every):
    run, pids = start_and_hold(lab, "--checkpoint-every", every, servers=3)
    if every:
        lab.wait_checkpoint(15)
    for number in (SIGSTOP, SIGKILL):
        for name in ("s0", "s1"):
            lab.kill(pids[name], number)
    text = lab.wait_event("state_lost")["text"]
    assert "both copies of a shard are lost, and with them the state of step 20" in text
    assert text.endswith("the checkpoint of step 15" if every else "going back to step 0")
    lab.release()
    assert text in run.wait().err
    assert_weights(lab)


def test_the_batch_of_a_frozen_worker_is_taken_over(lab):
    run, pids = start_and_hold(lab, "--patience", 0.3)
    lab.kill(pids["n1.1"], SIGSTOP)
    lab.release()
    lab.wait_status(lambda s: s["state"] == "finished", "the end")
    assert any(event["worker"] == "n1.1" for event in lab.events("worker_benched"))
    os.kill(pids["n1.1"], SIGCONT)
    run.wait()
    assert len(assert_weights(lab)) == 4
    assert_nothing_was_taken_back(lab)


def test_the_servers_outlive_every_worker(lab):
    run, pids = start_and_hold(lab)
    for name in WORKERS:
        lab.kill(pids[name])
    run.wait()
    assert_weights(lab)
    assert_nothing_was_taken_back(lab)


def test_servers_join_and_drain(lab):
    coord = lab.coord("--mode", "async")
    lab.slow_down()
    settings = {"program": [SERVED], "epochs": 30}
    nodes = [lab.node(coord.address, "n0", workers=2, **settings)]
    wait_shards(lab, {"n0": (1, 0)})
    lab.wait_steps(3)
    nodes += [lab.node(coord.address, name, workers=0, **settings) for name in ("s0", "s1")]
    wait_shards(lab, {"s0": (0.5, 0.5), "s1": (0.5, 0.5)})
    lab.wait_steps(3)
    for node in nodes[1:]:
        lab.kill(node.pid, 15)
    wait_shards(lab, {"n0": (1, 0)})
    lab.speed_up()
    for process in (coord, *nodes):
        process.wait()
    assert_weights(lab, epochs=30)
    assert_nothing_was_taken_back(lab)


@pytest.mark.parametrize("flags", [[], ["--max-restarts", 0]], ids=["restarted", "given-up"])
def test_a_batch_that_crashes_every_worker_ends_the_job_with_the_rest_saved(lab, flags):
    lab.slow_down()
    error = run_async(lab, *flags, workers=2, poison="*:25", dawdle_ms=5, epochs=30).wait(1).err
    assert "slot 0 of step 25 has failed" in error
    assert lab.status()["checkpoint"]["step"] >= sum(map(len, confirmed(lab).values())) >= 25
    lab.speed_up()
    run_async(lab, workers=2, epochs=30).wait()
    assert_weights(lab, epochs=30)


@pytest.mark.full
def test_a_minute_of_chaos(lab):
    lab.slow_down()
    flags = ["--chaos", 1, "--patience", 1, "--checkpoint-every", 100]
    run = run_async(lab, *flags, servers=3, epochs=33, dawdle_ms=100, ballast=100_000, **LAYOUT)
    wait_for(lambda: run.popen.poll() is not None, "the end", deadline=600)
    assert run.wait().err.count("chaos:") > 5
    finals = lab.take_finals()
    assert all(set(final["counts"]) == {33 / 4} for final in finals.values())

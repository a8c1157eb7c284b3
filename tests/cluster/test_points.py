"""Each kind of process is killed, or frozen and thawed, at named points of the protocol.

Node n0 sends the signals when it comes to the point: see tests/programs/tripwires.c.
"""

import contextlib
import os
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest
from harness import TRIPWIRED, nodes_of, pids_of, states_of, wait_for

# Enough for a chunk for each of three nodes, and for 20 seconds while it is slowed.
SETTINGS = {"epochs": 5, "ballast": 36_000, "dawdle_ms": 50}
STEPS = 5 * 26
POINTS = ["mid-chunk", "mid-recovery", "mid-transfer", "last-step"]
VICTIMS = ["worker", "broker", "service", "coordinator"]
ALL_WORKERS = ["worker", "other worker", "third worker"]


def strike_at(lab, point, kill=(), freeze=(), patience=100):
    """Returns the run and its processes, once n0 has reached the point."""
    lab.paceline = TRIPWIRED
    step = STEPS - 1 if point == "last-step" else 12
    cues = {"crash": "n2.0:12"} if point in ("mid-recovery", "mid-transfer") else {}
    flags = ["--exact", "--checkpoint-every", 50 if point == "last-step" else 10]
    if point != "last-step":
        lab.slow_down()
    run = lab.run(
        *flags,
        "--patience",
        patience,
        nodes=3,
        point=point,
        point_step=step,
        hold="*:1",
        **cues,
        **SETTINGS,
    )
    lab.wait_held("n0.0")
    status = lab.wait_status(
        lambda s: all(n["checkpoint_pid"] for n in s["nodes"]) and all(pids_of(s).values()),
        "every process",
    )
    nodes = nodes_of(status)
    pids = {
        "worker": pids_of(status)["n0.0"],
        "broker": nodes["n0"]["pid"],
        "service": nodes["n0"]["checkpoint_pid"],
        "coordinator": status["coordinator"]["pid"],
        "other worker": pids_of(status)["n1.0"],
        "other broker": nodes["n1"]["pid"],
        "third worker": pids_of(status)["n2.0"],
    }
    assert set(pids.values()) <= lab.live_pids()
    signals = dict.fromkeys(freeze, SIGSTOP) | dict.fromkeys(kill, SIGKILL)
    sender_last = sorted(signals, key=lambda victim: victim == "broker")
    (lab.folder / "signals").write_text("".join(f"{signals[v]:d} {pids[v]}\n" for v in sender_last))
    lab.release()
    wait_for((lab.folder / "reached-solo").exists, f"n0 reach {point}")
    return run, pids


def thaw(*pids):
    for pid in pids:
        # `run` ends a frozen node once the job has finished without it.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, SIGCONT)


@pytest.mark.parametrize("victim", VICTIMS)
@pytest.mark.parametrize("point", POINTS)
def test_a_kill(lab, point, victim):
    run, pids = strike_at(lab, point, kill=[victim])
    if point != "last-step":
        lab.wait_steps(5)
        assert pids_of(lab.wait_training(3))["n1.0"] == pids["other worker"]
    assert "n1.0" in lab.finish(run, **SETTINGS)
    assert not lab.events("state_lost")
    said = {
        "worker": "n0.0 was killed",
        "broker": "n0 was killed",
        "service": "the checkpoint service of n0 has died",
        "coordinator": "the coordinator was killed",
    }
    assert said[victim] in run.err


def wait_until_noticed(lab, run, point, victim):
    def has_gone_on(status):
        last = point == "last-step"
        return status["state"] == "finished" if last else status["step"] > 30

    if victim == "coordinator":
        wait_for(lambda: "the coordinator is silent" in run.err, "the nodes notice")
    elif victim == "service" and point == "last-step":
        lab.wait_status(lambda s: s["saving"] or s["state"] == "finished", "the last save")
    elif victim == "broker":
        assert lab.wait_event("node_lost")["node"] == "n0"
        lab.wait_status(has_gone_on, "the others go on")
    else:
        status = lab.wait_status(has_gone_on, "the others go on")
        assert victim == "service" or states_of(status)["n0.0"] == "following"


@pytest.mark.parametrize("victim", VICTIMS)
@pytest.mark.parametrize("point", POINTS)
def test_a_freeze(lab, point, victim):
    run, pids = strike_at(lab, point, freeze=[victim], patience=1 if victim == "worker" else 100)
    wait_until_noticed(lab, run, point, victim)
    thaw(pids[victim])
    if point != "last-step":
        assert pids_of(lab.wait_training(3))["n0.0"] == pids["worker"]
    finals = lab.finish(run, **SETTINGS)
    assert "n0.0" in finals or (point, victim) == ("last-step", "broker")
    assert not lab.events("state_lost")


@pytest.mark.parametrize(
    "victims",
    [
        ("worker", "coordinator"),
        pytest.param(("broker", "other broker"), marks=pytest.mark.sample),
        ("broker", "coordinator"),
        ("service", "other worker"),
    ],
    ids="+".join,
)
def test_two_kills_at_once(lab, victims):
    run, pids = strike_at(lab, "mid-chunk", kill=victims)
    lab.wait_steps(5)
    assert pids_of(lab.wait_training(3))["n2.0"] == pids["third worker"]
    lab.finish(run, workers=["n0.0", "n1.0", "n2.0"], **SETTINGS)
    assert not lab.events("state_lost")


def test_a_kill_and_a_freeze_at_once(lab):
    run, pids = strike_at(lab, "mid-chunk", kill=["worker"], freeze=["other broker"])
    lab.wait_steps(20)
    thaw(pids["other broker"])
    lab.wait_training(3)
    lab.finish(run, workers=["n0.0", "n1.0", "n2.0"], **SETTINGS)
    assert not lab.events("state_lost")


@pytest.mark.parametrize("point", ["mid-chunk", "last-step"])
def test_all_workers_are_killed_at_once(lab, point):
    run, _ = strike_at(lab, point, kill=ALL_WORKERS)
    lab.finish(run, **SETTINGS)
    assert lab.events("state_lost")
    assert len(lab.events("worker_died")) == 3


def test_all_workers_are_frozen_at_once(lab):
    run, pids = strike_at(lab, "mid-chunk", freeze=ALL_WORKERS, patience=1)
    lab.wait_status(lambda s: "is waiting for n" in (s["reason"] or ""), "the job wait")
    thaw(*(pids[worker] for worker in ALL_WORKERS))
    lab.wait_training(3, step=20)
    lab.finish(run, workers=["n0.0", "n1.0", "n2.0"], **SETTINGS)
    assert not lab.events("worker_died")

"""Maps: each call's value is the same on every worker, whoever is lost meanwhile."""

import re
import signal

import pytest
from checks import FOUR
from harness import nodes_of, pids_of, wait_for

MAPS = {"map_every": 10, "epochs": 8}
# Twenty in the loop, and one after it.
CALLS = 21 * 12


def test_the_calls_are_shared_and_each_runs_once(lab):
    lab.slow_down()
    run = lab.run("--exact", nodes=2, workers=2, **MAPS)
    lab.wait_training(4, step=21)
    calls = [final["called"] for final in lab.finish(run, workers=FOUR, **MAPS).values()]
    assert sum(calls) == CALLS
    assert min(calls) > 0


def held_in_a_map(lab, *flags):
    lab.slow_down()
    run = lab.run(
        "--exact", *flags, nodes=2, workers=2, hold_in_map="n1.0:19", map_calls=40, **MAPS
    )
    lab.wait_held("n1.0")
    return run, lab.status()


@pytest.mark.parametrize(
    "victim", ["worker", pytest.param("node", marks=pytest.mark.sample), "coordinator"]
)
def test_a_lost_call_is_run_again(lab, victim):
    run, status = held_in_a_map(lab)
    pids = {
        "worker": pids_of(status)["n1.0"],
        "node": nodes_of(status)["n1"]["pid"],
        "coordinator": status["coordinator"]["pid"],
    }
    lab.kill(pids[victim])
    if victim == "coordinator":
        lab.wait_event("coordinator_restarted")
        lab.release()
    lab.wait_training(4, step=25)
    lab.finish(run, workers=FOUR, map_calls=40, **MAPS)


def test_a_stuck_call_is_run_again_and_its_worker_gets_the_recorded_values(lab):
    run, status = held_in_a_map(lab, "--patience", 0.3)
    lab.wait_status(lambda s: s["step"] > 41, "two more maps")
    lab.kill(status["coordinator"]["pid"])
    lab.wait_event("coordinator_restarted")
    lab.release()
    assert pids_of(lab.wait_training(4)) == pids_of(status)
    lab.finish(run, workers=FOUR, map_calls=40, **MAPS)


def test_status_says_which_call_is_awaited(lab):
    run, _ = held_in_a_map(lab)
    wanted = "step 20 is waiting for a map: n1.0 is running call"
    lab.wait_status(lambda s: wanted in (s["reason"] or ""), "the reason")
    lab.release()
    lab.finish(run, workers=FOUR, map_calls=40, **MAPS)


def test_a_worker_whose_maps_are_forgotten_is_replaced(lab):
    settings = {"map_every": 1, "map_calls": 1, "epochs": 41, "map_first": 1}
    run = lab.run("--exact", nodes=2, leave="n1.0:5", hold="n0.0:1060", **settings)
    lab.wait_held("n0.0", "n1.0")
    holder = pids_of(lab.status())["n0.0"]
    lab.kill(holder, signal.SIGSTOP)
    lab.release()
    wait_for(lambda: "the values of its map are gone" in run.err, "the warning")
    wait_for(lambda: run.err.count("the first map gave") == 3, "the new worker's first map")
    lab.kill(holder, signal.SIGCONT)
    assert len(set(re.findall(r"the first map gave (\d+)", run.err))) == 1
    lab.finish(run, **settings)


def test_a_worker_with_another_map_is_told(lab):
    lab.run("--max-restarts", 0, nodes=2, map_differs="n1.0:9", **MAPS).wait()
    assert "begin the same maps at the same points on every worker" in lab.processes[0].err


def test_a_new_run_does_not_get_the_last_ones_values(lab):
    lab.finish(lab.run("--exact", **MAPS), **MAPS)
    lab.run("--exact", map_calls=5, **MAPS).wait()
    assert lab.take_finals()["n0.0"]["called"] == 5

"""`coord` and `node`, started on their own."""

import json
import signal

import pytest
from checks import LONG, assert_same_run
from harness import COUNTER, PACELINE, nodes_of, wait_for, workers_of


@pytest.mark.sample
def test_a_node_waits_for_its_coordinator_and_outlives_it(lab):
    reference = lab.alone(**LONG, PACELINE_EXACT=1)
    first = lab.coord()
    lab.kill(first.pid)
    first.wait(-signal.SIGKILL)
    lab.slow_down()
    nodes = [lab.node(first.address, name, 2, hold="a.0:30", **LONG) for name in "ab"]
    wait_for(lambda: "waiting for the coordinator" in nodes[0].err, "it wait")
    coord = lab.coord("--exact", "--min-nodes", 2, listen=first.address)
    before = lab.wait_training(4)
    lab.kill(coord.pid)
    coord.wait(-signal.SIGKILL)
    lab.wait_held("a.0")
    wait_for(lambda: "the coordinator is silent" in nodes[1].err, "it notice")
    lab.release()

    coord = lab.coord("--exact", listen=first.address)
    after = lab.wait_training(4, step=31)
    assert [w["pid"] for w in workers_of(after).values()] == [
        w["pid"] for w in workers_of(before).values()
    ]
    lab.speed_up()
    for process in (coord, *nodes):
        process.wait()
    assert_same_run(lab.take_finals(), reference, True, ["a.0", "a.1", "b.0", "b.1"])


def test_a_job_grows_and_a_node_leaves_on_sigterm(lab):
    reference = lab.alone(**LONG, PACELINE_EXACT=1)
    lab.slow_down()
    coord = lab.coord("--exact")
    first = lab.node(coord.address, "a", **LONG)
    lab.wait_training(1, step=3)
    second = lab.node(coord.address, "b", 2, **LONG)
    lab.wait_training(3)
    lab.kill(first.pid, signal.SIGTERM)
    first.wait()
    lab.speed_up()
    coord.wait()
    second.wait()
    assert_same_run(lab.take_finals(), reference, True, ["b.0", "b.1"])
    assert not lab.events("state_lost")
    assert not lab.events("worker_died")


def test_the_last_node_saves_before_it_leaves(lab):
    reference = lab.alone(**LONG, PACELINE_EXACT=1)
    lab.slow_down()
    coord = lab.coord("--exact")
    node = lab.node(coord.address, "a", 2, **LONG)
    lab.wait_training(2, step=3)
    node.press_ctrl_c()
    node.wait()
    status = lab.wait_status(lambda s: s["state"] == "waiting", "the job wait")
    assert status["checkpoint"]["step"] == status["step"] >= 3
    lab.speed_up()
    lab.node(coord.address, "a", **LONG).wait()
    coord.wait()
    assert_same_run(lab.take_finals(), reference, True, ["a.0"])


def test_wrong_joiners_are_refused_and_the_job_goes_on(lab):
    reference = lab.alone()
    coord = lab.coord()
    good = lab.node(coord.address, "a", hold="a.0:3")
    lab.wait_held("a.0")
    other_model = lab.node(coord.address, "b", features=9)
    assert "the shape of weights is F32[9]" in lab.wait_event("worker_refused")["text"]
    assert "another node of this name" in lab.node(coord.address, "a", folder="twin").wait(1).err
    assert "in use by another job" in lab.node(coord.address, "c", folder="a").wait(1).err
    lab.release()
    for process in (coord, good, other_model):
        process.wait()
    assert_same_run(lab.take_finals(), reference, False, ["a.0"])


def test_clients_find_the_job_by_its_address(lab):
    lab.slow_down()
    coord = lab.coord()
    program = ["sh", "-c", 'echo hello; exec "$0"', COUNTER]
    node = lab.node(coord.address, "a", program=program, **LONG)
    lab.wait_training(1)
    where = ["--coord", coord.address]
    assert json.loads(lab.do("status", "--json", *where))["state"] == "running"
    assert "running" in lab.do("status", "--dir", lab.folder / "a")
    assert "a joined, with 1 worker" in lab.do("events", *where)
    assert lab.do("logs", "a.0", *where) == "hello\n"
    assert lab.do("logs", *where) == "==> a.0 <==\nhello\n"
    assert lab.ask("logs", "z.0", *where).returncode == 1
    lab.do("stop", *where)
    coord.wait()
    node.wait()
    gone = lab.ask("status", *where)
    assert gone.returncode == 1
    assert f"nothing is listening at {coord.address}" in gone.stderr


def test_a_failed_job_fails_coord_and_node(lab):
    coord = lab.coord("--max-restarts", 0)
    node = lab.node(coord.address, "a", program=["sh", "-c", "echo oops >&2; exit 7"])
    for process in (coord, node):
        assert "the job failed: a.0 exited with status 7: oops" in process.wait(1).err


def test_a_port_in_use_is_named(lab):
    address = lab.coord().address
    second = lab.start(PACELINE, "coord", "--dir", lab.folder / "second", "--listen", address)
    assert f"cannot listen on {address}: Address already in use" in second.wait(1).err


def test_a_node_saves_before_it_leaves_when_the_other_workers_have_left(lab):
    lab.slow_down()
    run = lab.run(nodes=2, exit="n0.0:5", **LONG)
    lab.wait_event("worker_left")
    status = lab.wait_training(1, step=8)
    lab.kill(nodes_of(status)["n1"]["pid"], signal.SIGTERM)
    run.wait()
    status = lab.status()
    assert status["checkpoint"]["step"] == status["step"] >= 8

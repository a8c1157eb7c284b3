"""Jobs that grow, shrink and are preempted, and lose no step by it."""

import signal

import pytest
from checks import FOUR, LONG
from harness import COUNTER, nodes_of, pids_of, wait_for, workers_of


def slots_of(status):
    return [w["slots"] for w in workers_of(status).values() if w["state"] == "training"]


@pytest.mark.sample
def test_a_job_grows_from_one_node_to_four_and_shrinks_back(lab):
    lab.slow_down()
    coord = lab.coord("--exact")
    nodes = {}
    for name, slots in zip("abcd", [[8], [4, 4], [3, 3, 2], [2, 2, 2, 2]], strict=True):
        nodes[name] = lab.node(coord.address, name, **LONG)
        lab.wait_training(len(nodes))
        assert slots_of(lab.wait_steps(3)) == slots
    for name in "abc":
        answer = lab.ask("drain", name, "--coord", coord.address)
        assert (answer.returncode, answer.stdout) == (0, f"{name} has left\n")
        nodes.pop(name).wait()
        assert len(slots_of(lab.wait_steps(3))) == len(nodes)
    lab.finish(coord, nodes["d"], workers=["d.0"], **LONG)
    for kind in ("state_lost", "worker_died", "node_lost"):
        assert not lab.events(kind)


def test_drain_names_what_is_wrong_and_saves_with_the_last_node(lab):
    lab.slow_down()
    run = lab.run("--exact", **LONG)
    lab.wait_training(1, step=3)
    assert lab.ask("drain", "--dir", lab.dir).returncode == 2
    assert "the job has no node n7" in lab.ask("drain", "n7", "--dir", lab.dir).stderr
    assert lab.do("drain", "n0", "--dir", lab.dir) == "n0 has left\n"
    run.wait()
    status = lab.status()
    assert status["checkpoint"]["step"] == status["step"] >= 3
    assert "no job is running" in lab.ask("drain", "n0", "--dir", lab.dir).stderr
    lab.finish(lab.run("--exact", nodes=2, **LONG), **LONG)


def test_a_spare_worker_takes_the_slot_of_one_that_dies(lab):
    settings = {"micro": 20, **LONG}
    lab.slow_down()
    run = lab.run("--exact", nodes=2, workers=2, **settings)
    lab.kill(pids_of(lab.wait_training(2, step=3))["n0.1"])
    assert lab.wait_event("worker_joined")["worker"] == "n1.0"
    lab.wait_status(lambda s: workers_of(s)["n0.1"]["state"] == "following", "it follow")
    lab.finish(run, workers=FOUR, **settings)


def test_a_killed_node_is_left_out_without_waiting_for_its_silence(lab):
    lab.slow_down()
    coord = lab.coord("--exact", "--min-nodes", 2)
    first, second = (lab.node(coord.address, name, 2, **LONG) for name in "ab")
    lab.wait_training(4, step=3)
    lab.kill(first.pid)
    assert "a has died or lost its connection" in lab.wait_event("node_lost")["text"]
    lab.finish(coord, second, workers=["b.0", "b.1"], **LONG)


@pytest.mark.parametrize(
    ("victim", "settings"),
    [
        ("node", {}),
        ("worker", {}),
        ("worker", {"preemptible": 1}),
        (
            "worker",
            {"program": ["sh", "-c", '"$0" & echo $! > pid-$PACELINE_WORKER; wait $!', COUNTER]},
        ),
    ],
    ids=["node", "worker", "worker-that-asks", "worker-under-a-shell"],
)
def test_sigterm_loses_no_step_and_uses_no_restart(lab, victim, settings):
    lab.slow_down()
    run = lab.run("--exact", "--max-restarts", 0, nodes=2, workers=2, **settings, **LONG)
    status = lab.wait_training(4, step=3)
    pid = nodes_of(status)["n0"]["pid"] if victim == "node" else pids_of(status)["n0.0"]
    if "program" in settings:
        pid = int((lab.folder / "pid-n0.0").read_text())
    lab.kill(pid, signal.SIGTERM)
    lab.wait_event("node_left" if victim == "node" else "worker_joined")
    lab.finish(run, workers=FOUR[2:] if victim == "node" else FOUR, **LONG)
    assert not lab.events("state_lost")


@pytest.mark.parametrize("workers", [1, 3])
def test_preempting_every_worker_saves_first(lab, workers):
    lab.slow_down()
    run = lab.run("--exact", "--max-restarts", 0, workers=workers, preemptible=1, **LONG)
    status = lab.wait_training(workers, step=5)
    for pid in pids_of(status).values():
        lab.kill(pid, signal.SIGTERM)
    died = lab.wait_event("worker_died", count=workers)
    assert "was preempted, and has handed its work on; restarting it" in died["text"]
    lab.wait_steps(3)
    lab.finish(run, **LONG)
    assert not lab.events("state_lost")


def test_a_program_that_runs_alone_can_be_preempted(lab):
    alone = lab.start(COUNTER, preemptible=1, hold="solo:3", **LONG)
    lab.wait_held("solo")
    lab.kill(alone.pid, signal.SIGTERM)
    lab.release()
    assert alone.wait().err == "this worker was preempted\n"


def test_a_worker_that_keeps_dying_does_not_keep_a_long_step_from_ending(lab):
    run = lab.run("--exact", nodes=2, hold="n0.0:5")
    lab.wait_held("n0.0")
    before = lab.wait_training(2, step=5)
    lab.kill(pid := pids_of(before)["n1.0"])
    plan = lab.wait_status(lambda s: s["plan"] > before["plan"], "the slots move")["plan"]
    for deaths in (2, 3):
        worker = wait_for(
            lambda old=pid: (w := workers_of(lab.status())["n1.0"])["state"] == "following"
            and w["pid"] != old
            and w,
            "it follow",
        )
        lab.kill(pid := worker["pid"])
        lab.wait_event("worker_died", count=deaths)
    assert lab.status()["plan"] == plan, "the step was never dealt out again"
    lab.release()
    lab.finish(run)


def test_an_exact_job_keeps_its_thread_count(lab):
    program = ["sh", "-c", 'echo "$OMP_NUM_THREADS $OPENBLAS_NUM_THREADS"; exec "$0"', COUNTER]
    assert lab.run("--exact", program=program, epochs=1, OMP_NUM_THREADS=3).wait().out == "3 3\n"
    again = lab.run("--exact", program=program, epochs=2, OMP_NUM_THREADS=5).wait()
    assert again.out == "3 3\n"
    assert "keep the 3 threads that this exact job began with" in again.err

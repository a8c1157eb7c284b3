"""Running out of descriptors is named as that, by whichever process it happens to."""

import re
import resource

import pytest
from checks import LONG
from harness import COUNTER, PACELINE, nodes_of, pids_of, wait_for

NAMED = r"Too many open files \(the limit is \d+\); raise it with `ulimit -n`"


def limited(limit):
    return ["prlimit", f"--nofile={limit}"]


def use_up(lab, pid, limit=16):
    """Lowers a running process's soft limit to below what it has open. Returns the old limits."""
    assert pid in lab.live_pids()
    _, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    return resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, hard))


def test_every_command_names_a_limit_that_is_too_low(lab):
    lab.slow_down()
    lab.run(**LONG)
    lab.wait_training(1)
    for limit in (4, 7, 12):
        lab.near_coord = limited(limit)
        for command in (
            *("run -- true", "coord", "node --coord 127.0.0.1:1 -- true", "status", "events"),
            *("logs", "stack n0.0", "report a", "trace a", "stop", "drain n0", "doctor", "ping"),
            *("checkpoint save", "checkpoint list", "checkpoint verify", "checkpoint export a"),
        ):
            answer = lab.ask(*command.split(), PACELINE_DIR=lab.dir)
            assert answer.returncode == 1
            assert re.fullmatch(
                f"(\\S+ error )?paceline: cannot start .*{NAMED}.*\n", answer.stderr
            )


def test_a_job_that_cannot_fit_is_refused_and_only_the_hard_limit_counts(lab):
    words = [PACELINE, "run", "--dir", lab.dir, "--workers-per-node", 8, "--", COUNTER]
    assert re.search(NAMED, lab.start(*limited(100), *words, epochs=1).wait(1).err)
    assert not lab.dir.exists()
    lab.start(*limited("8:1024"), *words, epochs=1).wait()
    lab.near_coord = limited("4:1024")
    assert lab.status()["state"] == "finished"


def test_a_coordinator_that_cannot_take_a_caller_says_so_and_goes_on(lab):
    lab.slow_down()
    coord = lab.coord("--exact")
    first = lab.node(coord.address, "a", **LONG)
    lab.wait_training(1)
    limits = use_up(lab, coord.pid)
    second = lab.node(coord.address, "b", **LONG)
    wait_for(lambda: re.search(f"the coordinator is out .*{NAMED}", coord.err), "the cause")
    resource.prlimit(coord.pid, resource.RLIMIT_NOFILE, limits)
    lab.wait_training(2)
    lab.stop(coord, first, second, **LONG)


def test_a_node_that_cannot_start_a_worker_does_not_blame_the_program(lab):
    run = lab.run(workers=2, program=["sleep", 1000])
    status = lab.wait_status(lambda s: pids_of(s).get("n0.1"), "the worker start")
    # A node opens these first and never closes them, so the killed worker frees none.
    use_up(lab, nodes_of(status)["n0"]["pid"], 10)
    wait_for(lambda: re.search(f"n0 is out .*{NAMED}", run.err), "the cause")
    lab.kill(pids_of(status)["n0.1"])
    wait_for(lambda: re.search(f"cannot start .*{NAMED}", run.err), "the failed restart")
    assert "check its path" not in run.err


def test_a_checkpoint_service_names_it_as_its_problem(lab):
    lab.slow_down()
    run = lab.run("--checkpoint-every", 5, **LONG)
    use_up(lab, nodes_of(lab.wait_checkpoint(5))["n0"]["checkpoint_pid"], 4)
    wait_for(lambda: re.search(NAMED, run.err), "the cause")
    assert "check the disk" not in run.err


@pytest.mark.parametrize("limit", [4, 5, 6])
def test_a_worker_names_it_as_its_error(lab, limit):
    lab.run("--max-restarts", 0, program=[*limited(limit), COUNTER]).wait(1)
    assert re.search(NAMED, lab.status()["reason"])

"""Faults of the program and its data, which no restart mends. Each is named."""

import re
import sys

import pytest
from checks import FOUR, STEPS_PER_EPOCH
from harness import TRIPWIRED, pids_of, wait_for

POISON = 77


def blame_of(status):
    found = re.fullmatch(
        r"slot \d of step (\d+) has failed (\d) times?. "
        r"It holds samples ([\d, ]+)\. The first error: (.*)",
        status["reason"],
    )
    assert found, status["reason"]
    assert str(POISON) in found[3].split(", ")
    return int(found[1]), int(found[2]), found[4]


@pytest.mark.parametrize(
    ("nodes", "workers"), [(1, 1), (2, 1), pytest.param(2, 2, marks=pytest.mark.sample)]
)
def test_a_sample_that_crashes_everyone_fails_the_job_with_a_checkpoint(lab, nodes, workers):
    run = lab.run("--exact", nodes=nodes, workers=workers, poison=POISON).wait(1)
    status = lab.status()
    step, times, error = blame_of(status)
    assert (status["state"], times, step // STEPS_PER_EPOCH) == ("failed", 3, 1)
    assert re.fullmatch(
        rf"n\d\.\d exited with status 9 in step {step}: cannot decode sample 77", error
    )
    assert status["reason"] in run.err
    assert status["checkpoint"] == {"step": step}
    lab.finish(lab.run("--exact", workers=3))


def test_the_sample_is_named_when_restarts_run_out_first(lab):
    lab.run("--max-restarts", 0, nodes=2, poison=POISON).wait(1)
    assert blame_of(lab.status())[1] == 2


def test_a_pass_of_one_sample_that_fails_is_named_with_a_remedy(lab):
    err = lab.run(poison=POISON, micro=1).wait(1).err
    assert f"It holds sample {POISON} alone; if the model needs more" in err


def test_a_sample_that_hangs_everyone_fails_the_job_with_a_checkpoint(lab):
    flags = ["--patience", 0.2, "--hang-timeout", 3]
    lab.run(*flags, nodes=2, workers=2, poison=POISON, poison_hangs=1).wait(1)
    status = lab.status()
    step, _, error = blame_of(status)
    assert "because it hung" in error
    assert status["checkpoint"] == {"step": step}


def test_workers_that_fail_on_one_node_only_do_not_fail_the_job(lab):
    bad = ",".join(f"n1.{i}" for i in range(4))
    lab.finish(lab.run("--exact", nodes=2, workers=4, fail=f"{bad}:9"))
    assert len(lab.events("worker_died")) >= 4


def test_a_step_that_gets_every_worker_killed_fails_the_job_with_a_checkpoint(lab):
    lab.run("--checkpoint-every", 20, killed="*:50").wait(1)
    status = lab.status()
    assert "in step 50, and has died 10 times in a row" in status["reason"]
    assert status["checkpoint"]["step"] == 50


def test_a_map_that_crashes_everyone_fails_the_job_with_a_checkpoint(lab):
    lab.run(nodes=2, map_every=10, crash_in_map="*:29").wait(1)
    status = lab.status()
    assert "exited with status 8 in step 29" in status["reason"]
    assert status["checkpoint"]["step"] == 29


def test_a_stop_that_could_not_save_says_so(lab):
    run = lab.run(hold="n0.0:30")
    lab.wait_held("n0.0")
    worker = pids_of(lab.status())["n0.0"]
    run.press_ctrl_c()
    lab.wait_event("job_stopping")
    lab.kill(worker)
    assert "the steps from 0 on are lost" in run.wait(1).err
    assert "stopped while no worker had the state" in lab.status()["reason"]


def test_a_nan_reaches_every_worker_alike_and_is_traced_to_its_slot(lab):
    finals = lab.finish(lab.run("--exact", nodes=2, workers=2, nan="*:9"), workers=FOUR, nan="*:9")
    assert finals["n0.0"]["values"] != lab.alone(PACELINE_EXACT=1)["values"]
    (event,) = lab.events("gradient_not_finite")
    assert event["worker"] == "n1.0"
    assert event["text"].startswith(
        "slot 5 of step 9 gave a NaN or an infinity for weights, on n1.0; it holds samples "
    )


OTHER_WORKER = """
import os, socket, struct
link = socket.socket(socket.AF_UNIX)
link.connect("\\0" + os.environ["PACELINE_BROKER"])
link.sendall(struct.pack("II48x", 0, 3) + bytes([0x92, 99, 0]))
raise SystemExit(f"the broker speaks version {link.recv(999)[57]}")
"""


def test_a_joiner_of_another_version_is_refused_and_the_job_goes_on(lab):
    coord = lab.coord("--exact", "--max-restarts", 0)
    good = lab.node(coord.address, "a", hold="a.0:3")
    lab.wait_held("a.0")
    other_worker = lab.node(coord.address, "b", program=[sys.executable, "-c", OTHER_WORKER])
    wait_for(lambda: "the broker speaks version 6" in other_worker.err, "the worker be told")
    assert "turned a worker away: the other side speaks protocol version 99" in other_worker.err
    lab.paceline = TRIPWIRED
    other_node = lab.node(coord.address, "c", wire_version=99)
    refusal = lab.wait_event("node_refused")["text"]
    assert "a caller from 127.0.0.1 was refused" in refusal
    assert "speaks protocol version 99, and this side version 6" in refusal
    assert f"c: cannot join: {coord.address} runs another version" in other_node.wait(1).err
    lab.release()
    lab.finish(coord, good, other_worker, workers=["a.0"])


def test_a_model_that_cannot_fit_is_refused_at_the_start(lab):
    # A GPU would refuse it before the node could.
    lab.run(workers=2, claimed_ballast=2**40, PACELINE_GPUS="").wait(1)
    reason = lab.status()["reason"]
    assert (
        "4194304 MiB and its state 1 MiB, and a node with 2 workers needs 6 times the one" in reason
    )

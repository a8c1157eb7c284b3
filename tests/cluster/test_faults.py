"""A process dies, and the others go on as if it had not."""

import random

import pytest
from checks import FOUR, LONG, assert_same_run
from harness import GROWING, nodes_of, pids_of


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("victim", [pytest.param("n0.0", marks=pytest.mark.sample), "n1.1"])
def test_a_killed_worker_loses_no_sample_and_rejoins(lab, victim, exact):
    settings = {**LONG, "PACELINE_EXACT": int(exact)}
    reference = lab.alone(**settings)
    lab.slow_down()
    run = lab.run(nodes=2, workers=2, hold=f"{victim}:10", **settings)
    lab.wait_held(victim)
    before = pids_of(lab.wait_training(4, step=10))
    lab.kill(before[victim])

    joined = lab.wait_event("worker_joined")
    status = lab.wait_training(4, step=joined["step"] + 2)
    after = pids_of(status)
    assert joined["worker"] == victim
    assert after.pop(victim) != before.pop(victim)
    assert after == before, "the survivors were not restarted"
    lab.speed_up()
    run.wait()

    finals = lab.take_finals()
    assert_same_run(finals, reference, exact, FOUR)
    assert finals[victim]["computed"] > 0
    assert [(e["worker"], e["step"]) for e in lab.events("slots_moved")] == [(victim, 10)]
    assert not lab.events("state_lost")
    assert not lab.events("job_resumed"), "its state came from a peer"
    assert f"{victim} was killed by signal 9" in run.err


def test_a_nodes_only_worker_gets_its_state_over_the_network(lab):
    settings = {"ballast": 600_000, "epochs": 3, "PACELINE_EXACT": 1}
    reference = lab.alone(**settings)
    lab.slow_down()
    run = lab.run(nodes=2, crash="n1.0:3", **settings)
    lab.wait_event("worker_joined")
    lab.speed_up()
    run.wait()
    assert_same_run(lab.take_finals(), reference, True, ["n0.0", "n1.0"])
    assert "crashed with signal 6" in lab.events("worker_died")[0]["text"]


@pytest.mark.sample
def test_a_state_that_has_grown_reaches_a_joiner_and_a_resume(lab):
    reference = lab.alone(GROWING, PACELINE_EXACT=1)
    assert reference["values"][:2] == ["gröwn", "inf"]
    lab.slow_down()
    run = lab.run("--exact", nodes=2, program=[GROWING], hold="n1.0:3")
    lab.wait_held("n1.0")
    lab.kill(pids_of(lab.wait_training(2))["n1.0"])
    lab.wait_event("worker_joined")
    run.press_ctrl_c()
    run.wait()
    stopped = lab.take_finals()
    assert stopped["n0.0"]["values"] == stopped["n1.0"]["values"]
    assert (stopped["n0.0"]["loads"], stopped["n1.0"]["loads"]) == (0, 1)
    assert stopped["n0.0"]["timeouts"] > 0
    lab.speed_up()
    lab.run("--exact", workers=3, program=[GROWING]).wait()
    assert [final["values"] for final in lab.take_finals().values()] == [reference["values"]] * 3


@pytest.mark.parametrize(("flags", "back_to"), [([], 0), (["--checkpoint-every", 10], 10)])
def test_losing_every_worker_goes_back_to_the_checkpoint(lab, flags, back_to):
    reference = lab.alone(PACELINE_EXACT=1)
    run = lab.run("--exact", *flags, nodes=2, hold="*:15")
    lab.wait_held("n0.0", "n1.0")
    pids = pids_of(
        lab.wait_status(lambda s: s["step"] == 15 and s["checkpoints"] == back_to // 10, "it")
    )
    for pid in pids.values():
        lab.kill(pid)
    run.wait()
    finals = lab.take_finals()
    assert_same_run(finals, reference, True)
    assert lab.events("state_lost")[0]["text"].endswith(f"going back to step {back_to}")


@pytest.mark.parametrize("victim", ["pid", "checkpoint_pid", "coordinator"])
def test_run_restarts_its_own_processes(lab, victim):
    reference = lab.alone(**LONG, PACELINE_EXACT=1)
    lab.slow_down()
    run = lab.run("--exact", nodes=2, workers=2, **LONG)
    status = lab.wait_training(4)

    def pid_in(status):
        if victim == "coordinator":
            return status["coordinator"]["pid"]
        return nodes_of(status)["n1"][victim]

    lab.kill(pid_in(status))
    lab.wait_status(lambda s: pid_in(s) not in (None, pid_in(status)), "a new process")
    after = lab.wait_training(4, step=lab.status()["step"] + 5)
    assert pids_of(after)["n0.0"] == pids_of(status)["n0.0"]
    lab.speed_up()
    run.wait()
    assert_same_run(lab.take_finals(), reference, True, FOUR)
    assert not lab.events("state_lost")


@pytest.mark.parametrize(
    "kills", [pytest.param(6, marks=pytest.mark.sample), 60], ids=lambda kills: f"{kills}-kills"
)
def test_random_kills_leave_the_same_bits(lab, kills):
    settings = {**LONG, "samples": 4001 if kills > 10 else 1003, "PACELINE_EXACT": 1}
    reference = lab.alone(**settings)
    chance = random.Random(kills)
    lab.slow_down()
    run = lab.run("--checkpoint-every", 7, nodes=3, workers=2, **settings)
    victim = None

    def processes(status):
        pids = [status["coordinator"]["pid"], *pids_of(status).values()]
        return pids + [node[key] for node in status["nodes"] for key in ("pid", "checkpoint_pid")]

    def is_whole_again(status):
        pids = set(processes(status))
        return len(pids) == 13 and victim not in pids and pids <= lab.live_pids()

    lab.wait_training(6)
    for _ in range(kills):
        victim = chance.choice(processes(lab.wait_status(is_whole_again, "every process")))
        lab.kill(victim)
    lab.speed_up()
    run.wait()
    assert_same_run(lab.take_finals(), reference, True)
